"""`anpd bench --conversation`: five turns about a long document, in which each contender may keep its KV cache."""

import dataclasses
from argparse import Namespace
from collections.abc import Iterator
from pydoc_data.topics import topics
from statistics import mean
from typing import Any

import transformers

from anpd.cli import report
from anpd.cli.contenders import Answer, Contender, InProcess
from anpd.cli.terminal import Progress, say
from anpd.defaults import NO_CACHE, PLAIN
from anpd.errors import UserError
from anpd.frontend.models import Loaded
from anpd.model.compat import CACHE_NAME

# The document is Python's language reference, which every installation has. It begins with these topics.
_FIRST_TOPICS = "try", "with", "for", "while", "function", "class"
_QUESTIONS = (
    "Summarise what this text says about the try statement.",
    "Explain, step by step, how a with statement is executed.",
    "What happens to an exception when a finally clause runs? Quote the text where you can.",
    "Write a short example that uses both statements, and explain it.",
    "List the five points of our conversation that a beginner should remember.",
)


@dataclasses.dataclass(frozen=True)
class Turn:
    """One contender's answer in one turn."""

    turn: int  # from 1
    contender: str
    prompt_tokens: int
    cached_tokens: int
    tokens: int
    seconds: float
    first_token_seconds: float
    text: str
    slowed_by: tuple[str, ...]


class Conversation:
    def __init__(self, loaded: Loaded, args: Namespace) -> None:
        if loaded.model.config.is_encoder_decoder:
            raise UserError(f"{args.model} is an encoder-decoder, which keeps no prompt. Leave out --conversation.")
        self._loaded, self._seed = loaded, args.seed
        self._options = loaded.options(args.max_new_tokens, args.temperature)
        loaded.model.generation_config.cache_implementation = None
        text = "\n\n".join(topics[name] for name in dict.fromkeys([*_FIRST_TOPICS, *topics]))
        ids = loaded.tokenizer.encode(text, add_special_tokens=False)
        if len(ids) < args.conversation:
            raise UserError(f"The document has only {len(ids)} tokens. Give --conversation a smaller number.")
        self._document = loaded.tokenizer.decode(ids[: args.conversation])
        self.length = self._inputs([""] * (len(_QUESTIONS) - 1))["input_ids"].shape[1]
        self.length += len(_QUESTIONS) * args.max_new_tokens
        if loaded.positions and self.length > loaded.positions:
            raise UserError(
                f"The conversation needs {self.length} positions, and the model has {loaded.positions}. "
                "Give --conversation or --max-new-tokens a smaller number."
            )

    def remembering(self, lineup: dict[str, Contender]) -> dict[str, Contender]:
        """The contenders, each with the best way that it has to skip what it has read."""
        return {name: self._remembering(name, contender) for name, contender in lineup.items()}

    def run(self, lineup: dict[str, Contender]) -> Iterator[list[Turn]]:
        """Yield each turn's results. Each contender goes on from its own answers, and each goes first in turn."""
        for contender in lineup.values():  # The caches hold the warm-up.
            if isinstance(contender, InProcess) and contender.assistant and contender.assistant.prompt_cache:
                contender.assistant.prompt_cache.clear()
        names, answers = list(lineup), {name: list[str]() for name in lineup}
        with Progress("answers", len(_QUESTIONS) * len(names)) as progress:
            for turn in range(len(_QUESTIONS)):
                found = {}
                for name in names[turn % len(names) :] + names[: turn % len(names)]:
                    inputs = self._inputs(answers[name])
                    answer = lineup[name](inputs | self._options, self._seed + turn)
                    answers[name].append(
                        text := self._loaded.tokenizer.decode(answer.rows[0], skip_special_tokens=True)
                    )
                    counts = inputs["input_ids"].shape[1], answer.cached_tokens, len(answer.rows[0])
                    times = answer.seconds, answer.first_token_seconds
                    found[name] = Turn(turn + 1, name, *counts, *times, text, answer.slowed_by)
                    progress.advance(1)
                yield [found[name] for name in names]

    def _inputs(self, answers: list[str]) -> dict[str, Any]:
        """The prompt that follows these answers."""
        texts = [text for pair in zip(_QUESTIONS, answers) for text in pair] + [_QUESTIONS[len(answers)]]
        texts[0] = f"{self._document}\n\n{texts[0]}"
        if not self._loaded.tokenizer.chat_template:
            return self._loaded.encode(["\n\n".join([*texts, ""])], templated=False)
        turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
        return self._loaded.encode([self._loaded.templated(turns, add_generation_prompt=True)], templated=True)

    def _remembering(self, name: str, contender: Contender) -> Contender:
        if not isinstance(contender, InProcess):
            return contender
        if contender.assistant is None:
            return _HandingOn(contender, self._loaded.model)
        contender.assistant.prompt_cache = name != NO_CACHE
        return contender


class _HandingOn:
    """What a user of plain `generate` can do: pass the last turn's KV cache, if the new prompt begins with its text."""

    def __init__(self, contender: Contender, model: Any) -> None:
        self._contender, self._config = contender, model.config
        self._cache: Any = None
        self._held: list[int] = []

    def __call__(self, call: dict[str, Any], seed: int) -> Answer:
        ids = call["input_ids"][0].tolist()
        if self._cache is None or ids[:-1][: len(self._held)] != self._held:
            self._cache, self._held = transformers.DynamicCache(config=self._config), []
        answer = self._contender(call | {CACHE_NAME: self._cache}, seed)
        cached, self._held = len(self._held), ids + answer.rows[0][:-1]
        return dataclasses.replace(answer, cached_tokens=cached)


def summary(turns: list[Turn]) -> dict[str, dict[str, Any]]:
    """For each contender, its figures over the turns."""
    own = report.by_contender(turns)
    return {
        name: {
            "first_token_in_first_turn": answers[0].first_token_seconds,
            "first_token_in_later_turns": mean(x.first_token_seconds for x in answers[1:] or answers),
            "tokens": sum(x.tokens for x in answers),
            "seconds": sum(x.seconds for x in answers),
            "speed_up": sum(x.seconds for x in own[PLAIN]) / sum(x.seconds for x in answers),
            "same": sum(x.text == plain.text for x, plain in zip(answers, own[PLAIN])),
            "runs": len(answers),
        }
        for name, answers in own.items()
    }


_COLUMNS = {
    "First token,\nturn 1": "{first_token_in_first_turn:.2f} s",
    "First token,\nlater turns": "{first_token_in_later_turns:.2f} s",
    "New\ntokens": "{tokens}",
    "All\nturns": "{seconds:.1f} s",
    "Speed-up": "{speed_up:.2f}x",
    "Same\noutput": "{same} of {runs}",
}


def show(setup: dict[str, Any], turns: list[Turn]) -> None:
    say(f"{setup['model']}, {setup['dtype']}, a first prompt of {turns[0].prompt_tokens} tokens", "bold")
    say(f"{setup['hardware']}. Plain generate is handed its last turn's KV cache.\n")
    report.show_table(_COLUMNS, summary(turns))
    report.show_causes(turns)
