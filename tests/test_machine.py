"""The limits of a container or an affinity mask, and what a call says about them."""

import math
import os
import types

import psutil
import pytest
import torch
import zoo

from anpd import NGramAssistant, machine

GB = 10**9


@pytest.fixture
def one_core(monkeypatch, real_thread_limit):
    """Report a mask of one core. Threads that started under a real mask would keep it in later tests."""
    monkeypatch.setattr(machine, "thread_limit", real_thread_limit)
    for name in machine._BINDINGS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)


@pytest.mark.parametrize(("binding", "limit"), [("", 1), ("FALSE", 1), ("spread", math.inf)])
def test_the_mask_counts_unless_openmp_has_bound_each_thread(one_core, monkeypatch, binding, limit):
    monkeypatch.setenv("OMP_PROC_BIND", binding)
    assert machine.thread_limit() == limit


@pytest.mark.parametrize("threads", [1, 2])
def test_a_call_with_too_many_threads_says_so_and_leaves_them(one_core, threads):
    model, assistant, before = zoo.build(), NGramAssistant(), torch.get_num_threads()
    try:
        torch.set_num_threads(threads)
        model.generate(**zoo.prompt(), max_new_tokens=8, assistant=assistant)
        assert ("2 threads, but the CPU quota or affinity mask allows 1" in str(assistant.stats)) == (threads == 2)
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("files", "room"),
    [
        ({}, (60, 108, None)),
        ({"v2": "max"}, (60, 108, None)),
        ({"v1": 2**63 - 4096}, (60, 108, None)),
        ({"v2": 80 * GB}, (60, 88, None)),
        ({"v2": 4 * GB}, (3, 12, 4)),
        ({"v1": 4 * GB}, (3, 12, 4)),
    ],
)
def test_the_room_is_within_a_containers_limit(tmp_path, monkeypatch, files, room):
    """The host has 60 of 100 GB free and 8 GB of swap, and the process holds 1 GB."""
    monkeypatch.setattr(machine, "_MEMORY_LIMITS", (tmp_path / "v2", tmp_path / "v1"))
    monkeypatch.setattr(machine, "sys", types.SimpleNamespace(platform="linux"))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=100 * GB, available=60 * GB))
    monkeypatch.setattr(psutil, "swap_memory", lambda: types.SimpleNamespace(total=8 * GB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: types.SimpleNamespace(rss=GB))
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert machine.memory_room() == tuple(size and size * GB for size in room)
