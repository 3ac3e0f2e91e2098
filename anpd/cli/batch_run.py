"""Answer the requests of `anpd batch` with the server's parts, which need packages that other commands do not."""

import contextlib
from argparse import Namespace
from collections import deque
from typing import Any

from anpd import machine
from anpd.batching.task import seed_for
from anpd.cli.batch_files import Line, Results
from anpd.cli.terminal import Progress
from anpd.defaults import PROMPT_CACHE_MEGABYTES
from anpd.errors import UserError, explained
from anpd.frontend import models
from anpd.serving import endpoints, planner, responses, wire, worker

_CACHE_SHARE = 1 / 8  # The prompt cache takes at most this share of the free memory.


class Run:
    def __init__(self, args: Namespace, schema: Any, results: Results) -> None:
        self._args, self._schema, self._results, self._failed = args, schema, results, 0
        source = models.source_of(args.model, args.bits, args.gguf_file)
        tokenizer = models.load_tokenizer(source)
        if models.config_of(source).is_encoder_decoder:
            raise UserError(f"{args.model} is an encoder-decoder, which takes no batch file. Use `anpd generate`.")
        self._is_chat = bool(tokenizer.chat_template)
        if not self._is_chat and (args.system is not None or schema is not None):
            raise UserError(f"{args.model} has no chat template for --system and --schema. Choose an instruct model.")
        loaded = models.load(source, args.dtype, args.device, tokenizer)
        megabytes = min(PROMPT_CACHE_MEGABYTES, _CACHE_SHARE * machine.memory_room().free / 2**20)
        settings = worker.Settings(args.draft_tokens, args.draft_bits, megabytes, args.parallel, logs_answers=False)
        with explained(f"Cannot run {args.model!r}", "Check that it generates text, and check --device and --dtype."):
            self._worker = worker.Worker(loaded, settings)
        self._context = planner.Planner(loaded, self._worker.positions), args.model, responses.History(0)
        with explained("No prompt can be answered", "Check --system and --schema.", endpoints.Failure):
            if args.system is not None or schema is not None:
                self._plan(Line("", None, "Hello."))

    def answer(self, requests: dict[str, Line]) -> int:
        """Return how many failed."""
        waiting = deque(requests.items())
        with Progress("requests", len(waiting)) as self._progress, contextlib.closing(self._worker):
            self._progress.advance(0)
            while waiting or self._worker.is_busy:
                while waiting and self._worker.open_answers <= self._args.parallel:
                    self._submit(*waiting.popleft())
                self._worker.advance()
        return self._failed

    def _submit(self, key: str, line: Line) -> None:
        def finish(error: BaseException | None) -> None:
            try:
                outcome = endpoints.Failure.of(error) if error else endpoints.whole(endpoint, deltas)
            except Exception as unforeseen:
                outcome = endpoints.Failure.unforeseen(unforeseen)
            self._write(key, line, outcome)

        try:
            endpoint, deltas = self._plan(line), list[Any]()
        except endpoints.Failure as failure:
            return self._write(key, line, failure)
        if endpoint.job.seed is None:  # A run that goes on then gives the answers of one that never stopped.
            endpoint.job.seed = seed_for(self._args.seed, int(key[-15:], 16))
        self._worker.submit(worker.Order(endpoint.job, deltas.append, finish))

    def _plan(self, line: Line) -> Any:
        args, path, body = self._args, line.path, line.content
        if line.fault:
            raise endpoints.Failure(400, line.fault)
        if path is None and self._is_chat:
            system = [] if args.system is None else [{"role": "system", "content": args.system}]
            path, body = endpoints.CHAT, {"messages": [*system, {"role": "user", "content": body}]}
            if self._schema is not None:
                form = {"name": "answer", "schema": self._schema, "strict": True}
                body["response_format"] = {"type": "json_schema", "json_schema": form}
        elif path is None:
            path, body = endpoints.COMPLETIONS, {"prompt": body}
        if body.get("stream"):
            raise endpoints.Failure(400, "A result cannot be streamed. Leave out stream.")
        if args.temperature is not None and body.get("temperature") is None:
            body = body | {"temperature": args.temperature}
        endpoint = endpoints.plan(path, body, *self._context)
        endpoint.job.most_tokens = endpoint.job.most_tokens or args.max_new_tokens
        return endpoint

    def _write(self, key: str, line: Line, outcome: Any) -> None:
        status, error = 200, None
        if isinstance(outcome, endpoints.Failure):
            error = {"code": outcome.code or outcome.body["error"]["type"], "message": str(outcome)}
            status, outcome, self._failed = outcome.status, outcome.body, self._failed + 1
        response = {"status_code": status, "request_id": key, "body": outcome}
        self._results.add(wire.dumps({"id": key, "custom_id": line.custom_id, "response": response, "error": error}))
        self._progress.advance(1)
