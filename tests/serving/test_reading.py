"""From an answer's tokens to its text, reasoning and tool calls."""

import types

import pytest
import transformers
from served import END, TOOLS, byte_tokenizer

pytest.importorskip("anpd.serving.reading", exc_type=ImportError, reason="this transformers cannot serve")

from anpd.serving.job import Delta, Job
from anpd.serving.reading import Reader


def read(model_type, answer, **changes):
    tokenizer = byte_tokenizer()
    job = Job([], 1, None, {}, None, [], {}, 0, 0, None, is_chat=True, tools=TOOLS, **changes)
    reader = Reader(
        job, tokenizer.encode("<|im_start|>assistant\n"), tokenizer, transformers.AutoConfig.for_model(model_type)
    )
    whole = Delta()
    for token in [*answer.encode(), END]:
        if not reader.stopped:
            whole.add(reader.read(token, None))
    whole.add(reader.end(cut_short=False))
    return whole.reasoning, whole.text, whole.calls, whole.finish


def test_calls_and_reasoning_are_read_in_the_models_form_or_in_ours():
    written, call = '{"name": "look_up", "arguments": {"town": "Oslo"}}', ("look_up", '{"town": "Oslo"}')
    tagged = f"<tool_call>\n{written}\n</tool_call>"
    assert read("qwen3", f"<think>\nhm</think>\n\nKöln{tagged * 2}") == ("hm", "Köln", [call] * 2, "tool_calls")
    assert read("qwen3", tagged * 2, one_call=True) == ("", "", [call], "tool_calls")
    assert read("qwen3", "<tool_call>{no</tool_call> so") == ("", "<tool_call>{no</tool_call> so", [], "stop")
    assert read("llama", written + "\n") == ("", "", [call], "tool_calls")
    for plain in ("Köln 🚂", written[:-1], written.replace("look_up", "other")):
        assert read("llama", plain) == ("", plain, [], "stop")


CALL = '{"name": "w", "arguments": {"a": 1}}'


@pytest.mark.parametrize(("text", "calls"), [
    ("\n" + CALL, 1), (CALL.replace(" ", ""), 1), (CALL.replace(", ", ",\n  "), 1), (f"{CALL}\n{CALL}", 2),
    (CALL + "\nObservation: x", 1), (CALL + " and more", 0), ("  text", 0),
])  # fmt: skip
def test_calls_are_read_whatever_their_white_space(text, calls):
    letters = types.SimpleNamespace(decode=lambda ids, **_: "".join(map(chr, ids)))
    job = Job([[1]], 1, None, {}, None, ["\nObservation"], {}, 0, 0, None, tools=[{"function": {"name": "w"}}])
    reader, answer = Reader(job, [], letters, None), Delta()
    for letter in text:
        answer.add(Delta() if reader.stopped else reader.read(ord(letter), None))
    answer.add(reader.end(cut_short=False))
    assert (answer.calls, answer.text) == ([("w", '{"a": 1}')] * calls, "" if calls else text)
