"""A GGUF file's rotary embedding, as transformers' `rope_parameters`."""

import math
from typing import Any

import gguf
import numpy as np

from anpd.loading.gguf.file import File

TENSORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"


def parameters(file: File, head_size: int, theta: float = 10_000.0) -> dict[str, Any]:
    """`theta` is the family's base, for a file that has none."""
    rotated, theta = file.get("rope.dimension_count", head_size), file.get("rope.freq_base", theta)
    partial = {"partial_rotary_factor": rotated / head_size} if rotated != head_size else {}
    return {"rope_theta": theta, **partial, **_scaling(file, rotated, theta)}


def _scaling(file: File, rotated: int, theta: float) -> dict[str, Any]:
    factors, long, short = (_numbers(file, name, rotated // 2) for name in TENSORS)
    factor = file.get("rope.scaling.factor", file.get("rope.scale_linear", 0))
    kind, context = file.get("rope.scaling.type", "linear" if factor else "none"), file.get("context_length")
    original = file.get("rope.scaling.original_context_length", context)
    if long is not None and short is not None and factors is None:
        return {
            "rope_type": "longrope", "long_factor": long.tolist(), "short_factor": short.tolist(),
            "original_max_position_embeddings": original, "factor": context / original,
            "attention_factor": file.get("rope.scaling.attn_factor", 1.0),
        }  # fmt: skip
    if long is None and short is None:
        if kind == "none" or (kind == "linear" and factor in (0, 1)):
            is_scaled = factors is not None and factors.max() > 1
            return _llama3(file, factors, theta) if is_scaled else {"rope_type": "default"}
        if kind == "linear" and factors is None:
            return {"rope_type": "linear", "factor": factor}
        if kind == "yarn" and factors is None and factor:
            return _yarn(file, factor, original)
    raise file.unsupported(f"rope scaling of the type {kind!r} in this form")


def _yarn(file: File, factor: float, original: int) -> dict[str, Any]:
    found = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    found["truncate"] = file.get("rope.scaling.yarn_truncate", file.architecture != "gpt-oss")
    found |= {name: value for name in ("beta_fast", "beta_slow") if (value := file.get(f"rope.scaling.yarn_{name}", 0))}
    if whole := file.get("rope.scaling.yarn_log_multiplier", 0):
        found |= {"mscale": 1.0, "mscale_all_dim": whole}
    # The converter also stores `attn_factor` under this key. That is below 1, and the original model ignores it.
    if (attention := file.get("rope.scaling.yarn_attn_factor", 0)) >= 1:
        found["attention_factor"] = attention
    return found


def _llama3(file: File, factors: Any, theta: float) -> dict[str, Any]:
    """A file has only the factor by which each frequency is divided, so find the settings that give those.

    Llama 3 blends the slowed frequency with the original one. The original's share rises in a straight line with the
    number of turns in the original context, from 0 at `low_freq_factor` to 1 at `high_freq_factor`.
    """
    factor, original = float(factors.max()), min(8192, file.get("context_length") // 2)
    turns = original / (2 * math.pi) / theta ** (np.arange(len(factors)) / len(factors))
    shares = (factor / factors - 1) / (factor - 1)
    slope, last = (np.diff(shares) / np.diff(turns)).max(), np.argmax(shares < 1 - 1e-6)
    low = turns[last] - shares[last] / slope
    if not np.allclose(np.clip((turns - low) * slope, 0, 1), shares, atol=1e-4):
        raise file.unsupported("rope factors that are not of Llama 3's form")
    return {
        "rope_type": "llama3", "factor": factor, "original_max_position_embeddings": original,
        "low_freq_factor": float(f"{low:.6g}"), "high_freq_factor": float(f"{low + 1 / slope:.6g}"),
    }  # fmt: skip


def _numbers(file: File, name: str, count: int) -> np.ndarray | None:
    if (stored := file.tensors.get(name)) is None:
        return None
    numbers = gguf.dequantize(stored.mapped(), stored.type).astype(np.float64)
    if numbers.shape != (count,) or not (np.isfinite(numbers) & (numbers > 0)).all():
        raise file.damaged(f"{name} is not {count} positive numbers")
    return numbers
