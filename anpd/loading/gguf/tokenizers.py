"""A GGUF file's vocabulary as a transformers tokenizer. transformers' own reading splits some texts differently."""

import re
from typing import Any, NamedTuple

import tokenizers
import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from anpd.errors import LoadError, first_line
from anpd.loading.gguf.file import File

_SPACE = "\u2581"  # SentencePiece writes a space so.
# Many files name only one end token, and their chat templates end a turn with one of these.
_ENDS = {
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<|return|>", "<|call|>",
    "<end_of_turn>", "<eos>",
}  # fmt: skip

# A byte-level vocabulary cuts a text into words before it merges. The file has only a name for the rule.
_ENDING, _LEAD, _BLANKS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDING}|{_LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _by_case(digits: str, ending: str) -> str:
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


class _Rule(NamedTuple):
    patterns: list[str]  # Each one cuts the pieces that the one before left.
    keeps_words: bool = False  # whether a word that is in the vocabulary is taken whole, whatever the merges say
    adds_start: bool = False  # whether a text begins with the start token, if the file does not say
    composes: bool = False  # whether a text is put in Unicode's normal form C


_RULES = {
    name: rule
    for names, rule in {
        "gpt-2": _Rule([_GPT2]),
        "smollm starcoder refact": _Rule([r"\p{N}", _GPT2]),
        "llama3 llama-v3 llama-bpe lfm2": _Rule([_by_letters("{1,3}")], keeps_words=True, adds_start=True),
        "smaug-bpe": _Rule([_by_letters("{1,3}")], keeps_words=True),
        "dbrx": _Rule([_by_letters("{1,3}")]),
        "qwen2 deepseek-r1-qwen": _Rule([_by_letters("")], composes=True),
        "qwen35": _Rule([_by_letters("", r"\p{L}\p{M}")], composes=True),
        "tekken pixtral": _Rule([_by_case("", "")], keeps_words=True, adds_start=True),
        "gpt-4o": _Rule([_by_case("{1,3}", f"{_ENDING}?")], keeps_words=True),
    }.items()
    for name in names.split()
}


def of(file: File, **options: Any) -> Any:
    try:
        backend = _backend(file)
    except LoadError:
        raise
    except Exception as error:  # tokenizers raises plain Exceptions.
        raise file.damaged(f"its vocabulary does not make a tokenizer ({first_line(error)})") from error
    tokens, prefix = _setting(file, "tokens"), "tokenizer.chat_template"
    ids = {
        name: special_id(file, key)
        for name, key in (("bos",) * 2, ("eos",) * 2, ("unk", "unknown"), ("pad", "padding"))
    }
    templates = {
        key[len(prefix) + 1 :] or "default": text
        for key, text in file.settings.items()
        if key == prefix or key.startswith(f"{prefix}.")
    }
    settings = {f"{name}_token": tokens[number] for name, number in ids.items() if number is not None} | {
        "chat_template": templates if templates.keys() - {"default"} else templates.get("default"),
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings | options)
    tokenizer.name_or_path = str(file.path)  # The constructor would ask the Hub about this name.
    return tokenizer


def special_id(file: File, name: str) -> int | None:
    """The id of a token such as "bos". Some files say with an id out of range that they have none."""
    number = _setting(file, f"{name}_token_id")
    return number if isinstance(number, int) and 0 <= number < len(_setting(file, "tokens", ())) else None


def end_tokens(file: File) -> list[int]:
    named = [number for name in ("eos", "eot", "eom") if (number := special_id(file, name)) is not None]
    tokens = _setting(file, "tokens", [])
    whole = {tokens[number]: number for number in _whole(file) if tokens[number] in _ENDS}
    if "<|return|>" in whole:  # In gpt-oss these end a message, after which the model goes on.
        whole.pop("<|end|>", None)
        named = [number for number in named if tokens[number] != "<|end|>"]
    return list(dict.fromkeys((*named, *whole.values())))


def _setting(file: File, name: str, default: Any = None) -> Any:
    return file.settings.get(f"tokenizer.ggml.{name}", default)


def _whole(file: File) -> dict[int, bool]:
    """The tokens that are found in a text before it is cut, and for each whether it is special."""
    types = _setting(file, "token_type", [])[: len(_setting(file, "tokens", ()))]
    kinds = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
    # Some converted fine-tunes mark their end tokens as ordinary ones.
    ends = {number: True for number, token in enumerate(_setting(file, "tokens", ())) if token in _ENDS}
    return ends | {number: kinds[kind] for number, kind in enumerate(types) if kind in kinds}


def _backend(file: File) -> tokenizers.Tokenizer:
    kind, rule, tokens = _setting(file, "model"), _setting(file, "pre"), _setting(file, "tokens")
    if kind not in ("gpt2", "llama") or (kind == "gpt2" and rule not in _RULES):
        raise file.unsupported(f"a tokenizer of the kind {kind!r} with the splitting rule {rule!r}")
    vocabulary = {token: number for number, token in enumerate(tokens)}
    backend = _byte_level(file, vocabulary, _RULES[rule]) if kind == "gpt2" else _sentence_piece(file, vocabulary)
    # Phi-3's own tokenizer drops the blanks after a marker such as <|user|>.
    marker = re.compile(r"<\|(?!endoftext)\w+\|>" if (file.architecture, kind) == ("phi3", "llama") else "(?!)")
    backend.add_tokens([
        AddedToken(tokens[number], special=special, normalized=False, rstrip=bool(marker.fullmatch(tokens[number])))
        for number, special in _whole(file).items()
    ])  # fmt: skip
    adds = {"bos": _setting(file, "add_bos_token", kind == "llama" or _RULES[rule].adds_start)}
    adds["eos"] = _setting(file, "add_eos_token", False)
    added = {name: number for name in adds if adds[name] and (number := special_id(file, name)) is not None}
    one, other = ([part for part in ("bos", text, "eos") if part == text or part in added] for text in ("$A", "$B"))
    specials = [{"id": name, "ids": [number], "tokens": [tokens[number]]} for name, number in added.items()]
    backend.post_processor = processors.TemplateProcessing(single=one, pair=one + other, special_tokens=specials)
    return backend


def _byte_level(file: File, vocabulary: dict[str, int], rule: _Rule) -> tokenizers.Tokenizer:
    merges = [merge.partition(" ")[::2] for merge in _setting(file, "merges", [])]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule.keeps_words))
    if rule.composes:
        backend.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*cuts, to_bytes]), decoders.ByteLevel()
    return backend


def _sentence_piece(file: File, vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    """SentencePiece joins the two neighbours that make the token with the best score, which gives the merges' order."""
    tokens, scores, types = (_setting(file, name) for name in ("tokens", "scores", "token_type"))
    ordinary = [number for number, kind in enumerate(types) if kind == TokenType.NORMAL]
    ranked = (tokens[number] for number in sorted(ordinary, key=lambda number: -scores[number]))
    merges = [
        (token[:cut], token[cut:])
        for token in ranked
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    unknown = next((token for token, kind in zip(tokens, types) if kind == TokenType.UNKNOWN), None)
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    into: list[Any] = [normalizers.Replace(" ", _SPACE)]
    back = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if _setting(file, "add_space_prefix", True):
        into, back = [normalizers.Prepend(_SPACE), *into], [*back, decoders.Strip(" ", left=1)]
    backend.normalizer, backend.decoder = normalizers.Sequence(into), decoders.Sequence(back)
    return backend
