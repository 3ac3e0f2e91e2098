"""A GGUF file's settings as a transformers config. Each family here is tested on a file from llama.cpp's converter."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from anpd.errors import LoadError, first_line
from anpd.loading.gguf import rope, tokenizers
from anpd.loading.gguf.file import File

Settings = dict[str, Any]
_OTHER_KINDS = {"adapter": "a LoRA adapter", "imatrix": "an importance matrix", "mmproj": "a vision or audio projector"}
_SAMPLING = {
    "temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty",
}  # fmt: skip


def check_architecture(file: File) -> None:
    kind = "mmproj" if file.architecture == "clip" else str(file.settings.get("general.type"))
    if kind in _OTHER_KINDS:
        raise LoadError(f"{file.path} is {_OTHER_KINDS[kind]}, and not a language model. Give the model's file.")
    if file.architecture not in _FAMILIES:
        raise file.unsupported(f"the architecture {file.architecture!r} (it reads {', '.join(_FAMILIES)})")


def of(file: File) -> Any:
    if not file.tensors:
        raise LoadError(f"{file.path} has a vocabulary and no weights. Give the model's file.")
    if file.get("pooling_type", 0) or not file.get("attention.causal", True):
        raise LoadError(f"{file.path} is a model for embeddings or ranking, and writes no text. Give a language model.")
    if rotated := [key for key in file.settings if "hadamard" in key]:
        raise file.unsupported(f"rotated weights ({rotated[0]!r})")
    try:
        settings = _common(file)
        settings |= _FAMILIES[file.architecture](file, settings)
        config = transformers.AutoConfig.for_model(**settings)
    except LoadError:
        raise
    except Exception as error:  # A setting has a value or a type that makes no sense.
        raise file.damaged(f"its settings do not make a model ({first_line(error)})") from error
    config.name_or_path, config.dtype = str(file.path), torch.bfloat16  # The weights decide the dtype later.
    return config


def generation_config(file: File, config: Any) -> Any:
    """The end tokens, and the sampling settings that the file recommends. A file does not say whether to sample."""
    found = transformers.GenerationConfig(bos_token_id=config.bos_token_id, pad_token_id=config.pad_token_id)
    found.eos_token_id = tokenizers.end_tokens(file) or None
    for key, name in _SAMPLING.items():
        value = file.settings.get(f"general.sampling.{key}")
        if isinstance(value, int | float) and (value > 0 or key == "top_k"):  # A `top_k` of 0 or less switches it off.
            setattr(found, name, max(0, round(value, 6)))
    return found


def _common(file: File) -> Settings:
    hidden, heads = file.get("embedding_length"), file.get("attention.head_count")
    # Layers that predict further tokens come last, and are not loaded.
    layers = file.get("block_count") - file.get("nextn_predict_layers", 0)
    if "token_embd.weight" not in file.tensors or not any(
        name.startswith(f"blk.{layers - 1}.") for name in file.tensors
    ):
        raise file.damaged(f"it lacks the embeddings, or the last of its {layers} layers")
    head_size = file.get("attention.key_length", hidden // heads)
    return {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": file.get("feed_forward_length", 0),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": file.get("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": file.get("context_length"),
        "rms_norm_eps": float(f"{file.get('attention.layer_norm_rms_epsilon'):.7g}"),
        "rope_parameters": rope.parameters(file, head_size),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "bos_token_id": tokenizers.special_id(file, "bos"),
        "eos_token_id": tokenizers.special_id(file, "eos"),
        "pad_token_id": tokenizers.special_id(file, "padding"),
    }


def _biases(file: File) -> Settings:
    return {"attention_bias": any(f"blk.0.attn_{name}.bias" in file.tensors for name in ("q", "qkv"))}


def _experts(file: File, count: str = "num_experts") -> Settings:
    return {count: file.get("expert_count"), "num_experts_per_tok": file.get("expert_used_count")}


def _expert_size(file: File, tensor: str = "ffn_down_exps") -> int:
    """Older files do not state the size of an expert."""
    return next(stored.shape[-1] for name, stored in file.tensors.items() if name.endswith(f".{tensor}.weight"))


def _layers_with(file: File, settings: Settings, tensor: str) -> list[bool]:
    return [f"blk.{layer}.{tensor}" in file.tensors for layer in range(settings["num_hidden_layers"])]


def _windows(file: File, settings: Settings, period: int) -> Settings:
    """Every `period`th layer attends to the whole text, unless the file has a pattern of its own."""
    window, pattern = file.get("attention.sliding_window", 0), file.get("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [(layer + 1) % pattern for layer in range(settings["num_hidden_layers"])]
    types = ["sliding_attention" if window and slides else "full_attention" for slides in pattern]
    return {"sliding_window": window or settings["max_position_embeddings"], "layer_types": types}


def _whole_rotation(file: File, settings: Settings) -> None:
    if "partial_rotary_factor" in settings["rope_parameters"]:
        raise file.unsupported("a partial rotation in a family that has none")


def _llama(file: File, settings: Settings) -> Settings:
    """Mistral's and Mixtral's files have this architecture too."""
    _whole_rotation(file, settings)
    if file.get("expert_count", 0):
        return {"model_type": "mixtral", **_experts(file, "num_local_experts")}
    return {"model_type": "llama", "mlp_bias": "blk.0.ffn_up.bias" in file.tensors, **_biases(file)}


def _smollm3(file: File, settings: Settings) -> Settings:
    usual = [(layer + 1) % 4 != 0 for layer in range(settings["num_hidden_layers"])]
    rotates = [int(value) for value in file.get("attention.rope_pattern", usual)]
    return _llama(file, settings) | {"model_type": "smollm3", "no_rope_layers": rotates}


def _mistral3(file: File, settings: Settings) -> Settings:
    _whole_rotation(file, settings)
    if settings["rope_parameters"]["rope_type"] != "yarn":
        return {"model_type": "mistral", "sliding_window": None}
    beta = {"llama_4_scaling_beta": file.get("attention.temperature_scale", 0.0)}
    return {"model_type": "ministral3", "rope_parameters": settings["rope_parameters"] | beta}


def _qwen_experts(file: File, settings: Settings) -> Settings:
    dense = [layer for layer, has in enumerate(_layers_with(file, settings, "ffn_down.weight")) if has]
    return {"moe_intermediate_size": _expert_size(file), "mlp_only_layers": dense, **_experts(file)}


def _qwen2_moe(file: File, settings: Settings) -> Settings:
    shared = {"shared_expert_intermediate_size": _expert_size(file, "ffn_down_shexp")}
    return {"model_type": "qwen2_moe", "norm_topk_prob": False, **shared, **_qwen_experts(file, settings)}


def _qwen3_moe(file: File, settings: Settings) -> Settings:
    return {"model_type": "qwen3_moe", "norm_topk_prob": True, **_biases(file), **_qwen_experts(file, settings)}


def _qwen3_5(file: File, settings: Settings) -> Settings:
    value_heads, rotation = file.get("ssm.time_step_rank"), {"partial_rotary_factor": 1.0} | settings["rope_parameters"]
    recurrent = _layers_with(file, settings, "ssm_a")
    return {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention" if has else "full_attention" for has in recurrent],
        "linear_conv_kernel_dim": file.get("ssm.conv_kernel"),
        "linear_key_head_dim": file.get("ssm.state_size"),
        "linear_value_head_dim": file.get("ssm.inner_size") // value_heads,
        "linear_num_key_heads": file.get("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "rope_parameters": rotation | {"mrope_section": file.get("rope.dimension_sections")[:3]},
    }


def _qwen3_5_moe(file: File, settings: Settings) -> Settings:
    return _qwen3_5(file, settings) | {
        "model_type": "qwen3_5_moe_text",
        "moe_intermediate_size": _expert_size(file),
        "shared_expert_intermediate_size": _expert_size(file, "ffn_down_shexp"),
        **_experts(file),
    }


def _gemma3(file: File, settings: Settings) -> Settings:
    # A file does not state the attention's scale. Only the 27B model, which has 62 layers, does not go by the head.
    is_27b, head_size = settings["num_hidden_layers"] == 62, settings["head_dim"]
    local = {"rope_type": "default", "rope_theta": file.get("rope.freq_base_swa", 10_000.0)}
    return {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": settings["hidden_size"] // settings["num_attention_heads"] if is_27b else head_size,
        "final_logit_softcapping": file.get("final_logit_softcapping", None),
        "rope_parameters": {"full_attention": rope.parameters(file, head_size, 1e6), "sliding_attention": local},
        **_windows(file, settings, 6),
    }


def _phi3(file: File, settings: Settings) -> Settings:
    original = file.get("rope.scaling.original_context_length", settings["max_position_embeddings"])
    window = file.get("attention.sliding_window", 0)
    window = window if 0 < window < settings["max_position_embeddings"] else None
    return {"model_type": "phi3", "original_max_position_embeddings": original, "sliding_window": window}


def _lfm2(file: File, settings: Settings) -> Settings:
    if file.get("attention.sliding_window", 0):
        raise file.unsupported("a sliding window in LFM2")
    heads = settings["num_key_value_heads"]  # A convolution has 0.
    return {
        "model_type": "lfm2",
        "layer_types": ["full_attention" if count else "conv" for count in heads],
        "num_key_value_heads": max(heads),
        "conv_L_cache": file.get("shortconv.l_cache"),
        "norm_eps": settings["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(file: File, settings: Settings) -> Settings:
    return _lfm2(file, settings) | {
        "model_type": "lfm2_moe",
        "moe_intermediate_size": _expert_size(file),
        "num_dense_layers": file.get("leading_dense_block_count", 0),
        "use_expert_bias": any(_layers_with(file, settings, "exp_probs_b.bias")),
        **_experts(file),
    }


def _gpt_oss(file: File, settings: Settings) -> Settings:
    own = {"model_type": "gpt_oss", "intermediate_size": _expert_size(file)}
    return own | _experts(file, "num_local_experts") | _windows(file, settings, 2)


# For each architecture, the settings beyond the common ones.
_FAMILIES: dict[str, Callable[[File, Settings], Settings]] = {
    "llama": _llama,
    "smollm3": _smollm3,
    "mistral3": _mistral3,
    "qwen2": lambda file, _: {"model_type": "qwen2"},
    "qwen2moe": _qwen2_moe,
    "qwen3": lambda file, _: {"model_type": "qwen3", **_biases(file)},
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2_moe,
    "gpt-oss": _gpt_oss,
}
