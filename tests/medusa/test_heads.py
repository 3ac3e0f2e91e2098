import json
import os

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import zoo

from anpd import MedusaAssistant
from anpd.medusa import checkpoint, training


def published(heads=3, blocks=1, hidden=32, vocabulary=zoo.VOCABULARY):
    torch.manual_seed(0)
    state = {}
    for k in range(heads):
        for j in range(blocks):
            state |= {
                f"{k}.{j}.linear.weight": torch.randn(hidden, hidden),
                f"{k}.{j}.linear.bias": torch.randn(hidden),
            }
        state |= {f"{k}.{blocks}.weight": torch.randn(vocabulary, hidden)} if vocabulary else {}
    return {key: tensor.bfloat16() for key, tensor in state.items()}


def write(folder, state, layout):
    (folder / "config.json").write_text('{"base_model_name_or_path": "some/base", "medusa_num_heads": 2}')
    if layout.startswith("medusa"):
        name = layout
    else:
        state = {f"medusa_head.{key}": tensor for key, tensor in state.items()} | {"lm_head.weight": torch.ones(2, 2)}
        name = layout.replace(".", "-2.", 1).removesuffix(".index.json") if "index" in layout else layout
        if "index" in layout:  # The first shard is absent, and must not be needed.
            places = dict.fromkeys(state, name) | {"model.norm.weight": "absent"}
            (folder / layout).write_text(json.dumps({"weight_map": places}))
    (safetensors.torch.save_file if "safetensors" in name else torch.save)(state, folder / name)
    return folder


@pytest.mark.parametrize("layout", checkpoint._FILES)
@pytest.mark.parametrize(("blocks", "vocabulary"), [(1, 64), (2, 64), (1, 0), (0, 64)])
def test_every_published_layout_loads_and_heads_are_counted_from_the_keys(layout, blocks, vocabulary, tmp_path):
    state = published(blocks=blocks, vocabulary=vocabulary)
    heads, x = checkpoint.load(write(tmp_path, state, layout)), torch.randn(32).bfloat16()
    assert len(heads) == 3 and len(heads.projections) == (3 if vocabulary else 0)
    wanted = x
    for j in range(blocks):
        wanted = wanted + F.silu(F.linear(wanted, state[f"2.{j}.linear.weight"], state[f"2.{j}.linear.bias"]))
    assert torch.equal(heads.states(x)[2], wanted)
    assert not vocabulary or torch.equal(heads.projections[2], state[f"2.{blocks}.weight"])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_head_k_guesses_token_t_plus_k_plus_2_from_the_state_after_the_final_norm(dtype, tmp_path, monkeypatch):
    """Projections are solved for, so that they are right on the first 100 tokens of one answer."""
    monkeypatch.setenv("ANPD_KERNELS", "lanes")
    model, inputs = zoo.build(dtype=dtype, hidden_size=128), zoo.prompt()
    ids = model.generate(**inputs, max_new_tokens=104)
    hidden = model.model(ids).last_hidden_state[0, 23:123].detach().double()
    state = {
        f"{k}.0.weight": (hidden.pinverse() @ (20.0 * F.one_hot(ids[0, 25 + k :][:100], 64)).double()) for k in (0, 1)
    }
    folder = write(tmp_path, {key: weight.T.contiguous() for key, weight in state.items()}, checkpoint.WEIGHTS)
    stats = zoo.check(model, MedusaAssistant(folder, draft_tokens=4, ngrams=False), max_new_tokens=100)
    assert stats.passes == 1 + 99 // 3


def test_targets_are_two_tokens_on_for_the_first_head():
    assert training.targets_of(torch.arange(4), 2).tolist() == [[2, 3], [3, -100], [-100, -100], [-100, -100]]


@pytest.mark.parametrize(("sizes", "words"), [({"hidden": 16}, "size of 16.*32"), ({"vocabulary": 50}, "of 50.*64")])
def test_heads_of_the_wrong_size_are_refused_by_name(sizes, words, tmp_path):
    assistant = MedusaAssistant(write(tmp_path, published(**sizes), "medusa_lm_head.pt"))
    with pytest.raises(ValueError, match=f"{tmp_path}.*{words}.*some/base"):
        zoo.shared("llama").generate(**zoo.prompt(), max_new_tokens=4, assistant=assistant)


def test_a_pickle_that_holds_code_is_not_run(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ValueError, match="more than weights"):
        MedusaAssistant(write(tmp_path, published() | {"extra": Code()}, "medusa_lm_head.pt"))
    assert not (tmp_path / "ran").exists()


def test_what_is_not_heads_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        MedusaAssistant(tmp_path / "absent")
    with pytest.raises(ValueError, match="holds neither"):
        MedusaAssistant(tmp_path)
    with pytest.raises(ValueError, match="no Medusa heads"):
        MedusaAssistant(write(tmp_path, {}, "model.safetensors"))
    state = published()
    del state["1.0.linear.bias"]
    with pytest.raises(ValueError, match=r"1\.0\.linear\.bias is missing"):
        MedusaAssistant(write(tmp_path, state, checkpoint.WEIGHTS))
    file = tmp_path / checkpoint.WEIGHTS
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged"):
        MedusaAssistant(file)
