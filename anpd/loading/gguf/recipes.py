"""For each parameter of a model, which of a file's tensors hold it, and how to undo what the converter did to them."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import numpy as np
from torch import Tensor

from anpd.loading.gguf.file import File

# The converter renames these parameters before it looks them up.
_RENAMED = {"dt_bias": "dt_proj.bias", "sinks": "sinks.weight", "expert_bias": "expert_bias.bias"}
_EXPERTS = re.compile(r"model\.layers\.(\d+)\..*experts\.(gate_up|down)_proj(_bias)?")
# A file may join several tensors' rows. For each tensor, this gives the joint one and its place there, in units of its
# own rows from the start or from the end.
_JOINED = {
    "attn_q": ("attn_qkv", 0), "attn_k": ("attn_qkv", -2), "attn_v": ("attn_qkv", -1),
    "attn_qkv": ("attn_qkv_gate", 0), "attn_gate": ("attn_qkv_gate", -1),
    "ssm_beta": ("ssm_beta_alpha", 0), "ssm_alpha": ("ssm_beta_alpha", -1),
    "ffn_gate_exps": ("ffn_gate_up_exps", 0), "ffn_up_exps": ("ffn_gate_up_exps", -1),
}  # fmt: skip
_PAIRED_ROTATION = "llama", "smollm3", "mistral3"  # These files rotate neighbours, where transformers rotates halves.
_NORMS_PLUS_ONE = "gemma3", "qwen35", "qwen35moe"


class Piece(NamedTuple):
    tensor: str
    rows: slice = slice(None)


class Recipe(NamedTuple):
    """The rows of a vector, such as a bias, are its numbers."""

    pieces: list[Piece]  # Their rows are joined.
    is_vector: bool
    rows: np.ndarray | None = None  # The parameter's row i is the joined row rows[i].
    columns: np.ndarray | None = None  # The same for its columns.
    restore: Callable[[Tensor], Tensor] | None = None  # This turns the stored numbers into the parameter's.


class Recipes:
    def __init__(self, file: File, config: Any) -> None:
        self._file, self._config = file, config
        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == file.architecture)
        self._names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)

    def of(self, name: str, shape: tuple[int, ...]) -> Recipe:
        """`shape` is the parameter's, with a matrix's outputs before its inputs."""
        tensors, is_vector = self._tensors(name), len(shape) == 1 or name.endswith("bias")
        count = shape[-1] if is_vector else shape[0] if "conv" in name.split(".")[-2] else shape[-2]
        recipe = Recipe([self._piece(tensor, count // len(tensors)) for tensor in tensors], is_vector)
        architecture, kind = self._file.architecture, tensors[0].removesuffix(".weight").removesuffix(".bias")
        kind = kind.rpartition(".")[2]
        if architecture in _PAIRED_ROTATION and kind in ("attn_q", "attn_k"):
            return recipe._replace(rows=_swapped(count // self._config.head_dim, self._config.head_dim // 2, 2, 1))
        if architecture == "gpt-oss" and kind == "ffn_gate_exps":  # The model alternates gate and up.
            return recipe._replace(rows=_swapped(1, 2, count // 2, 1))
        if architecture in _NORMS_PLUS_ONE and kind.endswith("norm") and kind != "ssm_norm":
            return recipe._replace(restore=lambda stored: stored - 1)
        return self._with_value_heads(recipe, kind, count) if ".linear_attn." in name else recipe

    def _tensors(self, name: str) -> list[str]:
        if experts := _EXPERTS.fullmatch(name):
            ending = "bias" if experts[3] else "weight"
            return [f"blk.{experts[1]}.ffn_{part}_exps.{ending}" for part in experts[2].split("_")]
        path, _, own = name.rpartition(".")
        found = self._names.get_name(f"{path}.{_RENAMED.get(own, own)}", try_suffixes=(".weight", ".bias"))
        if found is None:
            raise self._file.unsupported(f"no place for the parameter {name}")
        return [found]

    def _piece(self, tensor: str, count: int) -> Piece:
        if tensor in self._file.tensors:
            return Piece(tensor)
        for kind, (joint, place) in _JOINED.items():
            if (name := tensor.replace(f".{kind}.", f".{joint}.")) in self._file.tensors:
                return Piece(name, slice(place * count, (place + 1) * count or None))
        raise self._file.damaged(f"it lacks the tensor {tensor}")

    def _with_value_heads(self, recipe: Recipe, kind: str, count: int) -> Recipe:
        """Qwen3.5 keeps the value heads of one key head together. A file takes one from each key head in turn."""
        keys, values = self._config.linear_num_key_heads, self._config.linear_num_value_heads
        if kind == "ssm_a":
            recipe = recipe._replace(restore=lambda stored: stored.neg().log())
        if keys == values or kind == "ssm_norm":
            return recipe
        size = 1 if kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") else self._config.linear_value_head_dim
        order = _swapped(1, values // keys, keys, size)
        if kind == "ssm_out":
            return recipe._replace(columns=order)
        before = count - len(order)  # Queries and keys come before the values.
        return recipe._replace(rows=np.concatenate((np.arange(before), before + order)))


def _swapped(*sizes: int) -> np.ndarray:
    """The indices of an array of these four sizes, in the order that swapping its two middle axes gives."""
    return np.arange(np.prod(sizes)).reshape(sizes).swapaxes(1, 2).flatten()
