"""Compile a request's schemas in a child process first, under a cap on time and memory.

A short schema can make llguidance run for minutes or overflow its stack, and a thread can be saved from neither. The
child runs this file as a script. The file imports nothing of anpd, so that the child starts without torch.
"""

import contextlib
import json
import math
import os
import re
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

STACK_BYTES = 4 << 20
_MOST_SECONDS = 3.0  # of processor time, so that a busy machine refuses no more than an idle one
_MOST_BYTES = 512 << 20
_LONGEST_FORCED = 128  # bytes
# With one fixed layout, more of the text is forced and can be drafted. The model also cannot get stuck writing white
# space.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# llguidance's default of 2,000 items would end an answer at an object with 500 optional properties.
_LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)


def compiled(tokens: LLTokenizer, schema: dict[str, Any], lenient: bool) -> LLMatcher:
    """A matcher for `schema`, which may be in an error state. If `lenient`, unenforceable keywords are skipped."""
    # Under "x-guidance" a schema could set llguidance's options itself.
    options = _LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
    text = json.dumps(schema | {"x-guidance": options})
    # llguidance works out all the text that a schema forces before it gives a mask, and limits only the number of
    # strings in that text. A long string that must be repeated would take minutes and gigabytes, so that is turned off.
    if _has_long_string(schema):
        grammar = LLMatcher.grammar_from_lark(f'%llguidance {{"no_forcing": true}}\nstart: %json {text}')
    else:
        grammar = LLMatcher.grammar_from_json_schema(text)
    return LLMatcher(tokens, grammar, log_level=0, limits=_LIMITS)


def _has_long_string(value: Any, is_literal: bool = False) -> bool:
    """Whether `value`, a part of a schema, may force a string of more than `_LONGEST_FORCED` bytes."""
    if isinstance(value, list):
        return any(_has_long_string(item, is_literal) for item in value)
    if not isinstance(value, dict):
        return is_literal and len(json.dumps(value, ensure_ascii=False).encode()) > _LONGEST_FORCED
    least, keyed = value.get("minLength"), value.get("patternProperties")
    patterns = value.get("pattern"), *(keyed if isinstance(keyed, dict) else ())
    return (
        (isinstance(least, int | float) and least > _LONGEST_FORCED)
        or any(_is_long_pattern(pattern) for pattern in patterns if isinstance(pattern, str))
        or _has_long_string(list(value), is_literal=True)
        or any(
            _has_long_string(item, is_literal or key in ("const", "enum", "required")) for key, item in value.items()
        )
    )


def _is_long_pattern(pattern: str) -> bool:
    if len(pattern.encode()) > _LONGEST_FORCED:
        return True
    # Counts add up, as in a{9}b{9}. They multiply only where a group or a count is repeated, as in (a{9}){9}.
    counts = re.findall(r"([)}?*+]?)\{(\d+)", "".join(pattern.split()))
    repeats = math.prod(max(int(count), 1) for after_group, count in counts if after_group)
    return repeats * (len(pattern) + sum(int(count) for _, count in counts)) > _LONGEST_FORCED


def cause(matcher: LLMatcher) -> str:
    error = " ".join(matcher.get_error().replace("<non-verbose/>", "").split())[:300].rstrip(".")
    return "no JSON value fits it" if error == "NoExtensionBias" else error


def thread_with_stack(size: int) -> ThreadPoolExecutor:
    """An executor of one thread, whose stack has `size` bytes whatever the system's default is."""
    executor, usual = ThreadPoolExecutor(1), threading.stack_size(size)
    try:
        executor.submit(int).result()  # The first task starts the thread.
    finally:
        threading.stack_size(usual)
    return executor


class Trial:
    """The server's side, for one thread. The child is started when it is needed, and again after it has died."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def needs_leniency(self, whole: dict[str, Any], parts: list[Any]) -> bool:
        """Whether `whole`, the union of the `Schema`s in `parts`, skips keywords. Raise ValueError if it is refused."""
        if self._child is None or self._child.poll() is not None:
            self._start()
        child, line = self._child, b""
        assert child and child.stdin and child.stdout
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(json.dumps([_MOST_SECONDS, _MOST_BYTES, whole, parts]).encode() + b"\n")
            child.stdin.flush()
            line = child.stdout.readline()
        if not line:
            self._end()
            raise ValueError(
                f"The schema of {parts[0].place if len(parts) == 1 else 'the tools or the response format'} is too "
                f"complex: compiling it needs more than {_MOST_SECONDS:g} seconds, {_MOST_BYTES >> 20} MiB or a stack "
                f"of {STACK_BYTES >> 20} MiB. Use fewer patterns, alternatives and references."
            )
        if isinstance(verdict := json.loads(line), str):
            raise ValueError(verdict)
        return verdict

    def _start(self) -> None:
        # In a session of its own, the child does not get the terminal's Ctrl-C. It ends when its input is closed.
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        child = subprocess.Popen([sys.executable, "-P", __file__], start_new_session=True, **pipes)
        self._child, self._end = child, weakref.finalize(self, _end, child)
        if not (child.stdout and child.stdout.readline()):
            self._end()
            raise ChildProcessError(f"The schema compiler did not start. Run `python -P {__file__}` to see why")


def _end(child: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), child:
        child.kill()


def _verdict(tokens: LLTokenizer, whole: dict[str, Any], parts: list[Any]) -> bool | str:
    """Whether `whole` compiles only with leniency, or the message with which it is refused."""
    if not compiled(tokens, whole, lenient=False).is_error():
        return False
    for place, schema, strict in parts:
        if (matcher := compiled(tokens, schema, lenient=True)).is_error():
            return f"The schema of {place} is not valid: {cause(matcher)}. Correct it."
        if strict and (matcher := compiled(tokens, schema, lenient=False)).is_error():
            return (
                f"The schema of {place} is strict, but part of it cannot be enforced: {cause(matcher)}. "
                "Leave that part out, or set strict to false."
            )
    if (matcher := compiled(tokens, whole, lenient=True)).is_error():
        return f"The schemas cannot be enforced together: {cause(matcher)}. Offer fewer tools."
    return True


def _main() -> None:
    """Answer each line of input with a verdict, and exit at once if that takes too much time or memory."""
    with contextlib.suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash must not write a client's schema to disk.
    tokens, thread, process = LLTokenizer("byte"), thread_with_stack(STACK_BYTES), psutil.Process()
    print("ready", flush=True)
    for line in sys.stdin.buffer:
        seconds, most_bytes, whole, parts = json.loads(line)
        deadline, verdict = time.process_time() + seconds, thread.submit(_verdict, tokens, whole, parts)
        while wait([verdict], timeout=0.02).not_done:
            if time.process_time() > deadline or process.memory_info().rss > most_bytes:
                os._exit(1)
        print(json.dumps(verdict.result()), flush=True)


if __name__ == "__main__":
    _main()
