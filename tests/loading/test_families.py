"""Each family's file from llama.cpp's converter, beside the model that it was made from."""

import gguf_files
import pytest
import torch
import zoo
from gguf_files import F32, IDS, LOGITS

import anpd
from anpd import NGramAssistant
from anpd.loading.gguf import configs
from anpd.loading.source import Source
from anpd.model.packed import PackedTensor

EVERY = pytest.mark.parametrize("name", sorted(LOGITS))


@torch.no_grad()
def logits_of(model):
    return torch.cat([model(IDS[:, :count]).logits[0, -8:, :16] for count in (20, 80)])


def test_every_family_that_is_read_has_a_file():
    assert {Source(gguf_files.path(name)).file.architecture for name in LOGITS} == set(configs._FAMILIES)


@EVERY
def test_a_file_in_float32_gives_the_originals_logits(name, tmp_path):
    model = anpd.load_model(gguf_files.rewritten(name, tmp_path, matrices=F32), dtype=torch.float32)
    torch.testing.assert_close(logits_of(model), LOGITS[name], atol=2e-4, rtol=0)


@EVERY
def test_packed_weights_are_the_originals(name, tmp_path):
    model = gguf_files.shared(name, dtype=torch.float32)
    dense = anpd.load_model(gguf_files.rewritten(name, tmp_path, matrices=F32), dtype=torch.float32).state_dict()
    for key, weight in model.state_dict().items():
        is_packed = type(weight) is PackedTensor
        assert is_packed or "proj.weight" not in key, key
        assert torch.equal(weight.dequantize() if is_packed else weight, dense[key]), key
    # Rounding the activations may also change a few tokens' experts.
    assert (logits_of(model) - LOGITS[name]).abs().median() < 0.03 * LOGITS[name].std()


@EVERY
def test_trees_have_the_bits_of_single_steps(name):
    model = gguf_files.shared(name, dtype=torch.float32)
    options = {"input_ids": IDS[:, :40], "max_new_tokens": 30, "return_dict_in_generate": True, "output_logits": True}
    steps = model.generate(**options, assistant=NGramAssistant(draft_tokens=0))
    assistant = zoo.oracle(steps.sequences[:, 40:])
    ours, stats = model.generate(**options, assistant=assistant), assistant.stats
    zoo.assert_same(ours, steps, tolerance=0)
    # An older transformers gives hybrids no trees.
    if zoo.ZOO["lfm2"][0] == "tree" or not name.startswith(("lfm2", "qwen35")):
        zoo.assert_speculated(stats)
        zoo.assert_backend(model, stats)
