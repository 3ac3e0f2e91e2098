"""A server within the test's process, OpenAI's client for it, and the model run the slow way as the reference."""

import contextlib
import http.client
import json
import socket
import threading
from collections import Counter
from typing import Literal

import openai
import pydantic
import pytest
import torch
import transformers
import zoo
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from anpd.frontend.models import Loaded
from anpd.serving import server, worker

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
POSITIONS, END = 2000, 256
TEMPLATE = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant') %}{{ m.role }}:{{ m.content }};{% endfor %}"
    "assistant:"
)
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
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
def serving(model, megabytes=0, key=None, file=None, parallel=16, tokenizer=None, names=("m",), **access):
    settings = worker.Settings(8, None, megabytes, parallel)
    service = server.Server(
        names, Loaded(model, tokenizer or byte_tokenizer()), settings, file, server.Access(key, **access)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ready, url = threading.Event(), f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=service.run, args=(listener, ready.set), daemon=True)
        thread.start()
        assert ready.wait(120)
        direct = openai.DefaultHttpxClient(trust_env=False)
        try:
            with openai.OpenAI(base_url=url, api_key=key or "-", max_retries=0, http_client=direct) as client:
                yield client
        finally:
            service.stop()
            thread.join()


def strictly(data):
    """Parse JSON as a strict client does: no NaN or Infinity, and no lone surrogate."""
    value = json.loads(data)
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value


def send(client, path, body=None, **headers):
    """The status and the JSON of a reply to `body`, which may be text that OpenAI's client would not send."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=120)) as connection:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("POST" if data else "GET", path, data, {"Content-Type": "application/json"} | headers)
        reply = connection.getresponse()
        return reply.status, strictly(reply.read())


def refused(client, path, body, status=400, **headers):
    """The message of a refusal."""
    found, reply = send(client, path, body, **headers)
    assert found == status, reply
    return reply["error"]["message"]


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


def respond(client, stream, **options):
    if not stream:
        return client.responses.parse(model="m", **options)
    with client.responses.stream(model="m", **options) as events:
        *earlier, last = events
    assert last.type == f"response.{last.response.status}"
    assert "".join(e.delta for e in earlier if e.type == "response.output_text.delta") == last.response.output_text
    return last.response


def schema(content, **options):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": content, **options}}}
