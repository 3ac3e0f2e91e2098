"""Load the model that the user names, and turn prompts into arguments for its `generate`."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from anpd.errors import LoadError, UserError, explained, raise_if_out_of_memory, shown_to_user
from anpd.frontend import fit
from anpd.kernels import launch, selection
from anpd.loading.source import Source
from anpd.model.packed import ONLY_CPU
from anpd.model.replay import cuda_graph
from anpd.warn import warn_once

LEAST_TEMPERATURE = 1e-5  # A lower temperature would overflow the logits, so it is treated as greedy.
_PIECE = 1 << 15  # characters that are counted at a time
# These override the model's generation config, which may ask for beams, extra outputs or transformers' own drafting.
_ONE_PLAIN_ANSWER = {
    "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False, "output_attentions": False,
    "output_hidden_states": False, "output_scores": False, "output_logits": False, "use_cache": True,
    "prompt_lookup_num_tokens": None, "assistant_early_exit": None,
}  # fmt: skip
_GIVE_A_MODEL = (
    "Give a text model's folder or GGUF file, or a name on the Hub such as HuggingFaceTB/SmolLM2-135M-Instruct."
)
_MAKE_ROOM = (
    "Free some memory, give --dtype bfloat16 if the model is in float32 or --bits 4, or choose a smaller model."
)


@dataclass(frozen=True)
class Loaded:
    """A model and its tokenizer."""

    model: Any
    tokenizer: Any

    @property
    def positions(self) -> int | None:
        return positions_of(self.model.config)

    @property
    def end_tokens(self) -> list[int]:
        """The ids at which `generate` ends an answer."""
        return as_list(self.model.generation_config.eos_token_id)

    def until_end(self, answer: list[int]) -> list[int]:
        """Cut `answer` after its first end token, which removes a batch's padding."""
        return answer[: next((i + 1 for i, token in enumerate(answer) if token in self.end_tokens), None)]

    def inputs(self, prompts: Sequence[str], new_tokens: int) -> dict[str, Any]:
        """Encode a batch of prompts. If the model has a chat template, each prompt becomes a user's message."""
        texts, chat = list(prompts), bool(self.tokenizer.chat_template)
        if chat:
            turns = [[{"role": "user", "content": text}] for text in texts]
            texts = self.templated(turns, add_generation_prompt=True)
        return self.check_length(self.encode(texts, templated=chat), new_tokens)

    def encode(self, texts: Sequence[str], templated: bool) -> dict[str, Any]:
        """Tokenise and pad `texts`. A `templated` text already holds its special tokens."""
        texts = list(map(_decodable, texts))
        side = "right" if self.model.config.is_encoder_decoder else "left"
        encoded = self.tokenizer(
            texts,
            add_special_tokens=not templated,
            padding=len(texts) > 1,
            padding_side=side,
            return_tensors="pt",
        )
        return {name: encoded[name].to(self.model.device) for name in ("input_ids", "attention_mask")}

    def check_length(self, encoded: dict[str, Any], new_tokens: int) -> dict[str, Any]:
        """Return `encoded`, unless the prompt is empty or leaves no room for `new_tokens`."""
        length = encoded["input_ids"].shape[1]
        if not length:
            raise UserError("The prompt has no tokens that this model knows. Give another prompt.")
        limit = self.positions
        needed = max(length, new_tokens) if self.model.config.is_encoder_decoder else length + new_tokens
        if limit and needed > limit:
            raise UserError(
                f"A prompt of {length} tokens and {new_tokens} new ones do not fit the model's {limit} positions. "
                "Shorten the prompt, or lower --max-new-tokens."
            )
        return encoded

    def options(self, new_tokens: int, temperature: float) -> dict[str, Any]:
        sampling = temperature >= LEAST_TEMPERATURE
        options = {"max_new_tokens": new_tokens, "do_sample": sampling, "tokenizer": self.tokenizer}
        return options | ({"temperature": temperature} if sampling else {})

    def templated(self, chats: Any, **options: bool) -> Any:
        with explained("The model's chat template failed", "Fix the template, or use another model."):
            return self.tokenizer.apply_chat_template(chats, tokenize=False, **options)


def positions_of(config: Any) -> int | None:
    """The most tokens that the model takes, prompt and answer together. None if its config sets no limit."""
    text = config.get_text_config(decoder=True)
    return getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)


def tokens_beyond(tokenizer: Any, text: str, limit: int) -> int | None:
    """If `text` is far longer than `limit` tokens, a count that it exceeds.

    Tokenising a huge text could take many seconds, so its pieces are counted only until there are too many tokens.
    """
    count = 0
    for start in range(_PIECE, len(text), _PIECE):
        piece = _decodable(text[start - _PIECE : start])
        # A cut may add a few tokens.
        count += len(tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]) - 8
        if count > limit:
            return count
    return None


def _decodable(text: str) -> str:
    """Python keeps undecodable bytes of the command line as lone surrogates, which a tokenizer refuses."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def source_of(name: str, bits: int | None = None, gguf_file: str | None = None) -> Source:
    """The model that a command names. Nothing is read yet, and no code that comes with a model is ever run."""
    transformers.logging.set_verbosity_error()
    source = Source(name, bits, gguf_file)
    if not (source.is_gguf or os.path.isdir(source.name)) and name.startswith((".", "/", "~")):
        raise UserError(f"There is no model at {name}. {_GIVE_A_MODEL}")
    return source


def load_tokenizer(source: Source) -> Any:
    with _explained(source):
        return source.tokenizer()


def config_of(source: Source) -> Any:
    with _explained(source):
        return source.config


def path_of(source: Source) -> Path:
    """A GGUF file's place on this machine, or that of its first part."""
    with _explained(source):
        return source.file.path


def usable_device(device: str) -> str:
    """Return `device`, once it has been tried and anpd's environment variables have been checked."""
    with explained(f"The device {device!r} is not available", "Try --device cpu."):
        torch.zeros(1, device=device).item()
    with shown_to_user(ValueError):
        selection.setting()
        cuda_graph.wanted(torch.device(device))
    return device


def load(source: Source, dtype: str, device: str | None, tokenizer: Any = None, *, on_cpu: str = "auto") -> Loaded:
    """A `dtype` of "auto" is the checkpoint's own, unless `on_cpu` names another for a checkpoint on a CPU."""
    return load_together([source], dtype, device, tokenizer, on_cpu=on_cpu)[0]


def load_together(
    sources: Sequence[Source], dtype: str, device: str | None, tokenizer: Any = None, *, on_cpu: str = "auto"
) -> list[Loaded]:
    """Load a model and any draft model, once it is known that they fit together. `tokenizer` is the first one's."""
    needs_cpu = any(source.needs_cpu for source in sources)
    if needs_cpu and device and device.partition(":")[0] != "cpu":
        raise UserError(f"{ONLY_CPU}. Leave out --device, or give the original checkpoint without --bits.")
    place = torch.device(usable_device(device or ("cuda" if not needs_cpu and torch.cuda.is_available() else "cpu")))
    tokenizers = [load_tokenizer(sources[0]) if tokenizer is None else tokenizer, *map(load_tokenizer, sources[1:])]
    dense = on_cpu if dtype == "auto" and place.type == "cpu" else dtype
    checkpoints = [_checkpoint(source, dtype if source.needs_cpu else dense, place) for source in sources]
    fit.check(checkpoints, place)
    return [_load(*each, place) for each in zip(sources, (checkpoint.dtype for checkpoint in checkpoints), tokenizers)]


def _checkpoint(source: Source, asked: str, device: torch.device) -> fit.Checkpoint:
    config = config_of(source)
    if asked == "auto" and device.type == "cpu" and config.dtype is torch.float16 and config.dtype not in launch.KINDS:
        # bfloat16 would be smaller, but would round the weights.
        asked = "float32"
        warn_once(
            f"Our kernels do not take float16 on this processor, so {source.name} is loaded in float32. "
            "--dtype bfloat16 needs half the memory"
        )
    dtype = None if asked == "auto" else getattr(torch, asked)
    return fit.Checkpoint(source.name, config, source.auto_class, dtype, source.bits, source.packed_size(dtype))


def _load(source: Source, dtype: torch.dtype | None, tokenizer: Any, device: torch.device) -> Loaded:
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # With accelerate, weights go straight to the device, so a large model need not fit in RAM first.
    is_placed = transformers.utils.is_accelerate_available() and not source.needs_cpu
    with _explained(source):
        model = source.model(dtype, device_map=str(device) if is_placed else None)
    model.generation_config.update(**_ONE_PLAIN_ANSWER)
    if not is_placed:
        with explained(f"{source.name} does not fit on {device}", _MAKE_ROOM, torch.OutOfMemoryError):
            model = model.to(device)
    return Loaded(model, tokenizer)


@contextlib.contextmanager
def _explained(source: Source) -> Iterator[None]:
    cure = f"Check that the model is whole. {_GIVE_A_MODEL}" if os.path.exists(source.name) else _GIVE_A_MODEL
    try:
        yield
    except LoadError as error:
        raise UserError(str(error)) from error
    except Exception as error:
        with explained(f"There is too little memory to load {source.name!r}", _MAKE_ROOM):
            raise_if_out_of_memory(error)
        with explained(f"Cannot load {source.name!r}", cure):
            raise


def as_list(value: Any) -> list[Any]:
    """Settings such as `eos_token_id` and `stop` may be None, one value or several."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
