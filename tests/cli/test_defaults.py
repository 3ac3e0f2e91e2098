"""The dtype and the number of threads that a command takes when the user names none."""

import contextlib
import itertools
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import zoo
from commands import save_model

from anpd import machine
from anpd.cli import llama_server
from anpd.cli.main import main
from anpd.errors import UserError
from anpd.frontend import models


@pytest.mark.parametrize(
    ("command", "dtype"),
    [
        ("generate hi", torch.bfloat16),
        ("chat", torch.bfloat16),
        ("serve --port 0", torch.bfloat16),
        ("learn -o out", torch.bfloat16),
        ("generate hi --dtype float32", torch.float32),
        ("demo", torch.float32),
        ("bench", torch.float32),
        ("train-heads -o out", torch.float32),
        ("demo --dtype bfloat16", torch.bfloat16),
    ],
)
def test_the_dtype_of_a_bfloat16_checkpoint(tmp_path, monkeypatch, command, dtype):
    folder = save_model(tmp_path / "model")
    zoo.build(dtype=torch.bfloat16).save_pretrained(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(models, "Loaded", loaded := mock.Mock(side_effect=UserError("The test ends here.")))
    name, *flags = command.split()
    assert main([name, folder, *flags, "--device", "cpu"]) == 2
    assert loaded.call_args.args[0].dtype is dtype


@pytest.fixture
def three_threads(monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "LLAMA_ARG_THREADS"):
        monkeypatch.delenv(name, raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("limit", "variables", "flags", "threads"),
    [
        (1, {}, [], 1),
        (8, {}, [], 3),
        (1, {"OMP_NUM_THREADS": "3"}, [], 3),
        (1, {"MKL_NUM_THREADS": "3"}, [], 3),
        (1, {"OMP_NUM_THREADS": ""}, [], 1),
        (1, {"OMP_NUM_THREADS": "3"}, ["--threads", "2"], 2),
    ],
)
def test_threads_follow_the_limit_unless_the_user_chose(three_threads, monkeypatch, limit, variables, flags, threads):
    monkeypatch.setattr(machine, "thread_limit", lambda: limit)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    main(["generate", "./nowhere", "hi", *flags])
    with ThreadPoolExecutor() as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == threads


@pytest.mark.parametrize(("flags", "threads"), [([], ["3"]), (["-t", "5"], ["5"]), (["--threads", "5"], ["5"])])
def test_llama_server_gets_torchs_threads_unless_the_user_chose(three_threads, monkeypatch, flags, threads):
    monkeypatch.setattr(subprocess, "Popen", popen := mock.Mock(side_effect=OSError))
    with contextlib.suppress(UserError), llama_server.serve(["llama-server", *flags], 64, 1):
        pass
    words = popen.call_args.args[0]
    assert [after for flag, after in itertools.pairwise(words) if flag in ("-t", "--threads")] == threads
