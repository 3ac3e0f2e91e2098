"""What makes a pass cheap on a GPU. A CPU can count transfers and compilations; the rest needs CUDA."""

import types

import pytest
import torch
import transformers
import zoo
from traffic import Traffic
from zoo import assert_same, build, compare, prompt

from anpd import NGramAssistant
from anpd.decode import turn
from anpd.kernels import attention
from anpd.model.replay import eager
from anpd.model.replay.arena import Arena
from anpd.model.verify import probe, tree

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def on(device, inputs):
    return {name: value.to(device) for name, value in inputs.items()}


@pytest.mark.parametrize("lengths", [(24,), (24, 9)])
@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_a_greedy_pass_is_one_transfer_each_way(name, lengths, monkeypatch):
    monkeypatch.setenv("ANPD_KERNELS", "torch")
    model = build(name)
    _, plain, _ = compare(model, prompt(lengths), eos_token_id=1)
    assistant = zoo.oracle(plain[:, 24:])
    with Traffic(monkeypatch) as traffic:
        model.generate(**prompt(lengths), max_new_tokens=48, eos_token_id=1, assistant=assistant)
    zoo.assert_speculated(assistant.stats)
    assert traffic.passes == [{"up": 1, "down": 1}] * (assistant.stats.passes - 1)


def test_everything_for_a_pass_travels_in_one_tensor():
    parts = tree.upload(torch.device("meta"), [[1, 2]], [[True], [False]], [])
    assert [tuple(part.shape) for part in parts] == [(1, 2), (2, 1), (0,)]
    assert len({id(part._base) for part in parts}) == 1


def compiling(**options):
    config = transformers.CompileConfig(fullgraph=True, **options)
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_the_compiled_pass_is_one_graph_a_width_and_is_not_compiled_again(name, device):
    torch.compiler.reset()
    model, graphs = build(name, torch.float32, max_position_embeddings=1024).to(device), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    options = compiling(backend=backend, mode=None, dynamic=False)
    for seed, length, size in [(0, 24, 11), (1, 17, 11), (2, 30, 11), (3, 24, 3)]:
        inputs = on(device, prompt((length,), seed))
        plain = model.generate(**inputs, max_new_tokens=60)
        assistant = zoo.oracle(plain[:, length:], size)
        assert_same(model.generate(**inputs, max_new_tokens=60, **options, assistant=assistant), plain)
        zoo.assert_speculated(assistant.stats)
        assert len(graphs) == (1 if size == 11 else 2)
    for _ in range(3):
        assert_same(model.generate(**inputs, max_new_tokens=60, **options, assistant=NGramAssistant()), plain)
    assert len(graphs) <= 6  # the two sizes above, and "auto"'s five, one of which is among them


@pytest.mark.parametrize(("positions", "sdpa", "words"), [(1024, False, "no tree mask"), (70, True, "nearly used up")])
def test_where_trees_cannot_be_compiled_the_steps_still_are(positions, sdpa, words, monkeypatch):
    torch.compiler.reset()
    model, eager = build(dtype=torch.float32, max_position_embeddings=positions), []
    if not sdpa:
        monkeypatch.setattr("anpd.model.compat.attention_name", lambda _: "flash")
    options = prompt() | compiling(backend="eager", mode=None) | {"max_new_tokens": 44}
    plain, step = model.generate(**options), turn.step

    monkeypatch.setattr(turn, "step", lambda *args: eager.append(step(*args).report.backend == "eager"))
    assistant = zoo.oracle(plain[:, 24:])
    assert_same(model.generate(**options, assistant=assistant), plain)
    assert eager and not any(eager) and assistant.stats.backend == "compiled"
    assert assistant.stats.mode == ("tree" if sdpa else "plain") and (sdpa or words in assistant.stats.reason)


def test_the_probe_reads_the_newer_precision_setting():
    model = types.SimpleNamespace(device=torch.device("cuda"), dtype=torch.float32, config=None)
    assert probe.precision(model) is torch.float32
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        assert probe.precision(model) is torch.float16
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


@cuda
@pytest.mark.parametrize("name", zoo.ZOO)
@pytest.mark.parametrize("lengths", [(24,), (24, 9)])
def test_on_cuda(name, lengths):
    model = build(name, torch.float32).cuda()
    compare(model, on("cuda", zoo.inputs_for(model, lengths)), speculates=zoo.ZOO[name][0] != "plain")


@cuda
def test_on_cuda_sampling_leaves_the_same_random_state():
    model, inputs, states = build(dtype=torch.float32).cuda(), on("cuda", prompt()), []
    _, plain, _ = compare(model, inputs, do_sample=True)
    for assistant in (None, zoo.oracle(plain[:, 24:])):
        torch.manual_seed(1)
        model.generate(**inputs, max_new_tokens=48, do_sample=True, assistant=assistant)
        states.append(torch.cuda.get_rng_state())
    assert torch.equal(*states)


@cuda
def test_on_cuda_graphs():
    model = build(dtype=torch.float32, max_position_embeddings=1024).cuda()
    compare(model, on("cuda", prompt()), **compiling())


def test_compiled_passes_find_the_cache_at_the_same_addresses_in_every_call(monkeypatch):
    model, arenas, clear = build(), [], Arena.clear
    monkeypatch.setattr(Arena, "clear", lambda arena: arenas.append(arena) or clear(arena))
    options = compiling(backend="eager", mode=None, dynamic=False)
    for seed in range(2):
        plain = model.generate(**prompt(seed=seed), max_new_tokens=40)
        assistant = zoo.oracle(plain[:, 24:])
        assert_same(model.generate(**prompt(seed=seed), max_new_tokens=40, **options, assistant=assistant), plain)
        zoo.assert_speculated(assistant.stats)
    assert assistant.stats.backend == "compiled" and len(arenas) > 1 == len(set(arenas))
    assert not any(buffer.any() for buffer in arenas[0].buffers)


def test_eager_trees_avoid_cudnns_attention_and_get_masks_that_hide_any_score(monkeypatch):
    monkeypatch.setenv("ANPD_KERNELS", "torch")
    monkeypatch.setattr(eager, "CUDNN", {"cpu"})
    seen, folded = set(), attention.folded

    def noting(q, k, value, mask, scale):
        seen.add((torch.backends.cuda.cudnn_sdp_enabled(), float(mask.min())))
        return folded(q, k, value, mask, scale)

    model, assistant = build(dtype=torch.float16), NGramAssistant(draft_tokens=7)
    model.generate(**prompt(), max_new_tokens=9, assistant=assistant)
    monkeypatch.setattr(attention, "folded", noting)
    model.generate(**prompt(), max_new_tokens=99, assistant=assistant)
    zoo.assert_speculated(assistant.stats)
    assert seen - {(False, 0)} == {(False, -torch.inf)} and torch.backends.cuda.cudnn_sdp_enabled()
