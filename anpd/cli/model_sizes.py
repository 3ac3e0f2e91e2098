"""The published sizes of some models, as arguments for `AutoConfig.for_model`."""

from typing import Any

_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"
_DELTA = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_EXPERTS, _EAGER = {"num_local_experts": 32}, {"attn_implementation": "eager"}
_LFM2_LAYERS = ["full_attention" if layer in (2, 5, 8, 10, 12, 14) else "conv" for layer in range(16)]
_SHARED = {"tie_word_embeddings": True, "max_position_embeddings": 1 << 17, "pad_token_id": 0, "eos_token_id": None}


def _settings(model_type: str, *sizes: int, **other: Any) -> dict[str, Any]:
    """Arguments for `AutoConfig.for_model`. The `sizes` come in the order of _SIZES."""
    return _SHARED | {"model_type": model_type} | dict(zip(_SIZES.split(), sizes, strict=True)) | other


MODELS = {
    "tiny": _settings("llama", 64, 128, 2, 4, 2, 16, 512),
    "smollm2-135m": _settings("llama", 576, 1536, 30, 9, 3, 64, 49152),
    "smollm2-360m": _settings("llama", 960, 2560, 32, 15, 5, 64, 49152),
    "llama-1b": _settings("llama", 2048, 8192, 16, 32, 8, 64, 128256),
    "llama-8b": _settings("llama", 4096, 14336, 32, 32, 8, 128, 128256, tie_word_embeddings=False),
    "qwen3-0.6b": _settings("qwen3", 1024, 3072, 28, 16, 8, 128, 151936),
    "qwen3.5-0.8b": _settings("qwen3_5_text", 1024, 3584, 24, 8, 2, 256, 248320, **_DELTA),
    "gemma2-2b": _settings("gemma2", 2304, 9216, 26, 8, 4, 256, 256000, **_EAGER),
    "gemma3-1b": _settings("gemma3_text", 1152, 6912, 26, 4, 1, 256, 262144, sliding_window=512),
    "phi4-mini": _settings("phi3", 3072, 8192, 32, 24, 8, 128, 200064, partial_rotary_factor=0.75),
    "lfm2-350m": _settings("lfm2", 1024, 6656, 16, 16, 8, 64, 65536, layer_types=_LFM2_LAYERS),
    "granite-moe-1b": _settings("granitemoe", 1024, 512, 24, 16, 8, 64, 49155, **_EXPERTS, num_experts_per_tok=8),
    # A sixth of gpt-oss-20b's layers, as the whole does not fit most machines in bfloat16.
    "gpt-oss-4-layers": _settings("gpt_oss", 2880, 2880, 4, 64, 8, 64, 201088, **_EXPERTS, **_EAGER),
}
