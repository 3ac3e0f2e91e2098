"""Every reply is strict JSON, whatever the request holds and whatever fails."""

import math
import sys

import pytest
from served import CHAT, RESPONSES, build, refused, send, serving, strictly, text, turns

from anpd.serving import wire


@pytest.mark.parametrize("stream", ["false", "true"])
@pytest.mark.parametrize("field", ['"metadata": {"a": %s}', '"tools": [{"type": "web_search", "a": %s}]'])
@pytest.mark.parametrize(
    ("value", "words"),
    [("[" * 600 + "]" * 600, "256 levels"), ("1e999", "finite"), ("NaN", "finite"), ('{"\\ud800": 1}', "surrogate")],
    ids=["deep", "huge", "nan", "surrogate"],
)
def test_what_a_reply_could_not_repeat_is_refused(client, stream, field, value, words):
    body = f'{{"input": "a", "max_output_tokens": 1, "stream": {stream}, {field % value}}}'
    assert words in refused(client, RESPONSES, body)


def test_anything_is_encoded_as_strict_json_on_one_line():
    encoded = wire.dumps({"\ud800": [math.nan, -math.inf, "NaN\u2028Köln"]})
    assert strictly(encoded) == {"\ufffd": [None, -sys.float_info.max, "NaN\u2028Köln"]}
    assert len(encoded.splitlines()) == 1


def test_a_model_that_gives_nan_still_gives_numbers_as_logprobs():
    model = build()
    with serving(model) as client:
        model.get_output_embeddings().bias.data[ord("a")] = math.nan
        status, reply = send(client, CHAT, {"messages": turns("a"), "max_tokens": 1, "logprobs": True})
    assert (status, reply["choices"][0]["logprobs"]["content"][0]["logprob"]) == (200, -9999)


@pytest.mark.parametrize(
    ("place", "error"),
    [("completions.Chat.whole", KeyError), ("reading.Reader.read", type("PanicException", (BaseException,), {}))],
)
def test_an_unforeseen_error_is_a_500_in_json_and_the_server_goes_on(client, monkeypatch, place, error):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(f"anpd.serving.{place}", fail)
        assert error.__name__ in refused(client, CHAT, {"messages": turns("a"), "max_tokens": 1}, 500)
    assert len(text(client)) == 30
