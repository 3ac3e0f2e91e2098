"""Load the model that a command names, and turn a prompt into its inputs."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from anpd.cli.terminal import UserError
from anpd.kernels import selection
from anpd.model.replay import cuda_graph

_COLDEST = 1e-5  # Below this a temperature overflows the logits, and means greedy anyway.
# A model's own generation config may ask for what the commands cannot show or time.
_ONE_ANSWER = {
    "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False, "output_attentions": False,
    "output_hidden_states": False, "prompt_lookup_num_tokens": None, "assistant_early_exit": None,
}  # fmt: skip


@dataclass(frozen=True)
class Loaded:
    model: Any
    tokenizer: Any

    @property
    def positions(self) -> int | None:
        text = self.model.config.get_text_config(decoder=True)
        return getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)

    def until_end(self, answer: list[int]) -> list[int]:
        """Up to and with the first end-of-text token."""
        listed = self.model.generation_config.eos_token_id
        endings = set(listed) if isinstance(listed, list) else {listed}
        return answer[: next((i + 1 for i, token in enumerate(answer) if token in endings), None)]

    def inputs(self, prompts: Sequence[str], new_tokens: int) -> dict[str, Any]:
        """Each prompt as a user's turn if the model has a chat template, and as it is if not."""
        texts, chat = list(prompts), bool(self.tokenizer.chat_template)
        if chat:
            turns = [[{"role": "user", "content": text}] for text in texts]
            texts = self.templated(turns, add_generation_prompt=True)
        return self.fitting(self.encode(texts, templated=chat), new_tokens)

    def encode(self, texts: Sequence[str], templated: bool) -> dict[str, Any]:
        texts = [re.sub("[\ud800-\udfff]", "\ufffd", text) for text in texts]  # bytes that were not text
        side = "right" if self.model.config.is_encoder_decoder else "left"
        encoded = self.tokenizer(
            texts,
            add_special_tokens=not templated,
            padding=len(texts) > 1,
            padding_side=side,
            return_tensors="pt",
        )
        return {name: encoded[name].to(self.model.device) for name in ("input_ids", "attention_mask")}

    def fitting(self, encoded: dict[str, Any], new_tokens: int) -> dict[str, Any]:
        length = encoded["input_ids"].shape[1]
        if not length:
            raise UserError("The prompt has no tokens that this model knows. Give another.")
        limit = self.positions
        needed = max(length, new_tokens) if self.model.config.is_encoder_decoder else length + new_tokens
        if limit and needed > limit:
            raise UserError(
                f"A prompt of {length} tokens and {new_tokens} new ones do not fit the model's {limit} positions. "
                "Shorten the prompt, or lower --max-new-tokens."
            )
        return encoded

    def options(self, new_tokens: int, temperature: float) -> dict[str, Any]:
        sampling = temperature >= _COLDEST
        options = {"max_new_tokens": new_tokens, "do_sample": sampling, "use_cache": True, "tokenizer": self.tokenizer}
        return options | ({"temperature": temperature} if sampling else {})

    def templated(self, chats: Any, **options: bool) -> Any:
        try:
            return self.tokenizer.apply_chat_template(chats, tokenize=False, **options)
        except Exception as error:  # A template raises what it likes.
            raise UserError(
                f"The model's chat template failed: {gist(error)}. Mend it, or use another model."
            ) from error


def load_tokenizer(name: str) -> Any:
    transformers.logging.set_verbosity_error()
    if not os.path.isdir(name) and (name.startswith((".", "/", "~")) or os.path.exists(name)):
        raise UserError(f"There is no model folder at {name}. Give a folder, or a name on the Hugging Face Hub.")
    return fetch(transformers.AutoTokenizer, name)


def usable_device(device: str) -> str:
    """Also checks the variables that say how passes run on it."""
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"The device {device!r} is not available ({gist(error)}). Try --device cpu.") from error
    try:
        selection.setting()
        cuda_graph.wanted(torch.device(device))
    except ValueError as error:
        raise UserError(str(error)) from error
    return device


def load(name: str, dtype: str, device: str | None, tokenizer: Any = None) -> Loaded:
    device = usable_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    tokenizer = load_tokenizer(name) if tokenizer is None else tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    config = fetch(transformers.AutoConfig, name)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    if dtype == "auto" and device == "cpu":
        dtype = "float32"  # Many processors have no fast half precision.
    model = fetch(kind, name, dtype=dtype).to(device)
    model.generation_config.update(**_ONE_ANSWER)
    return Loaded(model, tokenizer)


def fetch(kind: Any, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # The hub, JSON, safetensors and tokenizers each raise their own kinds.
        raise UserError(
            f"Cannot load {name!r}: {gist(error)}. Give the folder of a text model, or its name on the "
            "Hugging Face Hub, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        ) from error


def gist(error: BaseException) -> str:
    return (str(error).strip().partition("\n")[0][:200] or type(error).__name__).rstrip(".")
