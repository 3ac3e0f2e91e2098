"""The CUDA-graph back end. Without a GPU its logic runs on a CPU, under a stand-in that is as strict as a graph."""

import functools
import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import zoo
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from traffic import Traffic
from zoo import check, compare, prompt

from anpd import DraftModelAssistant, LayerSkipAssistant, NGramAssistant
from anpd.cli.main import main
from anpd.model.replay import cuda_graph
from anpd.model.replay.arena import Arena, capacity_for
from anpd.model.replay.backend import Report
from anpd.model.verify import masks

LOGITS = {"return_dict_in_generate": True, "output_logits": True}
BATCHES = pytest.mark.parametrize("lengths", [(24,), (24, 9)], ids=["one", "batch"])


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.steps.append((func, args, kwargs or {}, result := func(*args, **(kwargs or {}))))
        return result


class CpuGraphs:
    """Like a graph, it repeats the same operations on the same memory, and runs none of the model's Python."""

    captures = 0

    def __init__(self, device):
        pass

    def capture(self, run):
        CpuGraphs.captures += 1
        with Recording() as recording:
            result = run()
        return functools.partial(self.replay, recording.steps), result

    def replay(self, steps):
        for func, args, kwargs, before in steps:
            if not func.is_view:
                for old, new in zip(tree_leaves(before), tree_leaves(func(*args, **kwargs))):
                    old.copy_(new)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    monkeypatch.setenv("ANPD_CUDA_GRAPHS", "1")
    monkeypatch.setenv("ANPD_KERNELS", "torch")
    monkeypatch.setitem(cuda_graph.RECORDERS, "cpu", CpuGraphs)
    with torch.device(request.param):
        yield request.param


on_a_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)


def build(device, name="llama", **changes):
    with torch.device("cpu"):
        return zoo.build(name, torch.float32, **{"max_position_embeddings": 2048} | changes).to(device)


def inputs(model, lengths=(24,)):
    with torch.device("cpu"):
        return {name: value.to(model.device) for name, value in zoo.inputs_for(model, lengths).items()}


def assert_replayed(stats):
    assert (stats.mode, stats.backend, stats.slowed_by) == ("tree", "cuda-graph", ()), stats


@BATCHES
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text", "gemma2", "gpt2", "llama4_text"])
def test_graphs_give_plains_logits_and_cache(name, lengths, device):
    model = build(device, name)
    ours, plain, stats = compare(model, inputs(model, lengths), **LOGITS)
    assert_replayed(stats)
    zoo.assert_same_cache(zoo.cache_of(ours), zoo.cache_of(plain), 2e-3)


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_the_prompt_cache_keeps_an_answer_that_graphs_wrote(name, device):
    model, assistant = build(device, name), NGramAssistant(draft_tokens=7, prompt_cache=True)
    answered = model.generate(**inputs(model), max_new_tokens=20, assistant=assistant)
    stats = check(model, assistant, {"input_ids": answered, "attention_mask": torch.ones_like(answered)})
    assert_replayed(stats)
    assert stats.cached_tokens == 43


def test_sampling_and_a_static_cache(device):
    model = build(device)
    assert_replayed(compare(model, inputs(model), do_sample=True, cache_implementation="static")[2])


def test_an_encoders_output_is_never_read_by_a_later_call(device):
    model = build(device, "whisper")
    for features in (inputs(model), {name: -value for name, value in inputs(model).items()}):
        assert_replayed(compare(model, features)[2])


def test_a_draft_model_and_skipped_layers_are_replayed_too(device, monkeypatch):
    model, variants, run = build(device), set(), cuda_graph.CudaGraph.run

    def noting(self, step):
        logits, report = run(self, step)
        variants.update([self.forward] if report == ("cuda-graph", True, None) else [])
        return logits, report

    monkeypatch.setattr(cuda_graph.CudaGraph, "run", noting)
    with torch.device("cpu"):
        small = zoo.blurred(build("cpu")).to(device)
    for assistant in (DraftModelAssistant(small, draft_tokens=5), LayerSkipAssistant([1], draft_tokens=5)):
        variants.clear()
        assert_replayed(check(model, assistant, inputs(model)))
        assert len(variants) == 2


@on_a_cpu
def test_graphs_outlive_a_call_and_keep_none_of_its_text(device, monkeypatch):
    model, arenas, clear = build(device), set(), Arena.clear
    monkeypatch.setattr(Arena, "clear", lambda arena: arenas.add(arena) or clear(arena))
    first, plain, _ = compare(model, **LOGITS)
    captures = CpuGraphs.captures
    for length in (9, 150):
        assert_replayed(compare(model, prompt((length,), seed=length))[2])
    zoo.assert_same(first, plain)
    zoo.assert_same_cache(zoo.cache_of(first), zoo.cache_of(plain), 2e-3)
    (arena,) = arenas
    assert CpuGraphs.captures == captures and len(arena.buffers) == 1, "one tensor, and so one gather, for all layers"
    assert not any(x.any() for graph in arena.graphs.values() for x in (*graph.inputs, graph.result, *arena.buffers))
    model.model.layers[0].self_attn.scaling = 3.0
    compare(model, **LOGITS)
    assert CpuGraphs.captures > captures
    freed, arena, model = weakref.ref(arena), None, None
    arenas.clear()
    gc.collect()
    assert freed() is None


@BATCHES
def test_a_long_answer_moves_to_a_larger_arena(lengths, device):
    model = build(device, "mistral")
    assert_replayed(compare(model, inputs(model, [300 + length for length in lengths]), max_new_tokens=260)[2])
    assert [capacity_for(n) for n in (1, 512, 513, 769, 1025, 1537)] == [512, 512, 768, 1024, 1536, 2048]


@on_a_cpu
def test_every_pass_makes_the_same_operations_on_the_same_memory(device, monkeypatch):
    """And reads no value on the host, which `Audit` would refuse."""
    model, passes = build(device, "gemma3_text"), []

    def recorded(self, step):
        known = {*self._weights, *(x.untyped_storage().data_ptr() for x in (*self.arena.buffers, *step.inputs))}
        with Recording() as recording, cuda_graph.Audit(known) as audit:
            result = step.run(self.forward, *step.inputs)
        shapes = [[getattr(x, "shape", x) for x in tree_leaves(made[:3])] for made in recording.steps]
        passes.append((shapes, audit.obstacle, audit.foreign))
        return result, Report(self.name)

    compare(model, prompt((24, 9)))  # The probe's passes have another width.
    monkeypatch.setattr(cuda_graph.CudaGraph, "run", recorded)
    compare(model, prompt((24, 9)))
    assert len(passes) > 5 and passes == [(passes[0][0], None, [])] * len(passes)


@on_a_cpu
def test_a_greedy_pass_is_one_transfer_each_way(device, monkeypatch):
    model = build(device)
    assistant = zoo.oracle(compare(model)[1][:, 24:])
    with Traffic(monkeypatch) as traffic:
        model.generate(**prompt(), max_new_tokens=48, assistant=assistant)
    assert traffic.passes == [{"up": 1, "down": 1}] * (assistant.stats.passes - 1)


def fail(*_, **__):
    raise torch.OutOfMemoryError("out of memory")


def no_arena(arena, *args, make=Arena.__init__, **kwargs):
    with mock.patch.object(torch, "zeros", fail):
        make(arena, *args, **kwargs)


@on_a_cpu
@pytest.mark.parametrize(("name", "sabotage", "words"), [
    ("llama", (CpuGraphs, "capture", fail), "capturing failed (OutOfMemoryError"),
    ("llama", (CpuGraphs, "replay", lambda *_: None), "other logits"),
    ("llama", (Arena, "__init__", no_arena), "no memory"),
    ("mixtral", None, "depends on a tensor's values"),
    ("lfm2", None, "no CUDA graphs"),
    ("bloom", None, "no position ids"),
])  # fmt: skip
def test_without_a_graph_the_call_goes_on_eagerly_and_says_why(name, sabotage, words, device, monkeypatch):
    model, capture = build(device, name), CpuGraphs.capture
    if sabotage:
        monkeypatch.setattr(*sabotage)
    stats = compare(model, **LOGITS)[2]
    assert stats.backend == "eager" and words in (stats.reason if name == "bloom" else stats.slowed_by[0])
    assert stats.mode == "tree" or f"{stats.mode} mode" in stats.slowed_by[0]
    if "OutOfMemory" in words:
        monkeypatch.setattr(CpuGraphs, "capture", capture)
        assert_replayed(compare(model)[2])


def test_auto_uses_few_widths_and_a_hook_fires_in_every_pass(device):
    model, fired = build(device), []
    check(model, NGramAssistant(), inputs(model), speculates=False, max_new_tokens=150)
    model.model.layers[0].register_forward_hook(lambda *_: fired.append(None))
    stats = check(model, NGramAssistant(draft_tokens=3, trust_hooks=True), inputs(model), speculates=False)
    assert len(fired) == 48 + stats.passes and "hook" in stats.slowed_by[0]


@on_a_cpu
def test_a_grouped_product_that_reads_its_offsets_on_the_host_is_never_captured(device, monkeypatch):
    monkeypatch.setattr(CpuGraphs, "capture", None)
    stats = compare(build(device, "mixtral", experts_implementation="grouped_mm"))[2]
    assert stats.backend == "eager" and "on the host" in stats.slowed_by[0]


def test_a_wrong_setting_names_the_right_ones(monkeypatch):
    monkeypatch.setenv("ANPD_CUDA_GRAPHS", "yes please")
    with pytest.raises(ValueError, match="Set it to 1 or 0"):
        compare(zoo.shared())


def test_the_check_prints_a_table(device, capsys):
    with torch.device("cpu"):
        assert main(["check-gpu", "--size", "tiny", "--dtype", "float32", "--device", device, "--context", "40"]) == 0
    table = capsys.readouterr().out
    assert table.count("right logits") == 2 and "cuda-graph" in table and "nan" not in table


@pytest.mark.parametrize(("nodes", "words"), [(9, "WRONG logits"), (2, "with a tree mask the model gives other")])
def test_the_check_fails_on_a_wrong_mask(nodes, words, device, capsys, monkeypatch):
    """The probe's tree has 8 nodes, so it sees only the second of these faults."""
    tail = masks.tail

    def sees_only_itself(trees, lengths, width):
        return tail(trees, lengths, width) & (np.eye(width, dtype=bool) | (len(trees[0]) < nodes))

    monkeypatch.setattr(masks, "tail", sees_only_itself)
    with torch.device("cpu"):
        assert main(["check-gpu", "--size", "tiny", "--device", device, "--context", "4"]) == 2
    assert words in capsys.readouterr().out
