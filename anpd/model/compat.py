"""The private names of transformers, peft and accelerate that we use, and how they differ between versions."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import cache_utils
from transformers.generation import utils as generation
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import ModelOutput

Kwargs = dict[str, Any]

UNLIMITED = 1 << 40  # This number of tokens stands for no limit.

_OUTPUT_FIELDS = generation.GenerateDecoderOnlyOutput.__dataclass_fields__
CACHE_NAME = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"  # It was renamed in 5.24.
_CACHE_METHODS = "update", "get_mask_sizes", "get_seq_length"
EMPTY_LAYERS = getattr(cache_utils, "DummyLayer", ())
STATE_LAYER = cache_utils.LinearAttentionLayer
RECURRENT_LAYERS = cache_utils.LinearAttentionCacheLayerMixin
QUANTIZED_LAYERS = getattr(cache_utils, "BaseQuantizedLayer", cache_utils.QuantizedLayer)


def cache_in(kwargs: Kwargs) -> Any:
    return next((kwargs[name] for name in generation.ALL_CACHE_NAMES if kwargs.get(name) is not None), None)


def with_cache(kwargs: Kwargs, cache: Any) -> Kwargs:
    old = cache_in(kwargs)
    return {name: cache if value is old else value for name, value in kwargs.items()}


def is_users(cache: Any) -> bool:
    """Whether the caller of `generate` passed this cache in. True if this transformers does not record it."""
    return bool(getattr(cache, "_is_user_defined", not _MARKS_USER_CACHES))


_MARKS_USER_CACHES = (
    "_is_user_defined" in inspect.unwrap(generation.GenerationMixin._prepare_cache_for_generation).__code__.co_names
)


def is_chosen_by_setting(cache: Any) -> bool:
    """Whether `cache_implementation` has made this cache, in place of the usual one."""
    return isinstance(cache, cache_utils.StaticCache | cache_utils.QuantizedCache) or getattr(
        cache, "offloading", False
    )


def prefill(model: Any, ids: Tensor, config: Any, kwargs: Kwargs) -> Any:
    return model._prefill(ids, config, kwargs, is_first_iteration=not config.is_assistant)


def one_token_on(model: Any, kwargs: Kwargs, outputs: Any = None) -> Kwargs:
    """`kwargs` with masks and positions one token longer, and the cache from `outputs`, if given."""
    outputs = ModelOutput() if outputs is None else outputs
    return dict(
        model._update_model_kwargs_for_generation(
            outputs, dict(kwargs), is_encoder_decoder=model.config.is_encoder_decoder
        )
    )


def compiled_call(model: Any, config: Any, kwargs: Kwargs) -> Callable[..., Any] | None:
    """The compiled forward pass, if plain decoding would use one."""
    if model._valid_auto_compile_criteria(kwargs, config):
        return model.get_compiled_call(config.compile_config)
    return None


def pad_id(config: Any) -> int | None:
    return None if config._pad_token_tensor is None else int(config._pad_token_tensor)


def end_ids(config: Any) -> list[int]:
    return [] if config._eos_token_tensor is None else config._eos_token_tensor.flatten().tolist()


def takes_position_ids(model: Any) -> bool:
    name = "decoder_position_ids" if model.config.is_encoder_decoder else "position_ids"
    return name in inspect.signature(type(model).forward).parameters


def attention_name(model: Any) -> str:
    return str(model.config.get_text_config(decoder=True)._attn_implementation)


def parts_of_cache(cache: Any) -> list[Any]:
    """The cache, an encoder-decoder's two caches within it, their lists of layers, and the layers."""
    caches = [cache, getattr(cache, "self_attention_cache", None), getattr(cache, "cross_attention_cache", None)]
    lists = [getattr(part, "layers", None) for part in caches]
    return [
        part for part in (*caches, *lists, *(layer for layers in lists for layer in layers or ())) if part is not None
    ]


def registries() -> list[dict[str, Any]]:
    """The tables in which a pass looks up its attention and its mask."""
    interfaces = ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS
    return [table for interface in interfaces for table in (interface._global_mapping, interface._local_mapping)]


def shared_functions(model: Any, cache: Any) -> list[Any]:
    """Functions that a pass runs although no forward names them: attention, its mask, operators and cache updates."""
    classes = [cls for cls in vars(cache_utils).values() if isinstance(cls, type)]  # A cache may add layers later.
    owners = dict.fromkeys([*classes, *map(type, parts := parts_of_cache(cache))])
    methods = [getattr(owner, name, None) for owner in owners for name in _CACHE_METHODS]
    methods += [getattr(part, "__dict__", {}).get(name) for part in parts for name in _CACHE_METHODS]
    operators = [value for name, value in vars(Tensor).items() if name.startswith("__") and inspect.isfunction(value)]
    registered = [table.get(attention_name(model)) for table in registries()]
    return [*registered, nn.functional.scaled_dot_product_attention, nn.Module._call_impl, *operators, *methods]


def vocabulary_of(model: Any) -> int | None:
    return getattr(model.config.get_text_config(decoder=True), "vocab_size", None)


def embedded_ids(model: Any) -> int:
    """How many token ids the decoder has an embedding for."""
    try:
        return int(model.get_decoder().get_input_embeddings().num_embeddings)
    except (AttributeError, NotImplementedError):
        return UNLIMITED


def offloaders(module: Any) -> list[Any]:
    """The hooks that accelerate's wrapper runs around this module's forward."""
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def adapt_every_token(kwargs: Kwargs) -> None:
    """Activated LoRA adapts the last `offset` tokens of a pass. After the prompt, it must adapt all of a draft."""
    if offsets := kwargs.get("alora_offsets"):
        kwargs["alora_offsets"] = [offset and UNLIMITED for offset in offsets]


def record_past(layer: Any, tokens: int) -> None:
    """Have a cache layer keep what it needs to undo up to `tokens` tokens."""
    if activate := getattr(layer, "activate_past_recording", None):
        # From transformers 5.25 on, the method takes the number of recurrent states to keep.
        takes_count = activate.__code__.co_argcount > 1 or activate.__code__.co_flags & inspect.CO_VARKEYWORDS
        activate(**({"recurrent_states_to_keep": tokens} if takes_count else {}))


def count_tokens(layer: Any, tokens: int) -> None:
    if (length := getattr(layer, "cumulative_length_linear", None)) is not None:
        length.add_(tokens)


def stop_recording(layer: Any) -> None:
    if getattr(layer, "record_past", False):
        layer.record_past = False


def generate_output(encoder_decoder: bool, cache: Any, **fields: Any) -> Any:
    cls = generation.GenerateEncoderDecoderOutput if encoder_decoder else generation.GenerateDecoderOnlyOutput
    return cls(**fields, **{CACHE_NAME: cache})
