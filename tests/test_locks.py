"""A forked child can go on, whatever the parent's other threads were doing."""

import contextlib
import multiprocessing
import threading
import time

import numba
import pytest
import torch
import zoo
from commands import knows

from anpd import Memory, QuantizedAssistant, jit, locks
from anpd.drafters import low_bit_copy
from anpd.kernels import selection
from anpd.ngram import memory_file
from anpd.ngram.corpus import Corpus
from anpd.ngram.shared_file import SharedFile

pytestmark = [
    pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning"),
]


def works_in_a_child(check):
    def run():
        assert check()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join(30)
    child.kill()
    return child.exitcode == 0


class Pause:
    """Holds another thread up for a moment in the middle of its work, so that the test forks just then."""

    def __init__(self):
        self._reached = threading.Event()

    def before(self, function):
        def paused(*args, **kwargs):
            if not self._reached.is_set():
                self._reached.set()
                time.sleep(0.3)
            return function(*args, **kwargs)

        return paused

    @contextlib.contextmanager
    def within(self, work):
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        assert self._reached.wait(60)
        yield
        thread.join(60)
        assert not thread.is_alive()


def test_a_fork_waits_for_locks_that_are_nested_in_any_order_or_made_meanwhile():
    pair = locks.new_lock(), locks.new_lock()
    for outer, inner in (pair, pair[::-1]):
        pause, done = Pause(), []

        def work(outer=outer, inner=inner, pause=pause, done=done):
            with outer, pause.before(locks.new_lock)(), inner:
                done.append(True)

        def is_whole_and_free(done=done):
            thread = threading.Thread(target=work)  # The forking thread could take a lock again that it still held.
            thread.start()
            thread.join()
            return done == [True, True]

        with pause.within(work):
            assert works_in_a_child(is_whole_and_free)
        assert is_whole_and_free()


def test_a_fork_while_a_cached_property_is_computed():
    pause = Pause()

    class Holder:
        @locks.cached_property
        def value(self):
            return pause.before(list)()

    holder = Holder()
    with pause.within(lambda: holder.value):
        assert works_in_a_child(lambda: holder.value is holder.value)


def triple(number):
    return 3 * number


def test_a_fork_while_another_thread_compiles(tmp_path, monkeypatch):
    pause, lowering = Pause(), numba.core.lowering.Lower
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(lowering, "lower", pause.before(lowering.lower))
    compiled = jit.entry(triple)
    with pause.within(lambda: compiled(1)):
        assert works_in_a_child(lambda: compiled(2) == 6 and jit.entry(triple)(0.5) == 1.5)


def test_a_fork_while_another_thread_checks_a_kernel(monkeypatch):
    pause = Pause()
    monkeypatch.setattr(selection, "_faults", {})
    monkeypatch.setattr(selection, "CHECKS", dict.fromkeys(selection.CHECKS, pause.before(lambda _: [])))
    with pause.within(lambda: selection.Kernels(torch.device("cpu"), torch.float32)):
        assert works_in_a_child(lambda: "linear" in selection.Kernels(torch.device("cpu"), torch.float32))


def test_a_fork_while_another_thread_adds_to_a_memory(monkeypatch):
    pause, memory = Pause(), Memory()
    monkeypatch.setattr(Corpus, "_reserve", pause.before(Corpus._reserve))

    def learns():
        memory.add(range(100, 200))
        return knows(memory, 0) and knows(memory, 100)

    with pause.within(lambda: memory.add(range(100))):
        assert works_in_a_child(learns)


def test_a_fork_while_another_thread_saves_a_memory(tmp_path, monkeypatch):
    pause, file = Pause(), SharedFile(tmp_path / "memory", None)
    monkeypatch.setattr(memory_file, "write", pause.before(memory_file.write))
    file.memory.add(range(100))

    def saves():
        file.memory.add(range(100, 200))
        file.save()
        return file.is_saved

    with pause.within(file.save):
        assert works_in_a_child(saves)
    assert all(knows(Memory.load(file.path), start) for start in (0, 100))


def test_a_child_generates_although_a_thread_was_packing_a_low_bit_copy(monkeypatch):
    model, pause = zoo.build(hidden_size=64, intermediate_size=128, head_dim=16), Pause()
    monkeypatch.setattr(low_bit_copy, "_check_memory", pause.before(low_bit_copy._check_memory))

    def drafts():
        torch.set_num_threads(1)  # A child needs this for plain `generate` too.
        return zoo.check(model, QuantizedAssistant(draft_tokens=7)).reason is None

    threads = torch.get_num_threads()
    try:
        with pause.within(drafts):
            assert works_in_a_child(drafts)
    finally:
        torch.set_num_threads(threads)
