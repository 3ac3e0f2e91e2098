"""transformers' `generate_batch`, on our scheduler."""

import contextlib
import dataclasses
import operator
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus
from transformers.utils.logging import tqdm

from anpd import errors
from anpd.batching.scheduler import Scheduler
from anpd.batching.task import Task, prepared, seed_for
from anpd.decode.request import Request
from anpd.decode.stats import Stats, total
from anpd.defaults import MOST_PARALLEL, PARALLEL
from anpd.model import compat
from anpd.model.prefill.prompt_cache import PromptCache
from anpd.warn import warn_once

_FOLLOWED = {"max_requests_per_batch", "return_logprobs", "seed"}  # of a `ContinuousBatchingConfig`
_FOR_ONE_ANSWER = "logits_processor", "stopping_criteria", "streamer", "prefix_allowed_tokens_fn", compat.CACHE_NAME
# With only these settings, transformers' own `generate_batch` gives what its `generate` does.
_ALIKE = {
    "max_new_tokens", "max_length", "bos_token_id", "eos_token_id", "pad_token_id", "do_sample", "temperature", "top_k",
    "top_p", "min_p", "use_cache", "transformers_version", "output_attentions", "output_hidden_states",
}  # fmt: skip


@dataclasses.dataclass
class Call:
    """The arguments of transformers' method, in its order."""

    inputs: Any
    generation_config: Any = None
    continuous_batching_config: Any = None
    record_timestamps: bool = False
    progress_bar: bool = False
    persistent_manager: bool = False  # We have no manager to keep, and nothing to warm up.
    warmup: bool = True
    options: dict[str, Any] = dataclasses.field(default_factory=dict, init=False)  # its other keywords

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        named = {name: value for name, value in kwargs.items() if name in cls.__dataclass_fields__}
        call = cls(*args, **named)
        call.options = {name: value for name, value in kwargs.items() if name not in named}
        return call

    def setting(self, model: Any, name: str) -> Any:
        configs = self.generation_config, model.generation_config
        given = (self.options.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in given if value is not None), None)


def why_not_alike(model: Any, call: Call) -> str | None:
    """Why a call that did not ask for us might get other results than from transformers, or be slower."""
    config = call.generation_config or model.generation_config
    changed = {name for own in (config, model.generation_config) for name in own.to_diff_dict() if name[0] != "_"}
    others = sorted(changed - _ALIKE | call.options.keys() - {"max_new_tokens"})
    causes = {
        "the model is not on a CPU": model.device.type != "cpu",
        "the call samples, and would draw other tokens": call.setting(model, "do_sample"),
        "the call has no max_new_tokens": not (call.options.get("max_new_tokens") or config.max_new_tokens),
        "the call configures transformers' manager": call.continuous_batching_config or call.persistent_manager,
        f"transformers may ignore {', '.join(others)} there": others,
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def generate_batch(request: Request, model: Any, call: Call, is_default: bool) -> dict[str, GenerationOutput]:
    """If the assistant `is_default`, the end tokens are only the call's own, as they are in transformers' method."""
    request.began = time.perf_counter()
    _check(model, call)
    if is_default:
        call.options["eos_token_id"] = (call.generation_config or model.generation_config).eos_token_id
    batch = _Batch(request, model, call)
    scheduler = Scheduler(model, min(MOST_PARALLEL, batch.manager.max_requests_per_batch or PARALLEL))
    try:
        with contextlib.closing(scheduler), batch.progress:
            scheduler.run(batch.tasks())
    finally:
        stats = total(batch.stats) if batch.stats else Stats(reason="the batch had nothing to generate")
        apart = [f"the requests take turns, as {scheduler.why_apart}"] * bool(scheduler.why_apart)
        passes = scheduler.passes if stats.tokens and scheduler.passes > len(batch.stats) else stats.passes
        request.prompt_tokens = stats.prompt_tokens
        request.report(
            request.completed(dataclasses.replace(stats, passes=passes, slowed_by=(*apart, *stats.slowed_by)))
        )
    return batch.results


def _check(model: Any, call: Call) -> None:
    if model.config.is_encoder_decoder:
        raise ValueError("generate_batch takes only decoders. Call generate(assistant=...) on a padded batch.")
    if (call.setting(model, "num_beams") or 1) > 1:
        raise ValueError("generate_batch has no beam search. Pass num_beams=1, or call generate.")
    if name := next((name for name in _FOR_ONE_ANSWER if call.options.get(name) is not None), None):
        raise ValueError(f"generate_batch cannot share one {name} among its requests. Leave it out, or call generate.")


class _Batch:
    def __init__(self, request: Request, model: Any, call: Call) -> None:
        self._request, self._model, self._call = request, model, call
        self._prompts = [_ids(prompt) for prompt in call.inputs]
        self._copies = call.setting(model, "num_return_sequences") or 1
        self.manager = call.continuous_batching_config or transformers.ContinuousBatchingConfig()
        usual = vars(transformers.ContinuousBatchingConfig())
        if unused := sorted(name for name, value in vars(self.manager).items() if value != usual.get(name)):
            for name in set(unused) - _FOLLOWED:
                warn_once(f"{name} in continuous_batching_config does nothing with assistant=; leave it out")
        self.results, self.stats = dict[str, GenerationOutput](), list[Stats]()
        count = len(self._prompts) * self._copies
        self.progress = tqdm(total=count, disable=not call.progress_bar, unit="request")

    def tasks(self) -> Iterator[Task]:
        call, model, seed, is_checked = self._call, self._model, self.manager.seed, False
        if seed is None and call.setting(model, "do_sample"):
            seed = int(torch.randint(1 << 31, ()))  # `torch.manual_seed` then repeats the batch.
        cache = self._request.prompt_cache or (PromptCache() if self._copies > 1 else None)
        options = _settings_of(call.generation_config) | call.options
        for row, prompt in enumerate(self._prompts):
            siblings: dict[Any, Any] = {}
            for number, ending in enumerate([*(f"__child#{n}" for n in range(self._copies - 1)), ""]):
                result = GenerationOutput(
                    f"req_{row}{ending}", prompt, timestamps=[] if call.record_timestamps else None
                )
                self.results[result.request_id] = result
                observer = _Observer(result, self._request, self.progress)
                try:
                    most = self._most_tokens(prompt)
                except ValueError as error:
                    observer.finish(error)
                    continue
                request = dataclasses.replace(self._request, prompt_cache=cache, report=self.stats.append)
                task = Task(
                    request, prompt, most, options, seed_for(seed, row * self._copies + number), observer.finish
                )
                task.row, task.rows, task.siblings, task.streamer = row, len(self._prompts), siblings, observer
                task.last_processor = observer if self.manager.return_logprobs else None
                if not is_checked:  # A wrong setting raises here, and does not fail every request in turn.
                    prepared(model, task)
                    is_checked = True
                yield task

    def _most_tokens(self, prompt: list[int]) -> int:
        """Without a limit, an answer may run to the model's last position."""
        model, vocabulary = self._model, compat.embedded_ids(self._model)
        if not prompt or not 0 <= min(prompt) <= max(prompt) < vocabulary:
            raise ValueError(f"The prompt is empty, or has an id that is not from 0 to {vocabulary - 1}.")
        positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", compat.UNLIMITED)
        most = self._call.setting(model, "max_new_tokens")
        if most is None and (most := (self._call.setting(model, "max_length") or positions) - len(prompt)) < 1:
            raise ValueError(f"The prompt's {len(prompt)} tokens leave no room for an answer. Give max_new_tokens.")
        return most


def _settings_of(config: Any) -> dict[str, Any]:
    """A generation config as keywords, since transformers deprecates giving both. The length is worked out apart."""
    known = vars(transformers.GenerationConfig()).keys() - {"transformers_version", "max_length"}
    given = {} if config is None else vars(config)
    return {name: x for name, x in given.items() if name in known and name[0] != "_" and x is not None}


def _ids(prompt: Any) -> list[int]:
    try:
        return [operator.index(token) for token in prompt]
    except TypeError:
        raise TypeError("generate_batch takes lists of token ids. Pass tokenizer(texts).input_ids.") from None


class _Observer:
    """Fills in one result. It is the answer's streamer, and may be its last logits processor."""

    def __init__(self, result: GenerationOutput, request: Request, progress: Any) -> None:
        self._result, self._note_a_token, self._progress = result, request.note_a_token, progress
        self._began, self._logprobs = time.perf_counter(), torch.empty(0)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._logprobs = scores[0].log_softmax(-1)
        return scores

    def put(self, ids: Tensor) -> None:
        self._note_a_token()
        self._result.generated_tokens.append(token := int(ids[0]))
        if len(self._logprobs):
            self._result.logprobs.append(float(self._logprobs[token]))
        if self._result.timestamps is not None:
            self._result.timestamps.append(time.perf_counter())

    def end(self) -> None:
        pass

    def finish(self, outcome: list[int] | BaseException) -> None:
        result, has_failed = self._result, isinstance(outcome, BaseException)
        result.status = RequestStatus.FAILED if has_failed else RequestStatus.FINISHED
        result.lifespan = self._began, time.perf_counter()
        if isinstance(outcome, BaseException):
            result.error = errors.summary(outcome)
            warn_once(f"a request of generate_batch failed ({result.error}); its result has the error")
        self._progress.update(1)
