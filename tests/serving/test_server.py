"""`anpd serve` beside plain `transformers serve`, both live on the loopback address, through OpenAI's client."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import zoo
from hypothesis import given
from hypothesis import strategies as st
from transformers.cli.serving import model_manager

from anpd import Memory
from anpd.cli.main import main
from anpd.ngram.shared_file import SharedFile
from anpd.serving import prediction

hookable = pytest.mark.skipif(not hasattr(model_manager, "ModelLoader"), reason="this transformers cannot be hooked")

POSITIONS = 30_000  # so many that an answer of that length is still going when a test cuts it short
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'critic' %}{{ raise_exception('no such role') }}{% endif %}"
    "{{ m.role }}.{{ m.content }}.{% endfor %}{% if add_generation_prompt %}assistant.{% endif %}"
)
QUESTIONS = [f"{word} and {word} again" for word in ("one", "two", "three", "four", "five", "six", "seven", "eight")]
STATS = re.compile(r"anpd: (\d+) tokens in (\d+) passes .* (\d+) of (\d+) drafted tokens accepted, tree mode")
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, command, model, log):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.model, self.log, self.url = model, log, f"http://127.0.0.1:{self.port}"
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                [sys.executable, *command, model, "--port", str(self.port)],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                cwd=log.parent,
                env=os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
                start_new_session=True,
            )
        http = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="-", max_retries=0, http_client=http)

    def wait_for(self, found):
        for _ in range(6000):
            ended = self.process.poll() is not None
            if result := found():
                return result
            if ended:
                break
            time.sleep(0.05)
        pytest.fail(self.log.read_text())

    def up(self):
        self.wait_for(lambda: f"127.0.0.1:{self.port}" in self.log.read_text())
        return self

    def stats(self):
        """Tokens, passes, accepted and drafted, for each request so far."""
        return [tuple(map(int, found)) for found in STATS.findall(self.log.read_text())]

    def ask(self, question=QUESTIONS[0], **options):
        options = {"max_tokens": 60} | options
        return self.client.chat.completions.create(model=self.model, messages=turn(question), **options)

    def text(self, question=QUESTIONS[0], **options):
        answer = self.ask(question, **options)
        if options.get("stream"):
            return "".join(chunk.choices[0].delta.content or "" for chunk in answer if chunk.choices)
        return answer.choices[0].message.content

    def post(self, body, path="/v1/chat/completions"):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            with _direct.open(urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})) as r:
                return r.status, json.load(r)
        except urllib.error.HTTPError as error:
            with error:
                return error.code, json.load(error)["error"]["message"]

    def end(self):
        self.client.close()
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def turn(content):
    return [{"role": "user", "content": content}]


def predicted(content):
    return {"type": "content", "content": content}


def save_model(path, name="llama", **changes):
    model = zoo.build(name, torch.float32, **changes)
    model.generation_config.suppress_tokens = [0, 1]  # Then every token of an answer is one character of its text.
    model.save_pretrained(path)
    tokenizer = zoo.tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(path)
    return str(path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=POSITIONS)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    started = []

    def start(model, *flags, command=("-m", "anpd", "serve")):
        started.append(Server([*command, *map(str, flags)], model, tmp_path_factory.mktemp("server") / "log"))
        return started[-1]

    yield start
    for server in started:
        server.end()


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
        ({"temperature": float("nan")}, 400, "temperature is NaN"),
        ({"stop": 5}, 400, "stop is 5"),
        ({"seed": 2**70}, 400, "at most 64 bits"),
        ({"colour\ud800": "red"}, 400, "Unexpected fields"),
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


@pytest.fixture(scope="module")
def short(start, tmp_path_factory):
    """A model of 256 positions, and its memory's folder. Asked for a test early, it starts up meanwhile."""
    kept = tmp_path_factory.mktemp("kept")
    flags = "--memory", kept / "memory", "--prompt-cache", "--api-key=-"
    return start(save_model(tmp_path_factory.mktemp("gpt2"), "gpt2"), *flags), kept


@hookable
@pytest.mark.usefixtures("short")
def test_the_memory_outlives_every_polite_signal_and_keeps_what_others_add(start, folder, tmp_path):
    flags = "--memory", tmp_path / "memory", "--draft-tokens", 8
    first = start(folder, *flags).up()
    answer = first.text()
    first.text(QUESTIONS[1], prediction=predicted("a secret"))
    with first.ask(max_tokens=POSITIONS, stream=True) as chunks:
        assert any(chunk.choices[0].delta.content for chunk in chunks)
        os.killpg(first.process.pid, signal.SIGINT)  # A terminal signals the whole group.
        with pytest.raises(openai.APIError, match="The server is stopping"):
            list(chunks)
    assert first.process.wait(120) == 0
    learnt = len(f"user.{QUESTIONS[0]}.assistant.{answer}")  # Neither of the other two requests adds to it.
    assert f"of {learnt} tokens" in repr(Memory.load(tmp_path / "memory"))

    second, third = start(folder, *flags), start(folder, *flags)
    assert second.up().text() == answer
    assert second.stats()[0][1] < first.stats()[0][1] / 2
    assert third.up().text() == answer
    added = Memory.load(tmp_path / "memory")
    added.add(range(7))
    added.save(tmp_path / "memory")
    for times, server, number in ((2, second, signal.SIGTERM), (3, third, signal.SIGHUP)):
        os.killpg(server.process.pid, number)
        assert server.process.wait(120) == 0
        assert f"of {times * learnt + 7} tokens" in repr(Memory.load(tmp_path / "memory"))
    left = [path.name for path in tmp_path.iterdir() if path.name != ".memory.lock"]  # Some filelocks keep theirs.
    assert left == ["memory"]
    assert not re.search("Traceback|Warning", first.log.read_text() + second.log.read_text() + third.log.read_text())


@hookable
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of the older completions
def test_the_memory_is_saved_now_and_then(tmp_path, monkeypatch):
    import test_serve_api as api

    monkeypatch.setattr(api.server, "_SAVE_EVERY", 0.05)
    file = SharedFile(tmp_path / "memory", api.byte_tokenizer())
    with api.serving(api.build(), file=file) as client:
        client.completions.create(model="m", prompt="a" * 24, max_tokens=10)
        assert any(time.sleep(0.05) or file.path.exists() for _ in range(2000))
        assert "of 34 tokens" in repr(Memory.load(file.path))


@hookable
def test_an_answer_ends_at_the_last_position_and_a_failed_save_is_reported(short):
    server, kept = short
    answer = server.up().ask(max_tokens=1000)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (256, "length")
    again = server.ask(max_tokens=1000)
    assert again.choices == answer.choices and again.usage.prompt_tokens_details.cached_tokens > 0
    assert server.post({"messages": turn("a")})[0] == 401
    kept.rmdir()
    server.process.terminate()
    assert server.process.wait(120) == 2
    assert "Cannot write" in server.log.read_text()


def failure(capfd, *arguments):
    capfd.readouterr()
    assert main(["serve", "--port", "0", *map(str, arguments)]) == 2
    printed = capfd.readouterr().err
    assert "Traceback" not in printed
    return printed


@hookable
def test_what_cannot_start_says_why(folder, tmp_path, capfd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in failure(capfd, folder, "--port", taken.getsockname()[1])
    assert "Add --prompt-cache" in failure(capfd, folder, "--prompt-cache-megabytes", 5)
    assert "API key is empty" in failure(capfd, folder, "--api-key", "")
    assert "no model folder" in failure(capfd, tmp_path / "nothing")
    assert "encoder-decoder" in failure(capfd, save_model(tmp_path / "bart", "bart"))
    (tmp_path / "notes").write_text("not a memory")
    assert str(tmp_path / "notes") in failure(capfd, folder, "--memory", tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "not a memory"
    (shutil.copytree(folder, tmp_path / "cut") / "model.safetensors").write_bytes(b"cut short")
    assert "Check that the model is whole" in failure(capfd, tmp_path / "cut")


def test_a_transformers_that_cannot_be_hooked_is_named(folder, capfd, monkeypatch):
    import anpd.serving

    for name in ("reading", "worker", "app", "server"):
        monkeypatch.delitem(sys.modules, f"anpd.serving.{name}", raising=False)
        monkeypatch.delattr(anpd.serving, name, raising=False)
    monkeypatch.delattr("transformers.cli.serving.utils.build_response_parser", raising=False)
    assert re.search(r"Cannot hook .* transformers 5\.\d+.* pip install", failure(capfd, folder))


def test_only_serving_needs_the_extra(folder):
    hide = "import sys; sys.modules.update(dict.fromkeys(['fastapi', 'openai', 'starlette', 'uvicorn']))"
    code = f"{hide}; from anpd.cli.main import main; sys.exit(main(sys.argv[1:]))"
    done = subprocess.run([sys.executable, "-c", code, "serve", folder, "--port", "0"], capture_output=True, text=True)
    assert done.returncode == 2 and 'pip install ".[serve]"' in done.stderr


@given(guess=st.lists(st.integers(0, 3), max_size=80), answer=st.lists(st.integers(0, 3), max_size=80))
def test_accepted_tokens_are_the_longest_common_subsequence(guess, answer):
    row = [0] * (len(answer) + 1)
    for token in guess:
        above, row = row, [0]
        for place, other in enumerate(answer):
            row.append(above[place] + 1 if token == other else max(above[place + 1], row[-1]))
    assert list(prediction.counts(guess, answer).values()) == [row[-1], len(guess) - row[-1]]
