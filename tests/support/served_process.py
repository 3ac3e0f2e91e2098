"""`anpd serve`, or `transformers serve`, as a process on the loopback address."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import openai
import pytest
import torch
import zoo
from transformers.cli.serving import model_manager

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
