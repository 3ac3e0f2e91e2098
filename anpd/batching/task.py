"""One answer that a scheduler is to generate, and its decoding, which `generate` prepares as for any other call."""

import contextlib
import dataclasses
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from anpd.decode import sample
from anpd.decode.request import Request, Scheduled
from anpd.decode.stats import Stats
from anpd.decode.turn import Turns


@dataclasses.dataclass(eq=False)
class Task:
    request: Request
    prompt: list[int]
    most_tokens: int
    options: dict[str, Any]  # further arguments for `generate`
    seed: int  # Its tokens are those that `generate` gives after `torch.manual_seed(seed)`.
    end: Callable[[list[int] | BaseException], None]  # This gets the new tokens or the error, unless it is cancelled.
    streamer: Any = None  # It is not given the prompt.
    last_processor: Any = None  # a logits processor that runs after all others, those for sampling too
    row: int = 0  # These three are as in `Scheduled`.
    rows: int = 1
    siblings: dict[Any, Any] = dataclasses.field(default_factory=dict)


def seed_for(seed: int | None, number: int) -> int:
    """The seed for one of several answers. The first keeps `seed`, and with None each gets a random one."""
    if seed is not None and not number:
        return seed
    return random.Random(None if seed is None else f"{seed} {number}").getrandbits(63)


def prepared(model: Any, task: Task) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The model and the arguments that `generate` would give its decoding loop. The model may be a part of `model`."""

    def arguments(model: Any, input_ids: Any, tokenizer: Any = None, **kwargs: Any) -> Any:
        return model, (input_ids,), kwargs

    ids = torch.tensor([task.prompt], device=model.device)
    # transformers keeps one static cache on the model, which two answers at a time would both write to.
    ours = {"attention_mask": torch.ones_like(ids), "max_new_tokens": task.most_tokens, "cache_implementation": None}
    ours |= {"num_return_sequences": 1, "return_dict_in_generate": False, "assistant": None}
    decoder, args, kwargs = model.generate(input_ids=ids, **task.options | ours, custom_generate=arguments)
    kwargs["logits_processor"] += filter(None, [task.last_processor])
    return decoder, args, kwargs | {"streamer": task.streamer}


def decode(model: Any, task: Task, digests: dict[str, Any], cannot_pause: Callable[[str], None]) -> Turns:
    """Yield the task's turns, and return its new tokens. However it ends, the request's stats are reported.

    If the task must run transformers' own loop, which has no turns, `cannot_pause` is told why.
    """
    request, generator = task.request, torch.Generator(model.device).manual_seed(task.seed)
    request.model, request.tokenizer, request.began = model, task.options.get("tokenizer"), time.perf_counter()
    request.scheduled = Scheduled(generator, task.row, task.rows, digests, task.siblings)
    try:
        request.model, args, kwargs = prepared(model, task)
        if isinstance(turns := sample.begin(request, args, kwargs), str):
            cannot_pause(turns)
            with _seeded(model.device, task.seed):
                ids = sample.plainly(request, request.model._sample, args, kwargs, turns)
        else:
            ids = yield from turns
    finally:
        request.report(request.completed(request.stats or Stats(reason="the request failed before decoding began")))
    return ids[0, len(task.prompt) :].tolist()


@contextlib.contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    others: dict[str, Any] = {} if device.type == "cpu" else {"device_type": device.type}
    with torch.random.fork_rng([device] if others else [], **others):
        torch.manual_seed(seed)
        yield
