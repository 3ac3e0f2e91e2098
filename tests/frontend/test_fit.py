"""What is said of a model that does not fit in memory. Most folders hold no weights, since none may be read."""

import types

import pytest
import torch
import transformers
import zoo
from commands import save_model

from anpd import machine
from anpd.errors import UserError
from anpd.frontend import fit, models

GB = 10**9
# SmolLM2-1.7B has 1,711,376,384 parameters with its output layer tied to its embeddings.
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "vocab_size": 49152}


@pytest.fixture
def room(monkeypatch):
    def leave(*sizes):
        monkeypatch.setattr(machine, "memory_room", lambda: machine.Room(*(size * GB for size in sizes)))

    return leave


def large(dtype=None, name="large", **changes):
    config = transformers.LlamaConfig(**SIZES | {"tie_word_embeddings": True, "dtype": "bfloat16"} | changes)
    return fit.Checkpoint(str(name), config, transformers.AutoModelForCausalLM, dtype)


def check(*checkpoints, device="cpu"):
    fit.check(checkpoints, torch.device(device))


def test_a_model_that_cannot_run_is_refused_before_its_weights_are_looked_for(tmp_path, room):
    large().config.save_pretrained(tmp_path)
    room(4, 6)
    with pytest.raises(UserError, match=r"\(6.8 GB in float32\) .* 4.0 GB of RAM .* bfloat16, which needs 3.4 GB.$"):
        models.load(models.source_of(str(tmp_path)), "float32", "cpu", zoo.tokenizer())


def test_tied_weights_count_once(room, warned):
    room(3.5, 3.5)
    check(large())
    assert not warned()
    check(large(tie_word_embeddings=False))
    assert "3.6 GB in bfloat16" in warned()[0]


@pytest.mark.parametrize(
    ("dtype", "sizes", "cure"),
    [
        (torch.float32, (4, 7), "which needs 3.4 GB, or close other programs to free more than 2.8 GB."),
        (None, (2, 3), "Give --bits 4, which needs 1.0 GB, or choose a model with under 1.00 billion parameters"),
        (None, (2, 3, 3), "Give --bits 4, which needs 1.0 GB, or raise that limit by more than 1.4 GB"),
    ],
    ids=["swap or other programs", "mapped", "container"],
)
def test_a_model_that_may_still_run_gets_a_warning(room, warned, dtype, sizes, cure):
    room(*sizes)
    check(large(dtype))
    assert cure in warned()[0]


def test_a_model_and_its_draft_model_must_fit_together(room):
    room(7, 7)
    with pytest.raises(UserError, match=r"large \(6.8 GB .* and small \(.*leave out --draft-model"):
        check(large(torch.float32), large(torch.float32, "small", num_hidden_layers=2))


def test_weights_on_a_gpu_cannot_stay_in_their_files(room, warned, monkeypatch):
    room(60, 60)
    monkeypatch.setattr(fit, "platform", types.SimpleNamespace(system=lambda: "Linux", release=lambda: "6.8"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2 * GB, 3 * GB))
    with pytest.raises(UserError, match=r"2.0 GB on cuda:1 .* Give --device cpu"):
        check(large(), device="cuda:1")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2 * GB, 8 * GB))
    check(large(), device="cuda:1")
    assert "close other programs" in warned()[0]


def test_a_quantised_checkpoint_is_not_taken_for_a_dense_one(room, warned):
    room(2, 2)
    check(large(torch.float32, quantization_config={"quant_method": "gptq", "bits": 4}))
    assert not warned()


def test_a_checkpoint_that_names_no_dtype_is_not_refused_on_a_guess(room, warned):
    room(4, 4)
    checkpoint = large()
    checkpoint.config.dtype = None
    check(checkpoint)
    assert "6.8 GB in float32" in warned()[0] and "Give --dtype bfloat16" in warned()[0]


def test_running_out_of_memory_while_loading_is_not_blamed_on_the_files(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", fail)
    with pytest.raises(UserError, match=r"too little memory .* smaller model"):
        models.load(models.source_of(save_model(tmp_path)), "auto", "cpu")
