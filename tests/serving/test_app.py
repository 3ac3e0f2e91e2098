"""`anpd serve` beside plain `transformers serve`, both live on the loopback address, through OpenAI's client."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from served_process import POSITIONS, QUESTIONS, hookable, predicted, turn


@pytest.fixture(scope="module")
def pair(start, folder):
    stock = "-c", "from transformers.cli.transformers import app; app()", "serve"  # `main` would look for updates.
    both = (
        start(folder, "--draft-tokens", 8),
        start(folder, "--host", "127.0.0.1", "--device", "cpu", command=stock),
    )
    return [server.up() for server in both]


@pytest.fixture
def ours(pair):
    return pair[0]


@pytest.fixture
def plain(pair):
    return pair[1]


@hookable
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"logit_bias": {"5": 2.0}},
        {"extra_body": {"generation_config": '{"repetition_penalty": 1.2}'}},
        {"seed": 3, "temperature": 0.3, "extra_body": {"generation_config": '{"do_sample": true, "top_k": 5}'}},
    ],
    ids=["greedy", "bias", "penalty", "sampled"],
)
def test_the_text_is_that_of_plain_serving(ours, plain, stream, options):
    assert ours.text(stream=stream, **options) == plain.text(stream=stream, **options) != ""


@hookable
@pytest.mark.parametrize("stream", [False, True])
def test_the_text_is_that_of_plain_serving_without_its_stop_string(ours, plain, stream):
    stop = ["z", "Q", plain.text()[20]]
    assert ours.text(stream=stream, stop=stop) == plain.text(stream=stream, stop=stop)[:-1] != ""


@hookable
def test_drafts_are_accepted_and_rejected(ours, plain):
    answer, expected = ours.ask(max_tokens=200), plain.ask(max_tokens=200)
    assert answer.usage.prompt_tokens_details.cached_tokens == 0
    fields = {"include": {"choices", "usage"}, "exclude": {"usage": {"prompt_tokens_details"}}}
    assert answer.model_dump(**fields) == expected.model_dump(**fields)
    tokens, passes, accepted, drafted = ours.stats()[-1]
    assert passes < tokens == 200 and 0 < accepted < drafted <= 8 * passes


@hookable
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of the older completions
def test_the_other_endpoints_draft_too(ours, plain):
    def answers(server):
        client, model = server.client, server.model
        completion = client.completions.create(model=model, prompt="one two", max_tokens=41)
        response = client.responses.create(model=model, input="one two", max_output_tokens=42)
        events = client.responses.create(model=model, input="one two", max_output_tokens=43, stream=True)
        streamed = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        return completion.choices[0].text, response.output_text, streamed, [m.id for m in client.models.list()]

    assert answers(ours) == answers(plain)
    assert [tokens for tokens, *_ in ours.stats()[-3:]] == [41, 42, 43]


def predict(server, question, content, stream):
    """The answer's text, and the prediction's accepted and rejected tokens."""
    if stream:
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = server.ask(question, prediction=predicted(content), **options)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    else:
        last = server.ask(question, prediction=predicted(content))
        text = last.choices[0].message.content
    details = last.usage.completion_tokens_details
    assert last.usage.completion_tokens == len(text)
    return text, details.accepted_prediction_tokens, details.rejected_prediction_tokens


@hookable
@pytest.mark.parametrize("stream", [False, True])
def test_a_prediction_is_drafted_from_and_counted(ours, plain, stream):
    answer = plain.text()
    absent = next(letter for letter in "abcdefghijklmnopqrstuvwxyzABCDEF" if letter not in answer)
    parts = [{"type": "text", "text": text} for text in (answer[:20], absent * 7, answer[30:])]
    assert predict(ours, QUESTIONS[0], "", stream) == (answer, 0, 0)
    assert predict(ours, QUESTIONS[0], parts, stream) == (answer, 50, 7)
    assert predict(ours, QUESTIONS[0], answer, stream) == (answer, 60, 0)
    none, partly, wholly = (passes for _, passes, *_ in ours.stats()[-3:])
    assert wholly < partly < none


@hookable
def test_a_prediction_does_not_reach_the_next_request(ours):
    answer = ours.text(QUESTIONS[1])
    ours.text(QUESTIONS[1], prediction=predicted(answer))
    assert ours.ask(QUESTIONS[1]).usage.completion_tokens_details is None
    before, helped, after = ours.stats()[-3:]
    assert after == before != helped


@hookable
def test_eight_clients_at_once_each_get_their_own(ours, plain):
    answers = [plain.text(question) for question in QUESTIONS]
    assert len(set(answers)) == 8
    with ThreadPoolExecutor(8) as clients:
        found = list(clients.map(lambda i: predict(ours, QUESTIONS[i], answers[i][: 10 + i], i % 2), range(8)))
    assert found == [(answer, 10 + i, 0) for i, answer in enumerate(answers)]


@hookable
@pytest.mark.parametrize("options", [{}, {"prediction": predicted("abc")}])
def test_the_model_stops_for_a_client_that_hangs_up(ours, plain, options):
    with ours.ask(max_tokens=POSITIONS, stream=True, **options) as chunks:
        assert any(chunk.choices[0].delta.content for chunk in chunks)
    assert ours.text() == plain.text()
    assert ours.stats()[-2][0] < POSITIONS - 100
    assert "Traceback" not in ours.log.read_text()


@hookable
def test_the_model_stops_for_a_client_that_gives_up_waiting(ours, plain):
    with pytest.raises(openai.APITimeoutError):
        ours.ask(max_tokens=POSITIONS, timeout=0.2)
    assert ours.text() == plain.text()
    assert max(tokens for tokens, *_ in ours.stats()) < POSITIONS - 100


@hookable
@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"prediction": "text"}, 400, 'prediction is not an object of type "content"'),
        ({"prediction": {"type": "file", "content": "a"}}, 400, "prediction is not an object"),
        ({"prediction": predicted([5, 6])}, 400, "content is not text"),
        ({"prediction": predicted([{"type": "text", "text": None}]), "stream": True}, 400, "content is not text"),
        ({"prediction": predicted("a" * (POSITIONS + 1))}, 400, "The prediction has 30001 tokens"),
        ({"messages": turn("a" * POSITIONS)}, 400, "at most 30000, prompt and answer. Shorten the prompt."),
        ({"messages": turn("a" * POSITIONS), "stream": True}, 400, "at most 30000"),
        ({"messages": turn("a" * (5 << 20))}, 413, "larger than 4 MiB"),
        ({"messages": None}, 400, "has no messages"),
        ({"messages": []}, 400, "not a list of messages"),
        ({"messages": [{"content": "a"}]}, 400, "not a list of messages"),
        ({"messages": [{"role": "critic", "content": "a"}]}, 400, "no such role"),
        ({"messages": turn("\ud800")}, 400, "messages is malformed: it holds a lone surrogate"),
        ({"messages": turn([{"type": "image_url", "image_url": {"url": "a.png"}}])}, 400, "text only"),
        ({"max_tokens": 0, "stream": True}, 400, "max_tokens is 0. Give a whole number of 1 or more"),
        ({"temperature": float("nan")}, 400, "temperature holds NaN"),
        ({"stop": 5}, 400, "stop is 5"),
        ({"seed": 2**70}, 400, "at most 64 bits"),
        ({"grammar": "root ::= 'a'"}, 400, "grammar is not supported"),
        ({"generation_config": '{"top_k": "a"}'}, 400, 'top_k in generation_config is "a"'),
        ({"generation_config": '{"prediction": [1]}'}, 400, "may not set 'prediction'"),
        ({"chat_template_kwargs": {"chat_template": "{{ 6 * 7 }}"}}, 400, "Leave out chat_template"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(ours, fields, status, words):
    before = ours.stats()
    if status == 413:  # OpenAI's client keeps the connection, so it is still there to read the refusal.
        with pytest.raises(openai.APIStatusError, match=words) as refused:
            ours.client.chat.completions.create(model=ours.model, **fields)
        assert refused.value.status_code == status
    else:
        found, message = ours.post({"messages": turn("a"), "max_tokens": 2} | fields)
        assert found == status and words in message
    assert ours.stats() == before
    assert len(ours.text(max_tokens=5)) == 5
    assert "Traceback" not in ours.log.read_text()


@hookable
def test_openais_usual_forms_work_and_a_stream_that_fails_says_why(ours):
    assert ours.text(max_tokens=5, logit_bias={"2": 100}, stop=[]) == "aaaaa"
    assert ours.text(max_tokens=5, logit_bias={}, stop="") == ours.text(max_tokens=5)
    for field, value in {"temperature": -1, "frequency_penalty": -3, "logit_bias": {"a": 1}, "tools": "x"}.items():
        status, message = ours.post({"messages": turn("a"), field: value})
        assert status == 400 and message.startswith(field)
    with pytest.raises(openai.APIError, match="vocabulary"):
        list(
            ours.client.chat.completions.create(model=ours.model, messages=turn("a"), logit_bias={"99": 1}, stream=True)
        )


@hookable
@pytest.mark.parametrize("body", [b"", b'{"messages": [', b"[1]", b"\xff\xfe{", b"[" * 100_000], ids=range(5))
def test_a_body_that_is_no_json_object_is_refused(ours, body):
    status, message = ours.post(body)
    assert status == 400 and "not a JSON object" in message


@hookable
def test_a_client_cannot_load_another_model_or_code(ours, folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    (other / "custom_generate").mkdir()
    (other / "custom_generate" / "generate.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    settings = {"custom_generate": str(other), "trust_remote_code": True}
    for path, field in {"chat/completions": "messages", "completions": "prompt", "responses": "input"}.items():
        body = {field: turn("a") if field == "messages" else "a"}
        assert ours.post(body | {"model": str(other)}, f"/v1/{path}")[0] == 404
        for form in (settings, list(settings.items()), {"custom_generate": str(other)}):
            status, message = ours.post(body | {"generation_config": json.dumps(form)}, f"/v1/{path}")
            assert status == 400 and message.startswith("generation_config")
    picture = [{"type": "input_image", "image_url": "a.png"}]
    assert "text only" in ours.post({"input": picture}, "/v1/responses")[1]
    for path in ("/load_model", "/reset", "/v1/audio/transcriptions"):
        assert ours.post({"model": str(other)}, path)[0] == 404
    assert not (tmp_path / "ran").exists()
