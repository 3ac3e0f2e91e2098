"""Load the model that the user names, and turn prompts into arguments for its `generate`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from anpd.errors import UserError, explained, raise_if_out_of_memory, shown_to_user
from anpd.frontend import fit
from anpd.ignored import warn_once
from anpd.kernels import launch, selection
from anpd.model.replay import cuda_graph

LEAST_TEMPERATURE = 1e-5  # A lower temperature would overflow the logits, so it is treated as greedy.
# These override the model's generation config, which may ask for beams, extra outputs or transformers' own drafting.
_ONE_PLAIN_ANSWER = {
    "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False, "output_attentions": False,
    "output_hidden_states": False, "output_scores": False, "output_logits": False, "use_cache": True,
    "prompt_lookup_num_tokens": None, "assistant_early_exit": None,
}  # fmt: skip
_GIVE_A_MODEL = "Give the folder of a text model, or a name on the Hub such as HuggingFaceTB/SmolLM2-135M-Instruct."
_MAKE_ROOM = "Free some memory, give --dtype bfloat16 if the model is in float32, or choose a smaller model."


@dataclass(frozen=True)
class Loaded:
    """A model and its tokenizer."""

    model: Any
    tokenizer: Any

    @property
    def positions(self) -> int | None:
        """The most tokens that the model takes, prompt and answer together. None if its config sets no limit."""
        text = self.model.config.get_text_config(decoder=True)
        return getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)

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
        # Python keeps undecodable bytes of the command line as lone surrogates, which a tokenizer refuses.
        texts = [re.sub("[\ud800-\udfff]", "\ufffd", text) for text in texts]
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


def load_tokenizer(name: str) -> Any:
    transformers.logging.set_verbosity_error()
    if not os.path.isdir(name) and (name.startswith((".", "/", "~")) or os.path.exists(name)):
        raise UserError(f"There is no model folder at {name}. {_GIVE_A_MODEL}")
    return fetch(transformers.AutoTokenizer, name)


def usable_device(device: str) -> str:
    """Return `device`, once it has been tried and anpd's environment variables have been checked."""
    with explained(f"The device {device!r} is not available", "Try --device cpu."):
        torch.zeros(1, device=device).item()
    with shown_to_user(ValueError):
        selection.setting()
        cuda_graph.wanted(torch.device(device))
    return device


def load(name: str, dtype: str, device: str | None, tokenizer: Any = None, *, on_cpu: str = "auto") -> Loaded:
    """A `dtype` of "auto" is the checkpoint's own, unless `on_cpu` names another for a CPU."""
    return load_together([name], dtype, device, tokenizer, on_cpu=on_cpu)[0]


def load_together(
    names: Sequence[str], dtype: str, device: str | None, tokenizer: Any = None, *, on_cpu: str = "auto"
) -> list[Loaded]:
    """Load a model and any draft model, once it is known that they fit together. `tokenizer` is the first one's."""
    place = torch.device(usable_device(device or ("cuda" if torch.cuda.is_available() else "cpu")))
    tokenizers = [load_tokenizer(names[0]) if tokenizer is None else tokenizer, *map(load_tokenizer, names[1:])]
    dtype = on_cpu if dtype == "auto" and place.type == "cpu" else dtype
    checkpoints = [_checkpoint(name, dtype, place) for name in names]
    fit.check(checkpoints, place)
    return [_load(checkpoint, own, place) for checkpoint, own in zip(checkpoints, tokenizers)]


def _checkpoint(name: str, asked: str, device: torch.device) -> fit.Checkpoint:
    config = fetch(transformers.AutoConfig, name)
    if asked == "auto" and device.type == "cpu" and config.dtype is torch.float16 and config.dtype not in launch.KINDS:
        # bfloat16 would be smaller, but would round the weights.
        asked = "float32"
        warn_once(
            f"Our kernels do not take float16 on this processor, so {name} is loaded in float32. "
            "--dtype bfloat16 needs half the memory"
        )
    return fit.Checkpoint(name, config, _auto_class(config), None if asked == "auto" else getattr(torch, asked))


def _load(checkpoint: fit.Checkpoint, tokenizer: Any, device: torch.device) -> Loaded:
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # With accelerate, weights go straight to the device, so a large model need not fit in RAM first.
    device_map = str(device) if transformers.utils.is_accelerate_available() else None
    model = fetch(checkpoint.auto_class, checkpoint.name, dtype=checkpoint.dtype or "auto", device_map=device_map)
    model.generation_config.update(**_ONE_PLAIN_ANSWER)
    if device_map is None:
        with explained(f"{checkpoint.name} does not fit on {device}", _MAKE_ROOM, torch.OutOfMemoryError):
            model = model.to(device)
    return Loaded(model, tokenizer)


def _auto_class(config: Any) -> Any:
    """A model that also takes images may have no text-only class. It is then loaded whole, and given only text."""
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    text_only = not takes_images or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if text_only else transformers.AutoModelForImageTextToText


def fetch(auto_class: Any, name: str, **options: Any) -> Any:
    """Call `from_pretrained`, without running any code that comes with the model."""
    cure = f"Check that the model is whole. {_GIVE_A_MODEL}" if os.path.isdir(name) else _GIVE_A_MODEL
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:
        with explained(f"There is too little memory to load {name!r}", _MAKE_ROOM):
            raise_if_out_of_memory(error)
        with explained(f"Cannot load {name!r}", cure):
            raise


def as_list(value: Any) -> list[Any]:
    """Settings such as `eos_token_id` and `stop` may be None, one value or several."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
