"""An extension is first tried in a child process, and the kernels do without one that fails."""

import signal
import sys

import forms
import pytest
import torch
import zoo

from anpd import NGramAssistant, jit
from anpd.kernels import extensions, product, selection, simd
from anpd.kernels.extensions import AMX
from anpd.kernels.linear import Weights

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="no extension is used on Windows")
AGREES, DISAGREES = f"echo A greeting; echo {extensions.AGREES}", f"echo {extensions.DISAGREES}"


@pytest.fixture
def trial(monkeypatch, tmp_path):
    """The processor advertises AMX. `trial(script)` asks as a new process would, with `script` as the child."""
    child, log = tmp_path / "python", tmp_path / "log"
    monkeypatch.setitem(extensions.ADVERTISED, AMX, True)
    monkeypatch.setattr(extensions, "why_refused", lambda name: None)
    monkeypatch.setattr(jit, "cache_folder", lambda function: tmp_path / "cache")
    log.touch()

    def ask(script):
        child.write_text(f"#!/bin/sh\necho run >>'{log}'\nulimit -c 0\n{script}\n")
        child.chmod(0o700)
        monkeypatch.setattr(extensions, "faults", {})
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", str(child))
            return extensions.usable(AMX), len(log.read_text().split())

    return ask


@pytest.mark.parametrize(("script", "cause"), [
    (AGREES, None), (DISAGREES, "disagreed with torch"), ("kill -ILL $$", "died of SIGILL"),
])  # fmt: skip
def test_a_verdict_is_kept_for_later_processes(trial, script, cause, tmp_path):
    assert trial(script) == trial("exit 1") == (cause is None, 1)
    (path,) = (tmp_path / "cache").glob("*.verdict")
    said = extensions.why_unused(AMX)
    assert said is None if cause is None else cause in said and str(path) in said
    path.unlink()
    assert trial(AGREES) == (True, 2)


@pytest.mark.parametrize("script", ["exit 0", "exit 1", "kill -KILL $$", "kill -TERM $$"])
def test_a_trial_that_was_cut_short_gives_no_verdict(trial, script):
    assert trial(script) == (False, 1) and "ended early" in extensions.why_unused(AMX)
    assert trial(AGREES) == (True, 2)


def test_a_crash_is_no_pass_where_exit_statuses_are_lost(trial):
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert [trial("kill -ILL $$"), trial(AGREES)] == [(False, 1), (True, 2)]
    finally:
        signal.signal(signal.SIGCHLD, before)


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe", b"77"])
def test_a_damaged_verdict_is_made_again(trial, damage, tmp_path):
    trial(DISAGREES)
    next((tmp_path / "cache").glob("*.verdict")).write_bytes(damage)
    assert trial(AGREES) == (True, 2)


def test_a_cache_that_cannot_be_written_only_costs_another_trial(trial, tmp_path):
    (tmp_path / "cache").touch()
    assert [trial(AGREES) for _ in range(2)] == [(True, 1), (True, 2)]


@pytest.mark.parametrize("refused", [False, True])
def test_without_its_extension_a_call_drafts_on_the_usual_kernel_and_says_so(trial, refused, monkeypatch):
    if refused:
        monkeypatch.setattr(extensions, "why_refused", lambda name: "the system refuses the permission")
    assert trial("kill -ILL $$") == (False, 0 if refused else 1)
    assert product.form_for(torch.bfloat16) is not product.AMX
    model, options = zoo.build("llama", torch.bfloat16), zoo.prompt() | {"max_new_tokens": 30}
    steps = model.generate(**options, assistant=NGramAssistant(draft_tokens=0))
    assistant = zoo.oracle(steps[:, 24:])
    assert torch.equal(model.generate(**options, assistant=assistant), steps)
    zoo.assert_speculated(assistant.stats)
    zoo.assert_backend(model, assistant.stats)
    assert any(("refuses" if refused else "SIGILL") in cause for cause in assistant.stats.slowed_by)
    assert not any("AMX" in (cause or "") for cause in selection.Kernels(model.device, torch.float32).slowed_by())


@pytest.mark.parametrize("name", [name for name, advertised in extensions.ADVERTISED.items() if advertised])
def test_this_processors_extensions_pass_their_trials(name):
    if refusal := extensions.why_refused(name):
        pytest.skip(refusal)
    assert extensions.usable(name), extensions.why_unused(name)


@pytest.mark.parametrize(("name", "fault", "setting", "in_torch"), [
    ("qwen3", None, "auto", False), ("gpt2", None, "auto", True), ("qwen3", "it fails", "auto", True),
    ("qwen3", "it fails", "lanes", False),
])  # fmt: skip
def test_torch_takes_a_long_prefill_only_if_we_would_leave_the_matrix_units_idle(
    name, fault, setting, in_torch, monkeypatch
):
    if simd.HAS_AMX and not extensions.usable(AMX):
        pytest.skip("this processor fails at AMX")
    forms.use(monkeypatch, "DOT" if fault else "AMX", torch.bfloat16)
    model, widths, run = zoo.build(name, torch.bfloat16), set(), Weights._run
    monkeypatch.setenv("ANPD_KERNELS", setting)
    monkeypatch.setitem(extensions.ADVERTISED, AMX, True)
    monkeypatch.setitem(extensions.faults, AMX, fault)
    monkeypatch.setattr(Weights, "_run", lambda self, x, *rest: widths.add(x.shape[-2]) or run(self, x, *rest))
    for length in (96, 97):
        model.generate(**zoo.prompt((length,)), max_new_tokens=3, assistant=NGramAssistant())
    assert 96 in widths and (97 not in widths) == in_torch
