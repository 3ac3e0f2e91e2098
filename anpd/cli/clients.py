"""`anpd bench --clients N`: clients that each send the next prompt as soon as they have their last answer."""

import contextlib
import dataclasses
import functools
import itertools
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

from anpd.assistants import NGramAssistant, request_for
from anpd.batching.scheduler import Scheduler
from anpd.batching.task import Task
from anpd.cli import llama_server, report
from anpd.cli.contenders import Answer, Contender
from anpd.cli.terminal import Progress, say

ALONE = "anpd, one client"
_ROUNDS = 2
# A round ends with idle clients, so it has at least this many prompts for each client, and this many more.
_PROMPTS_EACH, _MORE = 2, 8
_Call = dict[str, Any]  # arguments for `generate`
_Load = Callable[[list[_Call]], list[Answer]]


@dataclasses.dataclass(frozen=True)
class Round:
    """One contender's answers to all prompts."""

    contender: str
    tokens: int
    seconds: float
    first_token_seconds: float  # the median
    same: int  # the answers that equal those of `ALONE`
    runs: int
    slowed_by: tuple[str, ...]


def run(args: Namespace, model: Any, calls: list[_Call], servers: dict[str, list[str]]) -> Iterator[list[Round]]:
    count, size = args.clients, (args.draft_tokens or ["auto"])[-1]
    calls = list(itertools.islice(itertools.cycle(calls), max(len(calls), _PROMPTS_EACH * count + _MORE)))
    lineup: dict[str, _Load] = {
        name: functools.partial(_scheduled, model, clients, drafts, args.seed)
        for name, clients, drafts in ((ALONE, 1, size), ("anpd", count, size), ("anpd, no drafts", count, 0))
    }
    with contextlib.ExitStack() as stack:
        context = max(call["input_ids"].shape[1] for call in calls) + args.max_new_tokens + 256
        top_k = model.generation_config.top_k or 50
        for name, command in servers.items():
            for own, start in {name: command, f"{name}, no drafts": llama_server.without_drafts(command)}.items():
                contender = stack.enter_context(llama_server.serve(start, context, top_k, slots=count))
                lineup[own] = functools.partial(_threaded, contender, count, args.seed)
        say("Warming up.", "dim", stderr=True)
        for name, load in lineup.items():
            load(
                [
                    call | {"max_new_tokens": min(24 + i, args.max_new_tokens)}
                    for i, call in enumerate(calls[: 2 if name == ALONE else count])
                ]
            )
        with Progress("runs", _ROUNDS * len(lineup)) as progress:
            for number in range(_ROUNDS):
                timed = {}
                for name in reversed(lineup) if number % 2 else lineup:
                    began, answers = time.perf_counter(), lineup[name](calls)
                    timed[name] = answers, time.perf_counter() - began
                    progress.advance(1)
                yield [_round(name, *timed[name], timed[ALONE][0]) for name in lineup]


def _scheduled(model: Any, clients: int, draft_tokens: Any, seed: int, calls: list[_Call]) -> list[Answer]:
    """The scheduler of `anpd serve`, without HTTP. A prompt is taken when a place is free."""
    scheduler, answers = Scheduler(model, clients), dict[int, Answer]()

    def task(number: int, call: _Call) -> Task:
        assistant, sent = NGramAssistant(draft_tokens=draft_tokens), time.perf_counter()
        request = request_for(assistant)

        def end(tokens: list[int] | BaseException) -> None:
            if isinstance(tokens, BaseException):
                raise tokens
            apart = [f"requests share no pass, as {scheduler.why_apart}"] * bool(scheduler.why_apart)
            times = time.perf_counter() - sent, assistant.stats.passes, (request.first_token or sent) - sent
            answers[number] = Answer([tokens], *times, slowed_by=(*apart, *assistant.stats.slowed_by))

        options = {name: value for name, value in call.items() if name != "input_ids"}
        return Task(request, call["input_ids"][0].tolist(), call["max_new_tokens"], options, seed + number, end)

    with contextlib.closing(scheduler):
        scheduler.run(itertools.starmap(task, enumerate(calls)))
    return [answers[number] for number in range(len(calls))]


def _threaded(contender: Contender, clients: int, seed: int, calls: list[_Call]) -> list[Answer]:
    pool = ThreadPoolExecutor(clients)
    try:
        return list(pool.map(contender, calls, itertools.count(seed)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _round(name: str, answers: list[Answer], seconds: float, alone: list[Answer]) -> Round:
    return Round(
        contender=name,
        tokens=sum(len(answer.rows[0]) for answer in answers),
        seconds=seconds,
        first_token_seconds=median(answer.first_token_seconds for answer in answers),
        same=sum(answer.rows == other.rows for answer, other in zip(answers, alone)),
        runs=len(answers),
        slowed_by=tuple(dict.fromkeys(cause for answer in answers for cause in answer.slowed_by)),
    )


def summary(rounds: list[Round]) -> dict[str, dict[str, Any]]:
    """For each contender, its figures over the rounds."""
    own = report.by_contender(rounds)
    rates = {name: sum(x.tokens for x in each) / sum(x.seconds for x in each) for name, each in own.items()}
    return {
        name: {
            "tokens_per_second": rates[name],
            "speed_up": rates[name] / rates[ALONE],
            "first_token_seconds": median(x.first_token_seconds for x in each),
            "same": sum(x.same for x in each),
            "runs": sum(x.runs for x in each),
        }
        for name, each in own.items()
    }


_COLUMNS = {
    "Tokens\na second": "{tokens_per_second:.1f}",
    "Over one\nclient": "{speed_up:.2f}x",
    "First token,\nmedian": "{first_token_seconds:.2f} s",
    "Same output as\nanpd alone": "{same} of {runs}",
}


def show(setup: dict[str, Any], rounds: list[Round]) -> None:
    say(
        f"{setup['model']}, {setup['dtype']}, {setup['clients']} clients, up to {setup['max_new_tokens']} tokens",
        "bold",
    )
    say(f"{setup['hardware']}. All clients' tokens together, prefill included.\n")
    report.show_table(_COLUMNS, summary(rounds))
    report.show_causes(rounds)
