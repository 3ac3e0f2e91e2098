"""Whether two models mean the same by their token ids, and translation through text if they do not."""

import functools
import weakref
from typing import Any

import transformers

from anpd.model import compat
from anpd.ngram.text import fingerprint, of_text
from anpd.paths import Paths

UNSETTLED = 4  # This many tokens at a text's end may still be tokenised another way.
_PADDING = 512  # A padded vocabulary is assumed to add at most this many ids.
_WINDOW = 1024  # Only the text's last 1024 to 2047 tokens are translated.
_ANCHOR = 8  # This many tokens before a draft are decoded with it, so that spaces come out right.

_agreements: weakref.WeakKeyDictionary[Any, dict[str, bool]] = weakref.WeakKeyDictionary()


def size_of(model: Any) -> int:
    listed = compat.vocabulary_of(model)
    return int(listed or len(model.get_output_embeddings().weight))


def bridge(model: Any, tokenizer: Any, small: Any, own_tokenizer: Any) -> "Translator | None":
    """A translator between the two models' tokens, or None if they share a vocabulary."""
    if own_tokenizer is not None:
        if tokenizer is None:
            raise ValueError(
                "draft_tokenizer= translates through text, which needs the main model's tokenizer too. "
                "Pass tokenizer= to DraftModelAssistant or to generate."
            )
        tokenizer, own_tokenizer = of_text(tokenizer), of_text(own_tokenizer)
        if (saved := _saved_with(small.name_or_path, size_of(small))) and not _agree(saved, own_tokenizer):
            raise ValueError(f"draft_tokenizer= is not the tokenizer of {small.name_or_path}. Load it from there.")
        return None if _agree(tokenizer, own_tokenizer) else Translator(tokenizer, own_tokenizer, small)
    sizes = size_of(small), size_of(model)
    known = _saved_with(small.name_or_path, sizes[0]), of_text(tokenizer) or _saved_with(model.name_or_path, sizes[1])
    alike = _agree(*known) if all(known) else abs(sizes[0] - sizes[1]) <= min(_PADDING, *sizes)
    if not alike:
        raise ValueError(
            f"The draft model has another vocabulary ({sizes[0]} tokens) than the main model ({sizes[1]}). "
            "Pass both draft_tokenizer= and tokenizer=, or use a draft model of the same family."
        )
    return None


@functools.lru_cache(maxsize=4)
def _saved_with(name: str, size: int) -> Any:
    """The tokenizer that came with a model, if it is on this machine. Sizes alone can mislead."""
    try:
        found = transformers.AutoTokenizer.from_pretrained(name, local_files_only=True, trust_remote_code=False)
    except Exception:  # Each class of tokenizer raises errors of its own.
        return None
    return found if 2 * len(found) >= size else None  # If its files are missing, an almost empty one is loaded.


def _agree(one: Any, other: Any) -> bool:
    """Whether nine tenths of two vocabularies are equal. Models of one family may rename a few special tokens."""
    known, key = _agreements.setdefault(one, {}), fingerprint(other)
    if key not in known:
        ours, theirs = one.get_vocab().items(), other.get_vocab().items()
        known[key] = len(ours & theirs) >= 0.9 * min(len(ours), len(theirs))
    return known[key]


class Translator:
    def __init__(self, tokenizer: Any, own_tokenizer: Any, small: Any) -> None:
        self._theirs, self._own = tokenizer, own_tokenizer
        first = small.generation_config.decoder_start_token_id if small.config.is_encoder_decoder else None
        first = own_tokenizer.bos_token_id if first is None else first
        self._opening = [first or 0]

    def source(self, ids: list[int]) -> list[int]:
        return list(self._own(_decode(self._theirs, ids), verbose=False)["input_ids"])

    def forth(self, ids: list[int]) -> list[int]:
        """The main model's text in the draft model's ids."""
        start = max(0, len(ids) // _WINDOW - 1) * _WINDOW
        return self._opening + _encode(self._own, _decode(self._theirs, ids[start:]))

    def back(self, ids: list[int], own_ids: list[int], drafted: Paths) -> Paths:
        """Translate paths that the draft model drafted after `own_ids` into the main model's paths after `ids`."""
        before, own_before = _decode(self._theirs, ids[-_ANCHOR:]), _decode(self._own, own_ids[-_ANCHOR:])
        anchor = _encode(self._theirs, before)
        paths: Paths = {}
        for path, chance in drafted.items():
            added = _decode(self._own, own_ids[-_ANCHOR:] + list(path))[len(own_before) :].rstrip("\ufffd")
            whole = _encode(self._theirs, before + added)
            tokens = whole[len(anchor) :] if whole[: len(anchor)] == anchor else _encode(self._theirs, added)
            for depth in range(1, len(tokens) + 1):
                paths[tuple(tokens[:depth])] = max(chance, paths.get(tuple(tokens[:depth]), 0))
        return paths


def _decode(tokenizer: Any, ids: list[int]) -> str:
    known = len(tokenizer)
    ids = [token for token in ids if token < known]
    return str(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


def _encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
