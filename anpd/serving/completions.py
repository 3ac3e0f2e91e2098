"""/v1/chat/completions and /v1/completions: turn a request into a job, and the job's deltas into OpenAI's JSON."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from anpd.serving import checks, prediction
from anpd.serving.job import Delta, Job, Scored
from anpd.serving.planner import Planner

Json = dict[str, Any]
_MOST_CHOICES = 2048


class _Choices:
    """What both paths share. `begin`, `add` and `end` yield a stream's chunks; `whole` is the unstreamed answer."""

    id_prefix: str
    whole_type: str  # the field "object" of a whole answer
    chunk_type: str  # the field "object" of a streamed chunk
    job: Job

    def __init__(self, body: Json, planner: Planner, model: str) -> None:
        self._planner, self._wants_usage = planner, bool(body.get("stream_options", {}).get("include_usage"))
        self._id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._common: Json = {"id": self._id, "created": int(time.time()), "model": model}
        self._sent: dict[int, Delta] = {}  # for each choice, the sum of its deltas so far

    def begin(self) -> Iterator[Json]:
        yield from ()

    def add(self, delta: Delta) -> Iterator[Json]:
        choice = self._choice(delta, self._sent.get(delta.choice), "delta")
        self._sent.setdefault(delta.choice, Delta(choice=delta.choice)).add(delta)
        yield self._common | {"object": self.chunk_type, "choices": [choice]}

    def end(self) -> Iterator[Json | str]:
        if self._wants_usage:
            yield self._common | {"object": self.chunk_type, "choices": [], "usage": self._usage()}
        yield "[DONE]"

    def fail(self, error: Json) -> Iterator[Json]:
        """The events that end a stream that has failed. `error` is in the form of `wire.error`."""
        yield error

    def whole(self) -> Json:
        choices = [self._choice(delta, None, "message") for _, delta in sorted(self._sent.items())]
        return self._common | {"object": self.whole_type, "choices": choices, "usage": self._usage()}

    def _choice(self, delta: Delta, before: Delta | None, field: str) -> Json:
        """The JSON of one choice. `before` is what the choice has sent already, and `field` is "delta" or "message"."""
        raise NotImplementedError

    def _usage(self) -> Json:
        job = self.job
        usage: Json = {"prompt_tokens": job.prompt_tokens, "completion_tokens": job.completion_tokens}
        usage |= {"total_tokens": sum(usage.values()), "prompt_tokens_details": job.cache_usage}
        details = {"reasoning_tokens": job.reasoning_tokens} if job.reasoning_tokens else {}
        if job.prediction is not None:
            counts = [prediction.counts(job.prediction, answer) for answer in job.answers]
            details |= {name: sum(count[name] for count in counts) for name in counts[0]}
        return usage | ({"completion_tokens_details": details} if details else {})


class Chat(_Choices):
    id_prefix, whole_type, chunk_type = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Json, planner: Planner, model: str) -> None:
        body = checks.checked(body, checks.CHAT, chat_create_params.CompletionCreateParamsStreaming)
        super().__init__(body, planner, model)
        self.job = planner.chat(body, body["messages"], body.get("response_format"))
        if body.get("logprobs") or body.get("top_logprobs"):
            self.job.top_logprobs = body.get("top_logprobs", 0)
        if "prediction" in body:
            self.job.prediction = planner.encode("prediction", prediction.predicted_text(body["prediction"]))
        planner.check_size(self.job)

    def add(self, delta: Delta) -> Iterator[Json]:
        # OpenAI's client expects a choice's first chunk to hold only the role, and its last chunk only the finish
        # reason.
        if delta.choice not in self._sent:
            yield from super().add(Delta(choice=delta.choice))
        finish, delta.finish = delta.finish, None
        if delta:
            yield from super().add(delta)
        if finish:
            yield from super().add(Delta(finish=finish, choice=delta.choice))

    def _choice(self, delta: Delta, before: Delta | None, field: str) -> Json:
        message: Json = {"role": "assistant"} if before is None else {}
        if delta.text or before is None:
            message["content"] = delta.text or (None if delta.calls else "")
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        for index, call in enumerate(delta.calls, 0 if before is None else len(before.calls)):
            call_id = f"call_{self._id[-20:]}_{delta.choice}_{index}"
            entry = {"id": call_id, "type": "function", "function": call._asdict()}
            message.setdefault("tool_calls", []).append(entry | ({"index": index} if field == "delta" else {}))
        logprobs = None
        if self.job.top_logprobs is not None and (delta.scores or field == "message"):
            logprobs = {"content": [logprob_entry(score, self._planner) for score in delta.scores], "refusal": None}
        return {"index": delta.choice, field: message, "logprobs": logprobs, "finish_reason": delta.finish}


class Completion(_Choices):
    id_prefix, whole_type, chunk_type = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Json, planner: Planner, model: str) -> None:
        body = checks.checked(body, checks.COMPLETIONS, completion_create_params.CompletionCreateParamsStreaming)
        super().__init__(body, planner, model)
        if body.get("echo") and "logprobs" in body:
            raise ValueError("echo with logprobs asks for the prompt's logprobs, which are not supported. Drop either.")
        if body.get("best_of", 1) not in (1, body.get("n", 1)):
            raise ValueError("best_of is not supported. Ask for that many choices with n and logprobs, and pick one.")
        given = _prompts(body["prompt"])
        if len(given) * body.get("n", 1) > _MOST_CHOICES:
            raise ValueError(f"The prompts, times n, make more than {_MOST_CHOICES} answers. Split the request.")
        self.job = planner.job(body, [planner.encode("prompt", p, True) if isinstance(p, str) else p for p in given])
        self.job.top_logprobs, self._echo = body.get("logprobs"), body.get("echo", False)
        self._texts = [p if isinstance(p, str) else planner.tokenizer.decode(p) for p in given]
        planner.check_size(self.job, self._echo)

    def _choice(self, delta: Delta, before: Delta | None, field: str) -> Json:
        prompt, logprobs = self._texts[delta.choice // self.job.n], None
        if self.job.top_logprobs is not None:
            offset = len(prompt) + (0 if before is None else len(before.text))
            logprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": list[Any]()}
            for entry in (logprob_entry(score, self._planner) for score in delta.scores):
                top = {other["token"]: other["logprob"] for other in (*entry["top_logprobs"], entry)}
                for column, value in zip(logprobs.values(), (entry["token"], entry["logprob"], top, offset)):
                    column.append(value)
                offset += len(entry["token"])
        text = (prompt if self._echo and before is None else "") + delta.text
        return {"index": delta.choice, "text": text, "logprobs": logprobs, "finish_reason": delta.finish}


def logprob_entry(score: Scored, planner: Planner) -> Json:
    """One token's log-probability and its likeliest alternatives, in OpenAI's form."""

    def entry(token: int, logprob: float) -> Json:
        spelling = planner.grammars.spell(token)
        return {"token": spelling.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(spelling)}

    return entry(score.token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.top]}


def _prompts(field: Any) -> list[Any]:
    prompts = field if isinstance(field, list) and not checks.is_list_of(field, int) else [field]
    if not all(isinstance(prompt, str) or checks.is_list_of(prompt, int) for prompt in prompts):
        raise ValueError("prompt is not text. Give a string, a list of token ids, or a list of either.")
    return prompts
