"""Tiny seeded versions of transformers' generative architectures, and inputs for them."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto as auto

Inputs = dict[str, torch.Tensor]

VOCABULARY = 256
WORDS = range(5, 200)  # Special tokens lie outside.
PROMPT = 24
GAINS = (1.2, 2.0, 0.6, 3.0)  # scales for the weights, to try until the text varies
_MOST_PARAMETERS = 30_000_000
_MAPPINGS = (  # A later one wins, so that a model keeps its encoder.
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
ARCHITECTURES = dict(sorted({name: kind for names in _MAPPINGS for name, kind in names.items()}.items()))

_DEPTH = re.compile(r"(?!.*(shared|dense|nextn|mtp))(\w+_)?(layers?|depth)|num_blocks")
# The most that a setting may be. The first match counts.
_CEILINGS = {
    r"(\w+_)?vocab(_size(_per_layer_input)?)?|num_embeddings": VOCABULARY,
    r"index(er)?_n_heads": 32,  # With few heads its scores tie, which rules drafts out.
    r"index_topk_blocks|index_num_\w+": 4,
    r"index_block_size": 8,
    r"(base|latent)_channels": 32,
    r"num_query_tokens": 4,
    r"(linear_|mamba_)?(num_|n_)?(key_value|kv|key)_heads|num_global_key_value_heads": 2,
    r"mamba_(n|num)_heads": 8,
    r"(\w+_)?(heads|n_head)": 4,
    r"(qk_(rope|nope)_head|rotary)_dim": 8,
    r"(\w+_)?head_(dim|size)|d_kv|d_head|kv_channels|mamba_d_head|dim_head": 16,
    r"(\w+_)?(lora_rank|state_size|d_state)|hidden_size_per_layer_input": 16,
    r"mamba_d_ssm": 128,
    r"\w*(intermediate|ffn|d_ff|d_inner|n_inner|mlp_dim|dff)\w*": 96,
    r"\w*(hidden_size|hidden_dim|embed_dim|embedding_(dim|size)|proj(ection)?_dim)\w*": 64,
    r"d_model|n_embd|emb_dim|dim|lru_width|output_dim|\w*embeddings_size": 64,
    r"\w*(experts_per_tok(en)?|top_?k_experts)|(moe_)?top_?k|moe_k": 2,
    r"(\w+_)?shared_experts|(\w+_)?n_groups?|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"(\w+_)?experts|\w*expert_num": 4,
    r"sliding_window(_size)?|(attention_)?window_size|attention_chunk_size|local_radius": 32,
    r"(mamba_)?chunk_size|patch_size": 8,
    r"index_topk|indexer_budget|image_size": 32,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
_FIXED = {"use_cache": True, "tie_word_embeddings": False}
# For settings whose default is None, although the model needs them.
_NEEDED = {
    **dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts", "num_key_value_heads"), 4),
    **dict.fromkeys(("n_group", "topk_group", "n_shared_experts", "decoder_start_token_id"), 1),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), 2),
    "moe_intermediate_size": 32,
    "head_dim": 16,
    "pad_token_id": 0,
    "default_language": "en_XX",
    "image_token_index": WORDS.stop,
    "vocabulary_map": {"<image>": WORDS.stop},
    "attn_layer_indices": [1],
}
# Defaults do not always fit together, so these are tried in turn.
_VARIANTS: tuple[dict[str, Any], ...] = (
    {},
    {"fill": True},
    {"fill": True, "num_key_value_heads": 4, "head_dim": 16, "num_heads": 8},
    {"fill": True, "layer_types": ["linear_attention", "full_attention"]},
    {"fill": True, "layer_types": ["conv", "full_attention"]},
    {"fill": True, "num_key_value_heads": 4, "head_dim": 8, "tie_word_embeddings": True},
    {"fill": True, "first_layers": 8},  # for settings that name layers by number
    {"fill": True, "first_layers": 36},
)


def candidates(name: str) -> Iterator[Any]:
    """Models that may or may not run, or the errors that stopped them being built."""
    for variant in _VARIANTS:
        try:
            yield _build(name, variant)
        except Exception as error:
            yield error


def _build(name: str, variant: dict[str, Any]) -> Any:
    names = ARCHITECTURES[name]
    kind = getattr(transformers, names if isinstance(names, str) else names[0])
    default = AutoConfig.for_model(name)
    if kind.config_class in map(type, vars(default).values()):
        default = kind.config_class()
    config = _shrunk(default, variant, {}, top=True)
    options = {"experts_implementation": "eager"}  # The grouped product takes no float64.
    with torch.device("meta"):
        size = sum(weight.numel() for weight in kind._from_config(config, **options).parameters())
    if size > _MOST_PARAMETERS:
        raise MemoryError(f"still {size:,} parameters")
    torch.manual_seed(0)
    model = kind._from_config(config, **options).eval()
    enliven(model, GAINS[0])
    return model


def _shrunk(config: Any, variant: dict[str, Any], specials: dict[int, int], top: bool = False) -> Any:
    settings = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    changes = _fewer_layers(settings, variant.get("first_layers", 0))
    for name, value in (settings | changes).items():
        ceiling = next((n for pattern, n in _CEILINGS.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, PreTrainedConfig):
            changes[name] = _shrunk(value, variant, specials)
        elif re.search(r"token_(id|index)$|_index$", name) and type(value) is int and value >= WORDS.stop:
            changes[name] = specials.setdefault(value, VOCABULARY - 1 - len(specials))
        elif ceiling is not None and type(value) is int and value > ceiling:
            changes[name] = ceiling
        elif ceiling is not None and isinstance(value, list | tuple) and all(type(n) is int for n in value):
            changes[name] = [min(n, ceiling) for n in value]
        elif value is None and variant.get("fill") and name in _NEEDED:
            changes[name] = _NEEDED[name]
        elif name == "rope_parameters" and value and "mrope_section" in value:
            changes[name] = value | {"mrope_section": _sections(value)}
    changes |= {name: value for name, value in (_FIXED | variant).items() if name in settings}
    if "is_decoder" in settings and top and not config.is_encoder_decoder:
        changes["is_decoder"] = True
    if not top:  # What the parent chose for it.
        usual = vars(type(config)())
        changes = {name: value for name, value in settings.items() if value != usual.get(name)} | changes
    for derived in ("attention_head_dim", "attention_hidden_size"):
        changes.pop(derived, None)
    if "kv_lora_rank" in settings:  # Latent attention has a key for every head.
        changes["num_key_value_heads"] = 4
        changes.pop("qk_head_dim", None)
    small = type(config)(**changes)
    rope = getattr(small, "rope_parameters", None)
    if "mrope_section" in (getattr(small, "ignore_keys_at_rope_validation", None) or ()) and rope:
        rope.setdefault("mrope_section", _sections(rope))
    return small


def _sections(rope: dict[str, Any]) -> list[int]:
    pairs = int(8 * rope.get("partial_rotary_factor", 1))
    return [pairs // 3, pairs // 3, pairs - 2 * (pairs // 3)]


def _fewer_layers(settings: dict[str, Any], first: int) -> dict[str, Any]:
    """Keep the `first` layers; with 0, the first of each kind and the last."""
    depths = {name: n for name, n in settings.items() if _DEPTH.fullmatch(name) and type(n) is int and n > 2}
    changes: dict[str, Any] = {}
    for name, depth in depths.items():
        lists = {key: v for key, v in settings.items() if isinstance(v, list | tuple) and len(v) == depth}
        kinds = [repr([values[layer] for values in lists.values()]) for layer in range(depth)]
        kept = range(min(first, depth)) or sorted({*sorted(map(kinds.index, set(kinds)))[:5], depth - 1})
        changes |= {key: [values[layer] for layer in kept] for key, values in lists.items()}
        changes[name] = len(kept)
    for name, value in settings.items():
        if type(value) is int and re.fullmatch(r"\w+_layer_(period|offset)", name):
            changes[name] = 2 if name.endswith("period") else 1
    return changes


def enliven(model: Any, gain: float) -> None:
    """With the default initialisation a tiny model repeats one token whatever it is shown."""
    torch.manual_seed(0)
    with torch.no_grad():
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                if "A_log" in name:
                    weight.fill_(-3)  # By default a state forgets so fast that a wrong one would not show.
                elif weight.dim() >= 2 and weight.is_floating_point():
                    inputs = 4 if isinstance(module, torch.nn.Embedding) else weight[0].numel()
                    weight.normal_(std=gain / max(1, inputs if weight.dim() != 3 else weight.shape[-1]) ** 0.5)
        head = model.get_output_embeddings()
        if isinstance(head, torch.nn.Linear):
            head.weight = torch.nn.Parameter(torch.randn_like(head.weight) / head.weight.shape[1] ** 0.5)
    start = model.generation_config.decoder_start_token_id
    model.generation_config.update(
        **dict.fromkeys(("eos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens")),
        pad_token_id=0,
        decoder_start_token_id=1 if start is None and model.config.is_encoder_decoder else start,
    )


def text(rows: int) -> Inputs:
    """The second row is padded on the left."""
    ids = torch.randint(WORDS.start, WORDS.stop, (rows, PROMPT), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(PROMPT) >= 3 * torch.arange(rows)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def inputs(model: Any, rows: int) -> Iterator[tuple[str, Inputs]]:
    """Guesses at what the model takes, the richest first, in an order that does not depend on `rows`."""
    config, takes = model.config, inspect.signature(model.forward).parameters

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(0))

    if model.main_input_name in ("input_values", "inputs"):
        yield "audio", {"input_values": noise(rows, 4000)}
    if model.main_input_name == "input_features":
        parts = (config, getattr(config, "encoder_config", None))
        names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
        bins = next((getattr(part, name) for part in parts for name in names if hasattr(part, name)), 80)
        yield "audio", {"input_features": noise(rows, 64, bins)}
        yield "audio", {"input_features": noise(rows, bins, 2 * getattr(config, "max_source_positions", 32))}
    if model.main_input_name == "pixel_values" and config.is_encoder_decoder:
        yield "image", {"pixel_values": noise(rows, 3, 32, 32)}
    vision, token = getattr(config, "vision_config", None), getattr(config, "image_token_id", None)
    size, patch = getattr(vision, "image_size", None), getattr(vision, "patch_size", None)
    images = []
    if "image_grid_thw" in takes and type(patch) is int:
        width = 3 * getattr(vision, "temporal_patch_size", 1) * patch**2
        grid = torch.tensor([[1, 4, 4]] * rows)
        images.append({"pixel_values": noise(16 * rows, width), "image_grid_thw": grid})
    elif "pixel_values" in takes and type(size) is int:
        sizes = {"image_sizes": torch.tensor([[size, size]] * rows)} if "image_sizes" in takes else {}
        images += [{"pixel_values": noise(rows, *tiles, 3, size, size), **sizes} for tiles in ((), (1,))]
    for image in images:
        for count in (16, 4, 1) if token is not None else (0,):
            prompt = text(rows)
            prompt["input_ids"][:, 5 : 5 + count] = token or 0
            for name in {"mm_token_type_ids", "token_type_ids"} & set(takes):
                prompt[name] = (prompt["input_ids"] == (token or -1)).long()
            if "qformer_input_ids" in takes:
                prompt["qformer_input_ids"] = text(rows)["input_ids"]
            yield "image", prompt | image
    yield "text", text(rows)
