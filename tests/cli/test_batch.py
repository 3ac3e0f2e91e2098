"""`anpd batch`."""

import json

import pytest
import served
from filelock import FileLock

from anpd.cli import batch_files
from anpd.cli.main import main

PROMPTS = [f"record {i}: " + "é\u2028x" * i for i in range(12)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("model"), served.build()
    model.lm_head.bias, model.generation_config.eos_token_id = None, served.END
    model.save_pretrained(folder)
    served.byte_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run(model, tmp_path):
    def run(lines, *flags, status=0, encoding="utf-8"):
        (tmp_path / "in").write_text("\r\n".join(lines), encoding, newline="")
        arguments = [model, str(tmp_path / "in"), "-o", str(tmp_path / "out"), "--max-new-tokens", "20", *flags]
        assert main(["batch", *arguments]) == status
        return None if status else [served.strictly(line) for line in (tmp_path / "out").read_bytes().splitlines()]

    return run


def texts(results):
    return {x["custom_id"]: x["response"]["body"]["choices"][0]["message"]["content"] for x in results}


def request(name, url=served.CHAT, **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def test_prompts_share_their_system_message_and_get_the_answers_that_they_get_alone(run, tmp_path):
    flags = "--system", "Sort these records. " * 5, "--temperature", "0.5"
    results = run([PROMPTS[0], "", *PROMPTS[1:]], *flags, encoding="utf-16")
    assert texts(results).keys() == {f"line-{number}" for number in (1, *range(3, 14))}
    assert sum(x["response"]["body"]["usage"]["prompt_tokens_details"]["cached_tokens"] > 100 for x in results) == 11
    (tmp_path / "out").unlink()
    assert texts(run([PROMPTS[0], "", *PROMPTS[1:]], *flags, "--parallel", "1", "--draft-tokens", "0")) == texts(
        results
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


def test_a_schema_is_enforced(run, tmp_path, capsys):
    (schema := tmp_path / "schema").write_text('{"enum": ["spam", "ham"]}')
    assert set(texts(run(PROMPTS[:3], "--schema", str(schema))).values()) <= {'"spam"', '"ham"'}
    (tmp_path / "out").unlink()
    for content, words in (("{", "is not JSON"), ('{"type": "nothing"}', "No prompt can be answered")):
        schema.write_text(content)
        run(PROMPTS, "--schema", str(schema), status=2)
        assert words in capsys.readouterr().err


def test_a_bad_line_gets_an_error_and_the_rest_go_on(run, capsys):
    chat = {"model": "any", "messages": served.turns("a"), "max_tokens": 3}
    good = [
        request("a", **chat),
        request("b", served.COMPLETIONS, prompt="a", n=2),
        request("c", served.RESPONSES, input="a"),
    ]
    bad = {
        "not a JSON object": '{"custom_id": "d", ', "custom_id of line 1": request("a", **chat),
        "no url that is known": request("e", "/v1/embeddings"), "no custom_id": request(7, **chat),
        "messages": request("f"), "streamed": request("g", **chat, stream=True),
        "tokens": request("h", messages=served.turns("a" * 3000)),
    }  # fmt: skip
    results = run([*good, *bad.values()])
    answered = {x["custom_id"]: x["response"] for x in results if x["error"] is None}
    assert [(answered[name]["status_code"], answered[name]["body"]["object"]) for name in "abc"] == [
        (200, "chat.completion"), (200, "text_completion"), (200, "response"),
    ]  # fmt: skip
    assert answered["a"]["body"]["usage"]["completion_tokens"] == 3 and len(answered["b"]["body"]["choices"]) == 2
    errors = [x["error"]["message"] for x in results if x["response"]["status_code"] == 400]
    assert len(errors) == len(bad) and all(words in error for words, error in zip(bad, errors))
    assert "7 failed" in capsys.readouterr().err
    mended = run([*good, request("f", **chat)])
    assert mended[:3] == [x for x in results if x["error"] is None] and [x["custom_id"] for x in mended[3:]] == ["f"]


def test_a_run_goes_on_after_ctrl_c_or_a_kill_with_nothing_lost_or_repeated(run, tmp_path, monkeypatch):
    out, add = tmp_path / "out", batch_files.Results.add
    wanted = texts(run(PROMPTS, "--temperature", "1"))
    out.unlink()

    def interrupted(results, line):
        add(results, line)
        if out.read_bytes().count(b"\n") == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(batch_files.Results, "add", interrupted)
        run(PROMPTS, "--temperature", "1", status=130)
    written = out.read_bytes()
    for cut in (len(written), len(written) - 1, len(written) - 40, written.rindex(b"\n", 0, -1) + 4):
        out.write_bytes(written[:cut])
        results = run(PROMPTS, "--temperature", "1")
        assert len(results) == len(PROMPTS) and texts(results) == wanted
        assert out.read_bytes().splitlines()[:4] == written.splitlines()[:4]
    assert run(PROMPTS, "--temperature", "1") == results


def test_no_file_is_overwritten(run, tmp_path, capsys):
    def refused(words, *arguments):
        before = out.read_bytes()
        run(*arguments, status=2)
        assert words in capsys.readouterr().err and out.read_bytes() == before

    out = tmp_path / "out"
    run(PROMPTS[:2])
    refused("from another request", PROMPTS[1:3])
    refused("from another request", PROMPTS[:2], "--system", "Be brief.")
    refused("from another request", PROMPTS[:2], "--dtype", "bfloat16")
    refused("has no requests", ["", " "])
    refused("are for a file of prompts", [request("a")], "--system", "Be brief.")
    refused("would overwrite", PROMPTS, "-o", str(tmp_path / "in"))
    with FileLock(tmp_path / ".out.lock"):
        refused("Another run", PROMPTS)
    for content in ("my notes", '{"id": "batch_req_123", "custom_id": "a", "error": {"code": "x"}}\n'):
        out.write_text(content)
        refused("something other than results", PROMPTS)
