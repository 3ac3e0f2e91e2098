"""Turn a checked request into a job. This runs no model code, so a refusal never waits for the model."""

import functools
import json
from typing import Any

from anpd.chat.template import NO_THINKING, Template
from anpd.frontend.models import LEAST_TEMPERATURE, Loaded, as_list, tokens_beyond
from anpd.serving import messages, tools
from anpd.serving.grammar import Grammars
from anpd.serving.job import Job
from anpd.serving.schemas import Schema
from anpd.serving.strict import StrictCalls
from anpd.warn import warn_once

_LIMITS = "max_completion_tokens", "max_output_tokens", "max_tokens"
_FORMATS = 'Give {"type": "text"}, {"type": "json_object"}, or {"type": "json_schema"} with a schema.'


class TooLong(ValueError):
    """The prompt does not fit the model. An agent answers this by shortening its history."""


class Planner:
    """`variables` are the defaults for a request's `chat_template_kwargs`."""

    def __init__(self, loaded: Loaded, positions: int, variables: dict[str, Any] | None = None) -> None:
        self.tokenizer, self._positions, self._defaults = loaded.tokenizer, positions, loaded.model.generation_config
        self._vocabulary = loaded.model.config.get_text_config(decoder=True).vocab_size
        self._end_tokens = loaded.end_tokens or as_list(self.tokenizer.eos_token_id)
        self.template = Template(self.tokenizer, variables, self._end_tokens)
        self.grammars = Grammars(self.tokenizer, self._vocabulary, self._end_tokens)

    def chat(self, body: dict[str, Any], given: Any, answer_format: Any) -> Job:
        # Each message takes at least one token, and rendering so many messages would take seconds.
        if isinstance(given, list) and len(given) > self._positions:
            raise self._too_long("prompt", f"at least {len(given)}")
        offer, template = tools.offered(body), self.template
        schema, matcher, strict_calls = _schema(answer_format), None, None
        if offer.must_call or schema is not None:
            schemas = [*map(tools.call_schema, offer.tools), *([] if offer.must_call or schema is None else [schema])]
            matcher = self.grammars.matcher(schemas)
        elif strict := list(filter(tools.is_strict, offer.tools)):
            unused = self.grammars.matcher(list(map(tools.call_schema, strict)))
            strict_calls = functools.partial(StrictCalls, unused, strict, self.grammars, template.syntaxes)
        conversation = messages.converted(given)
        if not self.tokenizer.chat_template:
            raise ValueError("This model has no chat template. Use /v1/completions, or serve it with --chat-template.")
        text = template.render(conversation, offer.tools, self._variables(body))
        text = text if matcher is None else template.before_answer(text)
        job = self.job(body, [self.encode("prompt", text)])
        job.new_reply = functools.partial(
            template.reply, text, offer.tools, offer.withheld, is_json=matcher is not None
        )
        job.one_call, job.matcher, job.strict_calls = not body.get("parallel_tool_calls", True), matcher, strict_calls
        job.must_call = offer.must_call
        if waiting := set(template.waiting_tokens).difference(self._end_tokens):
            job.options.setdefault("eos_token_id", [*self._end_tokens, *waiting])
        if matcher is not None:
            job.options["eos_token_id"] = self._end_tokens  # The grammar ends an answer with one of these.
            if job.options.get("min_new_tokens"):
                raise ValueError("min_new_tokens cannot be kept, as a schema decides where an answer ends. Drop it.")
        return job

    def job(self, body: dict[str, Any], prompts: list[list[int]]) -> Job:
        for prompt in prompts:
            if not prompt:
                raise ValueError("The prompt has no tokens that this model knows. Give another prompt.")
            if len(prompt) >= self._positions:
                raise self._too_long("prompt", str(len(prompt)))
            self._check_ids("prompt", prompt)
        settings = json.loads(body.get("generation_config", "{}"))
        settings = {name: value for name, value in settings.items() if value is not None}
        settings.pop("transformers_version", None)
        limits = [*map(body.get, _LIMITS), settings.pop("max_new_tokens", None)]
        stops = as_list(body.get("stop")) + as_list(settings.pop("stop_strings", self._defaults.stop_strings))
        biases = {int(token): float(bias) for token, bias in body.get("logit_bias", {}).items()}
        self._check_ids("logit_bias", list(biases))
        for name in ("eos_token_id", "bos_token_id", "pad_token_id"):
            self._check_ids(f"{name} in generation_config", as_list(settings.get(name)))
        return Job(
            prompts=prompts,
            n=body.get("n", 1),
            most_tokens=next(filter(None, limits), None),
            options=self._sampling(body, settings),
            seed=body.get("seed"),
            stops=[stop for stop in stops if stop],
            biases=biases,
            frequency_penalty=body.get("frequency_penalty", 0),
            presence_penalty=body.get("presence_penalty", 0),
            cache_key=body.get("prompt_cache_key"),
        )

    def check_size(self, job: Job, echo: bool = False) -> None:
        """Refuse a job that asks for too large a reply. A job with no `most_tokens` is stopped when it gets there."""
        answers = sum(min(job.most_tokens or 0, self._positions - len(prompt)) for prompt in job.prompts)
        job.check_size(job.n * (answers + echo * job.prompt_tokens))

    def encode(self, name: str, text: str, special: bool = False) -> list[int]:
        """Tokenise `text`, or refuse it if it is too long for the model. `name` is its field, for the error."""
        if count := tokens_beyond(self.tokenizer, text, self._positions):
            raise self._too_long(name, f"over {count}")
        ids = self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
        if len(ids) > self._positions:
            raise self._too_long(name, str(len(ids)))
        return ids

    def _variables(self, body: dict[str, Any]) -> dict[str, Any]:
        """The request's variables for the chat template. An effort of "none" switches thinking off."""
        effort, variables = body.get("reasoning_effort") or body.get("reasoning", {}).get("effort"), {}
        if effort == "none":
            variables = NO_THINKING
        elif effort and self.template.mentions("reasoning_effort"):
            variables = {"reasoning_effort": effort}
        elif effort:
            warn_once('the request field reasoning_effort is a hint that this model follows only if it is "none"')
        return variables | body.get("chat_template_kwargs", {})

    def _sampling(self, body: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        """The sampling arguments for `generate`. The body's own fields override its `generation_config`."""
        names = "temperature", "top_p", "min_p", "top_k", "repetition_penalty"
        options = settings | {name: body[name] for name in names if name in body}
        options |= {name: float(options[name]) for name in ("temperature", "repetition_penalty") if name in options}
        if "temperature" in body:
            options.setdefault("do_sample", True)
            # Otherwise transformers would keep only the top 50 tokens.
            options.setdefault("top_k", self._defaults.top_k or 0)
        if options.get("temperature", 1) < LEAST_TEMPERATURE:
            options |= {"do_sample": False, "temperature": 1.0}
        elif not options.get("do_sample", self._defaults.do_sample) and options.keys() & {"top_p", "top_k", "min_p"}:
            warn_once("top_p, top_k and min_p have no effect on a greedy answer; give a temperature too")
        return options | ({"top_k": 0} if options.get("top_k") == -1 else {})

    def _check_ids(self, name: str, ids: list[int]) -> None:
        if outside := [token for token in ids if not 0 <= token < self._vocabulary]:
            raise ValueError(
                f"{name} holds the token {outside[0]}, which is not in the vocabulary. "
                f"Give ids from 0 to {self._vocabulary - 1}."
            )

    def _too_long(self, name: str, count: str) -> ValueError:
        return (TooLong if name == "prompt" else ValueError)(
            f"The {name} has {count} tokens, but the model takes at most {self._positions}, prompt and answer. "
            f"Shorten the {name}."
        )


def _schema(form: Any) -> Schema | None:
    """The JSON schema that a response format asks for, or None for free text."""
    format_type = form.get("type") if isinstance(form, dict) else form
    if form is None or format_type == "text":
        return None
    if format_type not in ("json_object", "json_schema"):
        raise ValueError(f"The response format has the type {json.dumps(format_type)[:60]}. {_FORMATS}")
    holder = form.get("json_schema", form)  # The Responses API has no "json_schema" level.
    schema = holder.get("schema") if isinstance(holder, dict) else holder
    if schema is None and (format_type == "json_object" or "name" in (holder or ())):
        schema = {"type": "object"}
    if not isinstance(schema, dict):
        raise ValueError(f"The schema of the response format is missing, or not an object. {_FORMATS}")
    return Schema("the response format", schema, isinstance(holder, dict) and bool(holder.get("strict")))
