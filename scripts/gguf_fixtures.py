"""Make the files in tests/data/gguf: tiny random models, converted by llama.cpp, and what the originals give.

    pip install sentencepiece protobuf
    python scripts/gguf_fixtures.py LLAMA_CPP_SOURCE LLAMA_QUANTIZE

Q8_0 holds these models' weights exactly, so a file that is read rightly gives the original's logits.
"""

import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import sentencepiece
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

FOLDER = Path(__file__).parents[1] / "tests" / "data" / "gguf"
TOKENS = 320
TEXTS = ["the cat's hat", " the  rain\n\n1. In 2024, 13 ran", "Größe: 五 🙂\t\r\n", "<|user|>the end<|end|>"]
CORPUS = ["the cat's hat is in the rain, and in 2024 the thin rat ran  there and then\n\n1. to the other end."] * 9
MARKERS = ["<|user|>", "<|assistant|>", "<|end|>"]
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

SIZES = {
    "vocab_size": TOKENS, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "tie_word_embeddings": True,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None,
}  # fmt: skip
NO_HEAD_SIZE = {"head_dim": None, "hidden_size": 64, "intermediate_size": 32}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {
    "rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75,
    "short_factor": [1 + i / 8 for i in range(6)], "long_factor": [1.0 + i for i in range(6)],
}  # fmt: skip
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 32}
SHARED = {"shared_expert_intermediate_size": 64}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2, "linear_key_head_dim": 8,
    "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 32,
    "rope_parameters": YARN | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2], "mrope_interleaved": True},
}  # fmt: skip
CONVOLUTION = NO_HEAD_SIZE | {"layer_types": ["conv", "full_attention"], "rope_parameters": LINEAR}
GEMMA_ROPE = {"full_attention": LINEAR, "sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}

# For each file: the model's type, its settings, and further arguments for the converter.
FILES: dict[str, tuple[str, dict[str, Any], list[str]]] = {
    "llama": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": False}, []),
    "llama-parts": ("llama", {"attention_bias": True, "mlp_bias": True}, ["--fuse-qkv", "--split-max-tensors", "16"]),
    "smollm3": ("smollm3", NO_HEAD_SIZE | {"num_hidden_layers": 4, "hidden_size": 32, "rope_parameters": YARN}, []),
    "mistral": ("mistral", {"sliding_window": None, "rope_parameters": LINEAR}, []),
    "mixtral": ("mixtral", LOCAL_EXPERTS, []),
    "ministral3": (
        "ministral3",
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
        [],
    ),
    "qwen2": ("qwen2", NO_HEAD_SIZE | {"rope_parameters": YARN}, []),
    "qwen2moe": ("qwen2_moe", EXPERTS | SHARED | {"head_dim": None, "rope_parameters": YARN}, []),
    "qwen3": ("qwen3", {"rope_parameters": YARN}, []),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "rope_parameters": YARN}, []),
    "qwen35": ("qwen3_5_text", DELTA_NET, ["--no-mtp"]),
    "qwen35moe": ("qwen3_5_moe_text", DELTA_NET | EXPERTS | SHARED, ["--no-mtp", "--fuse-gate-up-exps", "--fuse-qkv"]),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
        | {"sliding_window": 7, "query_pre_attn_scalar": 16, "rope_parameters": GEMMA_ROPE},
        [],
    ),
    "phi3": ("phi3", NO_HEAD_SIZE | {"rope_parameters": LONG, "original_max_position_embeddings": 32}, []),
    "lfm2": ("lfm2", CONVOLUTION | {"intermediate_size": 96, "block_multiple_of": 32}, []),
    "lfm2moe": ("lfm2_moe", CONVOLUTION | EXPERTS | {"num_dense_layers": 1}, []),
    "gpt-oss": ("gpt_oss", LOCAL_EXPERTS | {"sliding_window": 7, "rope_parameters": YARN | {"truncate": False}}, []),
}  # fmt: skip
SENTENCE_PIECE = "mistral", "mixtral", "gemma3", "phi3"
# `llama-quantize` gives one file a tensor of each type that our kernels read, and one of a type that they do not.
TYPES = {
    "0.attn_q": "q4_k", "0.attn_k": "q5_k", "0.attn_v": "q3_k", "0.attn_output": "q4_0", "0.ffn_gate": "iq4_xs",
    "0.ffn_up": "iq4_xs", "0.ffn_down": "q4_1", "1.attn_q": "iq4_nl", "1.attn_k": "q8_0", "1.attn_v": "f16",
    "1.attn_output": "q5_0", "1.ffn_gate": "mxfp4", "1.ffn_up": "q4_k", "1.ffn_down": "q5_1",
}  # fmt: skip


def build(model_type: str, settings: dict[str, Any]) -> Any:
    settings = {name: value for name, value in (SIZES | settings).items() if name != "head_dim" or value}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    torch.manual_seed(0)
    for name, weight in model.state_dict().items():
        stored = weight.mT if model_type == "gpt_oss" and name.endswith("_proj") else weight
        if weight.dim() == 1 or name.endswith("bias") or "conv" in name.split(".")[-2]:
            weight.add_(torch.randn(weight.shape) / 4).copy_(weight.bfloat16())
        else:  # Each block has a level of 127, even if heads are reordered, and a scale that is a power of two.
            levels = (torch.randn(stored.shape) * 40).round().clamp(-127, 127)
            levels[..., ::16] = 127 * torch.randn_like(levels[..., ::16]).sign()
            stored.copy_(levels / (1024 if "embed" in name else 256 if stored.shape[-1] < 128 else 512))
    return model.eval()


def save_tokenizer(folder: Path, is_sentence_piece: bool) -> list[list[int]]:
    """Returns the ids of `TEXTS`."""
    settings: dict[str, Any] = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    if is_sentence_piece:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS), model_prefix=folder / "tokenizer", model_type="bpe", vocab_size=TOKENS,
            byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False, minloglevel=2,
            control_symbols=MARKERS,
        )  # fmt: skip
        settings |= {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
        return pieces.encode(TEXTS[:-1], add_bos=True)  # SentencePiece itself does not look for markers.
    cuts = tokenizers.pre_tokenizers
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = cuts.Sequence([cuts.Digits(individual_digits=True), cuts.ByteLevel(add_prefix_space=False)])
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = ["<unk>", "<s>", "</s>", *MARKERS]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=TOKENS, special_tokens=special, initial_alphabet=cuts.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings).save_pretrained(folder)
    return [encoding.ids for encoding in backend.encode_batch(TEXTS)]


def convert(source: Path, model: Any, target: Path, arguments: list[str]) -> list[list[int]]:
    """The converter knows a splitting rule by a hash of a published vocabulary, so it is told this one's."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        ids = save_tokenizer(Path(folder), target.stem in SENTENCE_PIECE)
        command = ["convert", folder, "--outfile", str(target), "--model-name", "tiny", *arguments]
        with (
            mock.patch("conversion.base.TextModel.get_vocab_base_pre", return_value="smollm"),
            mock.patch("conversion.base.gguf.Metadata.get_model_id_components", return_value=[None] * 6),
            mock.patch("sys.argv", command),
        ):
            runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
    return ids


@torch.no_grad()
def main(source: Path, quantize: Path) -> None:
    sys.path[:0] = str(source), str(source / "gguf-py")
    FOLDER.mkdir(exist_ok=True)
    ids = torch.randint(TOKENS, (1, 80), generator=torch.Generator().manual_seed(0))
    logits, encoded = {"input_ids": ids}, {}
    for name, (model_type, settings, arguments) in FILES.items():
        model = build(model_type, settings)
        # LongRoPE has other factors for a short text.
        logits[name] = torch.cat([model(ids[:, :count]).logits[0, -8:, :16] for count in (20, 80)])
        encoded[name] = convert(source, model, FOLDER / f"{name}.gguf", ["--outtype", "q8_0", *arguments])
    save_file(logits, FOLDER / "logits.safetensors")
    cases = {name: dict(zip(TEXTS, encoded[name])) for name in ("llama", "mistral")}
    (FOLDER / "token_ids.json").write_text(json.dumps(cases) + "\n")
    with tempfile.TemporaryDirectory() as folder:
        dense = Path(folder) / "dense.gguf"
        convert(source, build("llama", {"hidden_size": 256}), dense, ["--outtype", "f32"])
        types = [word for name, kind in TYPES.items() for word in ("--tensor-type", f"blk.{name}={kind}")]
        subprocess.run([quantize, *types, dense, FOLDER / "every-type.gguf", "q4_k_m"], check=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
