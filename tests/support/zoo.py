"""Tiny seeded models whose text depends on mask, position and cache, and drafters to try them with."""

import copy
import functools
import random
import re

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.models.lfm2 import modeling_lfm2

from anpd import Assistant, DraftTree

VOCABULARY = 64
CACHE = "cache" if "cache" in transformers.generation.GenerateDecoderOnlyOutput.__annotations__ else "past_key_values"
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
}
_SHARED = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "tie_word_embeddings": False}
_SMALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager"}
_SEQ2SEQ = {"vocab_size": VOCABULARY, "d_model": 32, "decoder_start_token_id": 1, "forced_eos_token_id": None}
_TWO_STACKS = _SEQ2SEQ | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
ROLLS_BACK_RECURRENCE = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 25)
_RECURRENT = "chain" if ROLLS_BACK_RECURRENCE else "plain"
_SHARES_CONVOLUTION = hasattr(modeling_lfm2, "causal_conv1d_forward")
_DELTA = "tree" if _SHARES_CONVOLUTION else _RECURRENT

# name: the most that it must allow, and its settings
ZOO = {
    "llama": ("tree", SIZES),
    "qwen2": ("tree", SIZES),
    "qwen3": ("tree", SIZES),
    "gpt2": ("tree", _SMALL | {"n_positions": 256}),
    "gpt_neox": ("tree", _SMALL | {"intermediate_size": 48}),
    "opt": ("tree", _SMALL | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "phi3": ("tree", SIZES),
    "mixtral": ("tree", SIZES | _EXPERTS | {"num_local_experts": 4}),
    "granitemoe": ("tree", SIZES | _EXPERTS | {"num_local_experts": 4}),
    "qwen3_moe": ("tree", SIZES | _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16}),
    "mistral": ("tree", SIZES | {"sliding_window": 7}),
    "gemma2": ("tree", SIZES | _MIXED | {"attn_implementation": "eager"}),
    "gemma3_text": ("tree", SIZES | _MIXED),
    "gpt_oss": ("tree", SIZES | _MIXED | _EXPERTS | {"num_local_experts": 4}),
    "llama4_text": (
        "tree",
        SIZES | {"attention_chunk_size": 9, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 48},
    ),
    "bloom": ("chain", _SMALL),
    "mpt": ("chain", _SMALL | {"use_cache": True}),
    "falcon": ("chain", _SMALL | {"alibi": True}),
    "gpt_neo": ("chain", _SMALL | {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 7}),
    "lfm2": ("tree" if _SHARES_CONVOLUTION else "chain", SIZES | {"layer_types": ["conv", "full_attention"]}),
    "qwen3_5_text": (_DELTA, SIZES | _DELTA_NET),
    "qwen3_next": (
        _DELTA,
        SIZES | _DELTA_NET | _EXPERTS
        | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    ),
    "mamba2": (
        _RECURRENT,
        {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}
        | {"num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 8},
    ),
    "mamba": (_RECURRENT, {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "jamba": (
        _RECURRENT,
        SIZES | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1}
        | {"use_mamba_kernels": False, "mamba_d_state": 4},
    ),
    "t5": ("tree", _SEQ2SEQ | {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}),
    "bart": ("tree", _TWO_STACKS),
    "m2m_100": ("chain", _TWO_STACKS),
    "whisper": (
        "tree",
        _TWO_STACKS | {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None},
    ),
}  # fmt: skip


def enliven(model, dtype=torch.float32):
    """With the default initialisation a tiny model repeats one token whatever it is shown."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() >= 2 and "A_log" not in name:
                inputs = weight.shape[-1] if "emb" not in name and "shared" not in name else 2
                weight.copy_(torch.randn(weight.shape, generator=generator) * 1.5 / inputs**0.5)
                if re.search("encoder_attn.out|EncDecAttention.o|dense_4h|fc2|\\.wo\\.", name):
                    weight *= 0.3  # These would drown the last token in what all positions share.
                if re.search("word_embeddings|embed_in", name):
                    weight *= 4
        # Some architectures tie the head whatever they are told, and then echo their input.
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(torch.randn(head.weight.shape, generator=generator) * 0.3)
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return model.to(dtype).eval()


def build(name="llama", dtype=torch.float32, **changes):
    settings = _SHARED | ZOO[name][1] | changes
    options = {key: settings.pop(key) for key in ("attn_implementation", "experts_implementation") if key in settings}
    config = AutoConfig.for_model(name, **settings)
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    if name == "whisper":
        kind = transformers.AutoModelForSpeechSeq2Seq
    torch.manual_seed(0)
    return enliven(kind.from_config(config, **options), dtype)


shared = functools.cache(build)  # for tests that leave the model as it is


def prompt(lengths=(24,), seed=0):
    """Left-padded rows that end as they begin."""
    generator, width = torch.Generator().manual_seed(seed), max(lengths)
    ids = torch.randint(2, VOCABULARY - 4, (len(lengths), width), generator=generator)
    mask = torch.arange(width) >= width - torch.tensor(lengths)[:, None]
    for row, length in enumerate(lengths):
        echo = min(4, length // 2)
        ids[row, width - echo :] = ids[row, width - length :][:echo].clone()
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def inputs_for(model, lengths=(24,)):
    if model.config.model_type == "whisper":
        features = torch.randn((len(lengths), 8, 20), generator=torch.Generator().manual_seed(0))
        return {"input_features": features.to(model.dtype)}
    return prompt(lengths)


class Oracle:
    """Knows each row's answer, and hides part of it among wrong siblings and before a wrong tail."""

    top_guesses = 2

    def __init__(self, answers, prompt_lengths, seed=0, junk=range(VOCABULARY)):
        self.answers, self.prompt_lengths, self.seed, self.junk = answers, prompt_lengths, seed, junk

    def start(self, context):
        self.answer = self.answers[context.row]
        self.random = random.Random(self.seed * 100 + context.row)
        # A drafter that starts afresh in mid-call finds some of the answer in its prompt.
        self.at = len(context.prompt) - self.prompt_lengths.setdefault(context.row, len(context.prompt))

    def observe(self, result):
        self.at += len(result.tokens)
        self.root = int(result.tokens[-1])

    def draft(self, budget):
        tokens, parents, chances, tip = [self.root], [-1], [1.0], 0
        right = self.answer[self.at :][: self.random.randint(0, 5)]
        for token in [*right, self.random.choice(self.junk)]:
            for _ in range(self.random.randint(0, 1)):
                parents.append(self.random.choice([tip, len(tokens) - 1]))
                tokens.append(self.random.choice(self.junk))
                chances.append(0.01)
            parents.append(tip)
            tip = len(tokens)
            tokens.append(token)
            chances.append(0.9)
        return DraftTree(tokens, parents, chances)


def oracle(answers, draft_tokens=12, trust_hooks=False, **options):
    answers = answers.tolist() if isinstance(answers, torch.Tensor) else answers
    return Assistant(
        functools.partial(Oracle, answers, {}, **options), draft_tokens=draft_tokens, trust_hooks=trust_hooks
    )


def sequences(result):
    return getattr(result, "sequences", result)


def cache_of(result):
    return result[CACHE]


def new_tokens(model, inputs, result):
    if model.config.is_encoder_decoder:
        whole = model.config.model_type != "whisper" or not isinstance(result, torch.Tensor)
        return sequences(result)[:, int(whole) :]
    return sequences(result)[:, inputs["input_ids"].shape[1] if "input_ids" in inputs else 0 :]


def assert_speculated(stats):
    assert 0 < stats.accepted < stats.drafted, stats


def assert_backend(model, stats):
    """A model of the zoo runs on our kernels and is replayed if it takes trees. float64 has only the eager path."""
    name = model.config.get_text_config(decoder=True).model_type
    # Llama 4 computes with the cache's length in Python, and T5 adds a bias to the mask, so neither is captured.
    replayed = stats.mode == "tree" and model.dtype is not torch.float64 and name not in ("llama4_text", "t5")
    # In transformers 5.17, LongRoPE branches on a tensor's value.
    replayed &= transformers.__version__ != "5.17.0" or "longrope" not in str(model.config)
    assert stats.backend == ("replay" if replayed else "eager"), stats
    if stats.drafted and name in ZOO and ZOO[name][0] == "tree":
        assert stats.mode == "tree", stats


def assert_same(ours, plain, tolerance=1e-4):
    assert type(ours) is type(plain)
    assert sequences(ours).tolist() == sequences(plain).tolist()
    if not isinstance(plain, torch.Tensor):
        assert list(ours.keys()) == list(plain.keys())
        for name in {"scores", "logits"} & set(plain.keys()):
            torch.testing.assert_close(ours[name], plain[name], atol=tolerance, rtol=tolerance)


def assert_same_cache(ours, plain, tolerance=1e-4):
    assert type(ours) is type(plain)
    ours, plain = (getattr(cache, "self_attention_cache", cache) for cache in (ours, plain))
    assert [type(layer) for layer in ours.layers] == [type(layer) for layer in plain.layers]
    for layer, expected in zip(ours.layers, plain.layers):
        assert not getattr(layer, "record_past", False)
        for name in ("keys", "values", "conv_states", "recurrent_states", "cumulative_length"):
            found, wanted = getattr(layer, name, None), getattr(expected, name, None)
            torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)


def compare(model, inputs=None, make=dict, speculates=True, trust_hooks=False, **options):
    """Generate plainly and with an oracle, each with fresh options from `make`; return the result and stats."""
    inputs = inputs_for(model) if inputs is None else inputs
    options = options if "max_length" in options else {"max_new_tokens": 48} | options
    torch.manual_seed(1)
    plain = model.generate(**inputs, **options, **make())
    state = torch.get_rng_state()
    copies = options.get("num_return_sequences", 1)
    assistant = oracle(new_tokens(model, inputs, plain)[::copies], trust_hooks=trust_hooks)
    torch.manual_seed(1)
    ours = model.generate(**inputs, **options, **make(), assistant=assistant)
    assert_same(ours, plain, 1e-4 if model.dtype is torch.float64 else 2e-3)
    assert torch.equal(torch.get_rng_state(), state)
    if speculates:
        assert_speculated(assistant.stats)
    return ours, plain, assistant.stats


def compare_on_kernels(model, *args, **options):
    """`compare`, which also asserts that the passes ran on the fastest back end that the model can have."""
    ours, plain, stats = compare(model, *args, **options)
    assert_backend(model, stats)
    return ours, plain, stats


def tokenizer(reverse=False):
    """One character a token."""
    from tokenizers import Tokenizer, decoders, models

    letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456 .\x1b"
    vocabulary = {
        token: index for index, token in enumerate(["<pad>", "<s>", *(letters[::-1] if reverse else letters)])
    }
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", padding_side="left"
    )


def blurred(model, noise=0.06):
    """A copy that mostly agrees with `model`, as a draft model does."""
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(2)
    with torch.no_grad():
        weight = other.get_output_embeddings().weight
        weight += noise * torch.randn(weight.shape, generator=generator)
    return other


def check(model, assistant, inputs=None, speculates=True, **options):
    """Generate plainly and with `assistant` under one seed, compare all that is returned, and return the stats."""
    inputs = inputs_for(model) if inputs is None else inputs
    options = {"max_new_tokens": 48, "return_dict_in_generate": True, "output_scores": True} | options
    torch.manual_seed(1)
    plain = model.generate(**inputs, **options)
    torch.manual_seed(1)
    ours = model.generate(**inputs, **options, assistant=assistant)
    assert_same(ours, plain, 1e-4 if model.dtype is torch.float64 else 2e-3)
    if speculates:
        assert_speculated(assistant.stats)
    return assistant.stats
