"""OpenAI's API and the prompt cache, through OpenAI's client. The reference is the model, run the slow way."""

import contextlib
import json
import re
import socket
import threading
import types
from collections import Counter
from typing import Literal

import openai
import pydantic
import pytest
import torch
import transformers
import zoo
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from anpd import ignored
from anpd.frontend.models import Loaded
from anpd.frontend.prompt_cache import PromptCache
from anpd.serving.job import Delta, Job
from anpd.serving.reading import Reader

pytest.importorskip("anpd.serving.reading", exc_type=ImportError, reason="this transformers cannot serve")


from anpd.serving import responses, server, worker
from anpd.serving.template import Template

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of the older completions
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

POSITIONS, END = 2000, 256
TEMPLATE = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant') %}{{ m.role }}:{{ m.content }};{% endfor %}"
    "assistant:"
)
PROMPT = "user:one and two;assistant:"


class Place(pydantic.BaseModel):
    town: Literal["Oslo", "Köln"]


class Trip(pydantic.BaseModel):
    destination: Place
    by_train: bool


TOOLS = [openai.pydantic_function_tool(Trip, name="book"), openai.pydantic_function_tool(Place, name="look_up")]


def byte_tokenizer(template=TEMPLATE):
    """A token's id is its byte."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    vocabulary = {chr(byte): byte for byte in shown} | {chr(256 + i): byte for i, byte in enumerate(hidden)}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template
    )


def build(name="llama"):
    model = zoo.build(name, torch.float32, vocab_size=END + 1, max_position_embeddings=POSITIONS, eos_token_id=END)
    with torch.no_grad():  # Left to itself it then writes printable ASCII, and does not end.
        head = model.get_output_embeddings()
        head.bias = torch.nn.Parameter(torch.tensor([0.0 if 32 <= i < 127 else -60.0 for i in range(END + 1)]))
    return model


@contextlib.contextmanager
def serving(model, megabytes=0, key=None, file=None):
    service = server.Server("m", Loaded(model, byte_tokenizer()), worker.Settings(8, None, megabytes << 20), file, key)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ready, url = threading.Event(), f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=service.run, args=(listener, ready.set), daemon=True)
        thread.start()
        assert ready.wait(120)
        http = openai.DefaultHttpxClient(trust_env=False)
        try:
            with openai.OpenAI(base_url=url, api_key=key or "-", max_retries=0, http_client=http) as client:
                yield client
        finally:
            service.stop()
            thread.join()


@pytest.fixture(scope="module")
def model():
    return build()


@pytest.fixture(scope="module")
def client():
    with serving(build()) as client:
        yield client


@pytest.fixture(scope="module")
def caching():
    with serving(build(), megabytes=8, key="sesame") as client:
        yield client


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def ask(client, stream=False, **options):
    """A stream is put together by OpenAI's own helper."""
    options = {"model": "m", "messages": turns("one and two"), "max_tokens": 30} | options
    if not stream:
        return client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as events:
        return events.until_done().current_completion_snapshot


def text(client, stream=False, **options):
    return ask(client, stream, **options).choices[0].message.content


@torch.no_grad()
def slowly(model, prompt=PROMPT, count=30, frequency=0.0, presence=0.0, temperature=0.0):
    """The answer, and the log-probabilities at each of its places."""
    answer, rows = [], []
    for _ in range(count):
        logits = model(torch.tensor([[*prompt.encode(), *answer]])).logits[0, -1]
        rows.append(logits.log_softmax(-1))
        for token, uses in Counter(answer).items():
            logits[token] -= uses * frequency + presence
        answer.append(int((logits / temperature).softmax(-1)[None].multinomial(1) if temperature else logits.argmax()))
    return bytes(answer).decode(), rows


@both_ways
def test_a_temperature_samples_from_all_tokens_and_none_keeps_the_default(client, model, stream):
    torch.manual_seed(5)
    assert slowly(model, temperature=2)[0] == text(client, stream, temperature=2, seed=5)
    assert text(client, stream, temperature=2, seed=5) != text(client, stream, temperature=2, seed=6)
    greedy = slowly(model)[0]
    assert text(client, stream) == text(client, stream, temperature=0) == greedy
    for narrow in ({"top_k": 1}, {"min_p": 1}, {"top_p": 0}):
        assert text(client, stream, temperature=2, extra_body=narrow) == greedy


@both_ways
@pytest.mark.parametrize(("frequency", "presence"), [(0.7, 0), (0, 1.5), (-1, 0.5)])
def test_penalties_subtract_for_uses_in_the_answer(client, model, stream, frequency, presence):
    found = text(client, stream, frequency_penalty=frequency, presence_penalty=presence)
    assert found == slowly(model, frequency=frequency, presence=presence)[0] != slowly(model)[0]


@both_ways
def test_a_stop_string_is_left_out_and_a_near_miss_is_not(client, stream):
    whole = text(client)
    stop = whole[9:13]
    choice = ask(client, stream, stop=["\n", stop], logprobs=True).choices[0]
    assert (choice.message.content, choice.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    choice = ask(client, stream, stop=[stop + "\n", whole[-3:] + "\n"]).choices[0]
    assert (choice.message.content, choice.finish_reason) == (whole, "length")


@both_ways
def test_n_gives_that_many_draws(client, model, stream):
    answer = ask(client, stream, n=3, temperature=1, seed=2)
    torch.manual_seed(2)
    expected = [(i, slowly(model, temperature=1)[0]) for i in range(3)]
    assert [(choice.index, choice.message.content) for choice in answer.choices] == expected
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(PROMPT), 90)
    assert answer.usage.prompt_tokens_details.cached_tokens == 0


@both_ways
def test_logprobs_are_the_models(client, model, stream):
    entries = ask(client, stream, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    answer, rows = slowly(model)
    assert b"".join(bytes(entry.bytes) for entry in entries) == answer.encode()
    for entry, row in zip(entries, rows, strict=True):
        values, ids = row.topk(3)
        assert entry.logprob == pytest.approx(values[0].item(), abs=1e-3)
        assert [top.token for top in entry.top_logprobs] == list(map(chr, ids.tolist()))
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(values.tolist(), abs=1e-3)


@both_ways
def test_parse_gets_the_type_that_it_asks_for(client, stream):
    options = {"response_format": Trip, "max_tokens": 200, "n": 2, "temperature": 2, "seed": 0}
    if stream:
        answer = ask(client, True, **options)
    else:
        answer = client.chat.completions.parse(model="m", messages=turns("a"), **options)
    assert [(type(choice.message.parsed), choice.finish_reason) for choice in answer.choices] == [(Trip, "stop")] * 2
    closing = {ord("}"): 50, ord('"'): 40}
    assert json.loads(text(client, stream, response_format={"type": "json_object"}, logit_bias=closing)) == {}


@both_ways
def test_a_required_or_named_tool_is_called(client, stream):
    def call(choice, **options):
        found = ask(client, stream, tools=TOOLS, tool_choice=choice, max_tokens=200, **options).choices[0]
        assert found.finish_reason == "tool_calls" and not found.message.content
        (function,) = (call.function for call in found.message.tool_calls)
        {"book": Trip, "look_up": Place}[function.name].model_validate_json(function.arguments)
        return function.name

    assert call("required", logit_bias={ord("b"): 50}) == "book"
    assert call("required", logit_bias={ord("l"): 50}) == "look_up"
    assert call({"type": "function", "function": {"name": "book"}}, logit_bias={ord("l"): 50}) == "book"
    assert text(client, tools=TOOLS, tool_choice="none") == text(client)


def test_with_a_format_and_tools_the_model_may_give_either(client):
    options = {"model": "m", "messages": turns("a"), "tools": TOOLS, "response_format": Trip}
    assert client.chat.completions.parse(**options, logit_bias={ord("n"): 50}).choices[0].message.tool_calls
    assert client.chat.completions.parse(**options, logit_bias={ord("d"): 50}).choices[0].message.parsed


@both_ways
def test_the_developer_role_reaches_the_model(client, model, stream):
    messages = [{"role": "developer", "content": "be brief"}, *turns("one and two")]
    assert text(client, stream, messages=messages) == slowly(model, f"system:be brief;{PROMPT}")[0]


@pytest.mark.parametrize(
    "template", [TEMPLATE, TEMPLATE.replace("'system', ", ""), "{{ tools | tojson }}{{ messages | tojson }}"]
)
def test_every_template_shows_the_tools_the_calls_and_the_instructions(template):
    calls = [{"id": "1", "type": "function", "function": {"name": "earlier", "arguments": '{"town": "Bern"}'}}]
    messages = [{"role": "developer", "content": "be brief"}, *turns("a"), {"role": "assistant", "tool_calls": calls}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "sunny"})
    prompt = Template(byte_tokenizer(template)).render(messages, TOOLS, {})
    assert all(part in prompt for part in ("be brief", "look_up", "by_train", "earlier", '{"town": "Bern"}', "sunny"))


def read(kind, answer, **changes):
    tokenizer = byte_tokenizer()
    job = Job([], 1, None, {}, None, [], {}, 0, 0, None, is_chat=True, tools=TOOLS, **changes)
    reader = Reader(
        job, tokenizer.encode("<|im_start|>assistant\n"), tokenizer, transformers.AutoConfig.for_model(kind)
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


def test_a_stream_ends_with_done_and_one_that_fails_says_why(client):
    options = {"model": "m", "messages": turns("a"), "max_tokens": 3, "stream": True}
    with client.chat.completions.with_streaming_response.create(**options) as response:
        assert response.read().endswith(b"\n\ndata: [DONE]\n\n")
    with pytest.raises(openai.APIError, match="penalty"):
        list(client.chat.completions.create(**options, extra_body={"generation_config": '{"repetition_penalty": -1}'}))


def test_with_no_limit_an_answer_runs_to_the_last_position(client):
    answer = ask(client, max_tokens=None, messages=turns("a" * 800))
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (POSITIONS, "length")


@both_ways
def test_completions_echo_and_take_several_prompts(client, model, stream):
    options = {"prompt": ["ab", list(b"cde")], "n": 2, "max_tokens": 5, "echo": True, "logprobs": 1, "suffix": "!"}
    answer = client.completions.create(model="m", stream=stream, **options)
    choices = [choice for part in (answer if stream else [answer]) for choice in part.choices]
    for index, prompt in enumerate(["ab", "ab", "cde", "cde"]):
        own, (expected, rows) = [choice for choice in choices if choice.index == index], slowly(model, prompt, 5)
        assert "".join(choice.text for choice in own) == prompt + expected
        logprobs = [value for choice in own for value in choice.logprobs.token_logprobs]
        assert logprobs == pytest.approx([row.max().item() for row in rows], abs=1e-3)


def respond(client, stream, **options):
    if not stream:
        return client.responses.parse(model="m", **options)
    with client.responses.stream(model="m", **options) as events:
        *earlier, last = events
    assert last.type == f"response.{last.response.status}"
    assert "".join(e.delta for e in earlier if e.type == "response.output_text.delta") == last.response.output_text
    return last.response


@both_ways
def test_a_response_says_when_it_was_cut_short_and_can_be_continued(caching, model, stream):
    first = respond(caching, stream, input="one and two", max_output_tokens=30)
    assert (first.status, first.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert first.output_text == slowly(model)[0]
    second = respond(caching, stream, input="more", previous_response_id=first.id, max_output_tokens=30)
    assert second.output_text == slowly(model, f"{PROMPT}{first.output_text};user:more;assistant:")[0]
    assert second.usage.input_tokens_details.cached_tokens >= len(PROMPT) + 29
    unkept = respond(caching, stream, input="a", max_output_tokens=1, store=False)
    for options in ({"previous_response_id": unkept.id}, {"previous_response_id": first.id, "prompt_cache_key": "b"}):
        with pytest.raises(openai.BadRequestError, match="names no response"):
            respond(caching, stream, input="a", **options)


@both_ways
def test_responses_take_formats_and_tools(client, stream):
    answer = respond(client, stream, input="a", text_format=Trip)
    assert answer.status == "completed" and isinstance(answer.output_parsed, Trip)
    options = {"tools": TOOLS, "tool_choice": {"type": "function", "name": "look_up"}}
    (call,) = respond(client, stream, input="a", **options).output
    assert call.name == "look_up" and Place.model_validate_json(call.arguments)
    alone = [respond(client, stream, input="a", max_output_tokens=9, previous_response_id=x) for x in (answer.id, None)]
    assert alone[0].output_text == alone[1].output_text  # Without --prompt-cache no text is kept.


def test_the_history_drops_its_oldest():
    history = responses.History(300)
    for name in "abc":
        history.keep(None, name, turns(name * 100))
    assert history.find(None, "b") == turns("b" * 100)
    with pytest.raises(ValueError, match="names no response"):
        history.find(None, "a")


def schema(content):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": content}}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"n": 129}, "n is 129. Give a whole number from 1 to 128"),
        ({"messages": turns("a") * 2001}, "The prompt has at least 2001 tokens"),
        ({"top_logprobs": 21}, "from 0 to 20"),
        (schema({"type": "nonsense"}), "schema of the response format is not valid: .*nonsense"),
        (schema({"$ref": "#/$defs/missing"}), "not valid: .*missing"),
        (schema({"type": "object", "required": 5}), "not valid: .*required"),
        (schema("text"), "not an object"),
        (schema({"enum": list(range(100_000))}), "larger than 256 KiB"),
        ({"response_format": {"type": "xml"}}, 'has the type "xml"'),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "names 'x'"),
        ({"tools": [{"name": "f", "parameters": {"type": 3}}], "tool_choice": "required"}, "the tool 'f' is not valid"),
        (
            {"messages": turns("a " * 1_950_000)},
            "The prompt has over [0-9]{5} tokens, but the model takes at most 2000",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_input_gets_a_400_with_its_cause(client, fields, words):
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(model="m", messages=turns("a"), stream=True, extra_body=fields)
    assert re.search(words, refused.value.body["message"])


def test_what_cannot_be_honoured_is_answered_and_logged_once(client, caplog):
    ignored.warn_once.cache_clear()
    unique = {"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1, "uniqueItems": True}
    for _ in range(2):
        assert text(client, reasoning_effort="low", **schema(unique)) == "[1]"
    assert [caplog.text.count(words) for words in ("reasoning_effort is not supported", "cannot enforce")] == [1, 1]


def test_the_key_guards_all_but_health(caching):
    stranger = caching.with_options(api_key="sesam")
    for request in (stranger.models.list, lambda: ask(stranger)):
        with pytest.raises(openai.AuthenticationError, match="API key"):
            request()
    assert stranger.get(str(caching.base_url.copy_with(path="/health")), cast_to=object) == {"status": "ok"}


def cached(client, stream=False, **options):
    answer = ask(client, stream, **options)
    return answer.choices[0].message.content, answer.usage.prompt_tokens_details.cached_tokens


@both_ways
def test_the_longest_common_prefix_is_reused_within_one_key(client, caching, stream):
    key = {"prompt_cache_key": f"prefix {stream}"}
    first = text(client)
    later, edited = turns("one and two", first, "more"), turns("one and six")
    assert cached(caching, stream, **key) == (first, 0)
    assert cached(caching, stream, **key, messages=edited) == (text(client, messages=edited), len("user:one and "))
    assert cached(caching, stream, **key, messages=later) == (text(client, messages=later), len(PROMPT) + 29)
    assert cached(caching, stream, **key) == (first, len(PROMPT) - 1)
    assert cached(caching, stream, prompt_cache_key=f"other {stream}") == cached(client, stream) == (first, 0)


def test_a_request_that_is_abandoned_or_fails_leaves_the_cache_right(client, caching):
    options = {"prompt_cache_key": "rough", "messages": turns("one and two", text(client), "more")}
    ask(caching, prompt_cache_key="rough")
    impossible = {"generation_config": '{"no_repeat_ngram_size": 1}'}
    with pytest.raises(openai.BadRequestError, match="cannot follow the schema"):
        ask(caching, **options, **schema({"const": 1111}), extra_body=impossible)
    assert cached(caching, **options) == (text(client, **options), len(PROMPT) + 29)
    with caching.chat.completions.create(model="m", stream=True, n=100, temperature=1, **options) as chunks:
        assert any(chunk.choices[0].delta.content for chunk in chunks)
    answer, reused = cached(caching, **options)
    assert answer == text(client, **options) and reused > len(PROMPT) + 29


@pytest.mark.parametrize(("name", "reused"), [("gemma3_text", len(PROMPT) + 29), ("lfm2", 0)])
def test_layers_that_cannot_be_cut_back_are_reused_whole_or_missed(name, reused):
    model = build(name)
    with serving(build(name), megabytes=8) as client:
        first = slowly(model)[0]
        assert cached(client) == cached(client) == (first, 0)
        expected = slowly(model, f"{PROMPT}{first};user:more;assistant:")[0]
        assert cached(client, messages=turns("one and two", first, "more")) == (expected, reused)


@torch.no_grad()
def test_the_cache_stays_within_its_bytes_by_dropping_the_least_recently_used(model):
    def keep(ids):
        cache.keep(None, ids, model(torch.tensor([ids]), use_cache=True)[zoo.CACHE])
        assert cache.size <= 6000

    cache = PromptCache(6000, model.config)  # A token takes 264 bytes.
    keep([1] * 10)
    keep([2] * 10)
    cache.find(None, [1] * 11)
    keep([3] * 10)
    keep([4] * 30)
    assert [cache.find(None, [token] * 11)[1] for token in (1, 2, 3, 4)] == [10, 0, 10, 0]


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


def test_a_response_that_is_not_stored_is_not_cached(caching):
    answers = [
        respond(caching, False, input="a secret", max_output_tokens=3, store=False, prompt_cache_key="own")
        for _ in "ab"
    ]
    assert [answer.usage.input_tokens_details.cached_tokens for answer in answers] == [0, 0]
