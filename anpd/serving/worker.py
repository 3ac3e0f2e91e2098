"""Run jobs on the model, all their choices together through one scheduler.

One thread does all of this work. A second thread would start its own OpenMP threads, which would slow the kernels.
"""

import contextlib
import dataclasses
import functools
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from transformers import StoppingCriteriaList

from anpd import errors
from anpd.assistants import DraftTokens, assistant_for, request_for
from anpd.batching.room import Room
from anpd.batching.scheduler import Scheduler
from anpd.batching.task import Task, seed_for
from anpd.decode.stats import Stats
from anpd.defaults import PARALLEL
from anpd.frontend.models import Loaded, as_list
from anpd.model.compat import UNLIMITED
from anpd.model.prefill.prompt_cache import TOO_LONG, UNUSED, PromptCache, view_of
from anpd.ngram.memory import Memory
from anpd.serving.choice import Choice, Send
from anpd.serving.job import Job
from anpd.serving.metrics import Metrics
from anpd.serving.reading import Reader
from anpd.warn import warn_once

_DEFAULT_POSITIONS = 1 << 17  # the limit for a model whose config sets none
_LOG_SECONDS = 10  # A prefill logs its progress this often.
_WARM_UP_ANSWERS = 3


@dataclasses.dataclass(frozen=True)
class Settings:
    draft_tokens: DraftTokens = "auto"
    draft_bits: int | str | None = None
    prompt_cache_megabytes: float = 0
    parallel: int = PARALLEL
    logs_answers: bool = True


@dataclasses.dataclass(eq=False)
class Order:
    """A job, and the way back to whoever waits for it."""

    job: Job
    send: Send
    finish: Callable[[BaseException | None], None]  # This is called once, with any error, unless the client is gone.
    gone: threading.Event = dataclasses.field(default_factory=threading.Event)  # It is also set once the job is over.
    arrived: float = dataclasses.field(default_factory=time.perf_counter)
    ended: int = 0  # choices
    tokens: int = 0

    @property
    def left(self) -> int:
        return len(self.job.prompts) * self.job.n - self.ended


class Worker:
    """Each choice gets a new assistant, so only the memory and the prompt cache keep text."""

    def __init__(self, loaded: Loaded, settings: Settings, memory: Memory | None = None) -> None:
        self._model, self._tokenizer, self._memory, self._settings = loaded.model, loaded.tokenizer, memory, settings
        self._assistant = functools.partial(assistant_for, settings.draft_bits, draft_tokens=settings.draft_tokens)
        self.positions = loaded.positions or _DEFAULT_POSITIONS
        self._orders: tuple[Order, ...] = ()  # The web thread reads this too.
        refusal, megabytes = self._warm_up(), settings.prompt_cache_megabytes
        self._can_cache, self._cache = refusal is None, PromptCache(megabytes) if megabytes else None
        if self._cache and refusal:
            warn_once(f"{refusal}, so every prompt is read in full")
        room = Room(self._model.device, set_aside=megabytes * 2**20)  # Any low-bit copy has been made by now.
        self._scheduler = scheduler = Scheduler(self._model, settings.parallel, room)
        self.metrics = Metrics(lambda: scheduler.running, lambda: max(0, self.open_answers - scheduler.running))

    @property
    def is_busy(self) -> bool:
        return self._scheduler.is_busy

    @property
    def open_answers(self) -> int:
        return sum(order.left for order in self._orders)

    def submit(self, order: Order) -> None:
        self._orders += (order,)
        self._scheduler.add(self._tasks(order), order.gone.is_set)

    def advance(self) -> None:
        """Do a little of the work. An order's model stops soon after its `gone` is set."""
        passes = self._scheduler.passes
        for order in [order for order in self._orders if order.gone.is_set()]:
            self._close(order, "abandoned")
        self._scheduler.advance()
        self.metrics.passes.inc(self._scheduler.passes - passes)
        self._say_if_apart(self._scheduler)

    def close(self) -> None:
        self._scheduler.close()

    def _tasks(self, order: Order) -> Iterator[Task]:
        job = order.job
        try:
            for prompt in job.prompts:
                # Even with no prompt cache, the choices of one request share the work on their prompt.
                cache = self._cache or (PromptCache(math.inf) if self._can_cache and job.n > 1 else None)
                siblings: dict[Any, Any] = {}
                for number in range(job.n):
                    # Only the first choice is kept, since a large `n` would push all other requests out of the cache.
                    keeps = not number and (job.may_cache or cache is not self._cache)
                    task = self._task(order, prompt, number, cache and view_of(cache, job.cache_key, keeps))
                    yield dataclasses.replace(task, siblings=siblings)
        except GeneratorExit:
            raise
        except BaseException as error:
            self._finish(order, error)

    def _task(self, order: Order, prompt: list[int], number: int, cache: PromptCache | None) -> Task:
        job = order.job
        reader = Reader(job, prompt, self._tokenizer)
        end_tokens = as_list(job.options.get("eos_token_id", self._model.generation_config.eos_token_id))
        choice = Choice(job, reader, end_tokens, order.send, functools.partial(self._count_token, order))
        # A request with a prediction gets no memory. A memory stores the model's guesses under the drafted tokens, so
        # it would reveal the prediction to other clients.
        memory = self._memory if job.prediction is None else None
        request = request_for(self._assistant(prediction=job.prediction, memory=memory, prompt_cache=cache))
        request.report = functools.partial(self._report, None if number else job)
        # The reader applies stop strings itself, because it must also leave them out of the text.
        options = job.options | {"tokenizer": self._tokenizer, "stop_strings": None}
        options |= {"logits_processor": choice.processors, "stopping_criteria": StoppingCriteriaList([choice])}
        most = min(job.most_tokens or UNLIMITED, self.positions - len(prompt))
        end = functools.partial(self._end, order, choice)
        return Task(request, prompt, most, options, seed_for(job.seed, number), end, _PrefillLog())

    def _count_token(self, order: Order) -> None:
        if not order.tokens:
            self.metrics.first_token.observe(time.perf_counter() - order.arrived)
        order.tokens += 1
        self.metrics.tokens.inc()
        order.job.check_size(order.tokens)

    def _report(self, first_of: Job | None, stats: Stats) -> None:
        self.metrics.count(stats)
        if first_of:
            first_of.cached_tokens += stats.cached_tokens
            is_lost = any(cause.startswith((UNUSED.format(""), TOO_LONG)) for cause in stats.slowed_by)
            if self._cache and first_of.may_cache and not is_lost:
                first_of.cache_write_tokens += stats.prompt_tokens - stats.cached_tokens
        if stats.tokens and self._settings.logs_answers:
            log(stats)

    def _end(self, order: Order, choice: Choice, result: list[int] | BaseException) -> None:
        try:
            if isinstance(result, BaseException):
                raise result
            choice.end()
        except BaseException as error:
            return self._finish(order, error)
        order.ended += 1
        if not order.left:
            self._finish(order, None)

    def _finish(self, order: Order, error: BaseException | None) -> None:
        """End a job. If one of its choices has failed, the others are dropped."""
        if error is not None:
            errors.raise_unless_fault(error)
        if not order.gone.is_set():
            self._close(order, "answered" if error is None else "failed")
            order.finish(error)

    def _close(self, order: Order, outcome: str) -> None:
        order.gone.set()
        self._orders = tuple(other for other in self._orders if other is not order)
        self.metrics.requests.labels(outcome).inc()

    def _warm_up(self) -> str | None:
        """Compile the kernels, make any low-bit copy and probe the model, so that the first clients do not wait.

        Return why the prompt cache cannot serve this model, or None.
        """
        ids, results = self._tokenizer("one two three one two three one")["input_ids"], list[Any]()
        assistant, scheduler = self._assistant(prompt_cache=True), Scheduler(self._model, self._settings.parallel)
        longer = (ids * 64)[: min(64, self.positions // 2)]
        for prompts in ([ids], [longer] * min(_WARM_UP_ANSWERS, scheduler.parallel)):
            options = {"do_sample": prompts[0] is longer, "eos_token_id": None, "stop_strings": None}
            scheduler.run(Task(request_for(assistant), x, 16, options, 0, results.append) for x in prompts)
        if error := next((result for result in results if isinstance(result, BaseException)), None):
            raise error
        self._say_if_apart(scheduler)
        return next((cause for cause in assistant.stats.slowed_by if cause.startswith(UNUSED.format(""))), None)

    def _say_if_apart(self, scheduler: Scheduler) -> None:
        if scheduler.why_apart and self._settings.parallel > 1:
            how = "take turns" if scheduler.parallel > 1 else "are answered one at a time"
            warn_once(f"requests {how}, and share no pass, as {scheduler.why_apart}")


class _PrefillLog:
    """A streamer that logs the progress of a long prefill."""

    def __init__(self) -> None:
        self._logged = time.monotonic()

    def put_progress(self, read: int, total: int) -> None:
        if not read:
            self._logged = time.monotonic()
        elif read < total and time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            log(f"{read:,} of {total:,} prompt tokens read")

    def put(self, ids: Tensor) -> None:
        """The `Choice` sees the tokens."""

    def end(self) -> None:
        pass


def log(message: object) -> None:
    with contextlib.suppress(OSError):  # The terminal may have closed.
        print(f"anpd: {message}", file=sys.stderr, flush=True)
