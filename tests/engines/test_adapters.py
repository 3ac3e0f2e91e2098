"""The adapters without their engines. Calls recorded from vLLM 0.31.0 stand in for it."""

import gzip
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from anpd import Memory
from anpd.engines.llama_cpp import DraftModel
from anpd.engines.vllm import Proposer

CALLS = Path(__file__).parents[1] / "data" / "vllm-0.31.0-calls.json.gz"  # from `scripts/bench_engines.py record`


def config(draft_tokens=4, anpd=None, **model):
    model = {"max_model_len": 1024, "get_vocab_size": lambda: 50_000, "tokenizer_revision": None} | model
    return SimpleNamespace(
        speculative_config=SimpleNamespace(num_speculative_tokens=draft_tokens),
        scheduler_config=SimpleNamespace(max_num_seqs=3),
        model_config=SimpleNamespace(trust_remote_code=False, **model),
        additional_config={} if anpd is None else {"anpd": anpd},
    )


def propose(proposer, text):
    return proposer.propose([text[-1:]], np.array([len(text)], np.int32), np.array([text], np.int32))[0]


def tokenizer_in(folder, prefix):
    words = models.WordLevel({f"{prefix}{index}": index for index in range(100)}, unk_token=f"{prefix}0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
    tokenizer.save_pretrained(folder)
    return tokenizer


def test_calls_recorded_from_vllm_get_each_texts_own_draft():
    recording, proposer = json.loads(gzip.decompress(CALLS.read_bytes())), Proposer(config())
    buffer, outcomes, rows_of, unsampled = np.zeros((3, 1024), np.int32), set(), {}, 0
    for call in recording["calls"]:
        for row, ids in enumerate(call["rows"]):
            buffer[row, : len(ids)] = ids
        drafts = proposer.propose(call["sampled"], np.array(call["lengths"], np.int32), buffer, slot_mappings=None)
        assert len(drafts) == len(call["sampled"])
        for row, (draft, sampled, length) in enumerate(zip(drafts, call["sampled"], call["lengths"])):
            text = call["rows"][row][:length]
            assert draft == (propose(Proposer(config()), text) if sampled else [])
            assert len(draft) <= 4 and all(type(token) is int for token in draft)
            unsampled += not sampled
            for request, whole in enumerate(recording["texts"]):
                if whole[:length] == text:
                    rows_of.setdefault(request, set()).add(row)
                    outcomes |= {ours == theirs for ours, theirs in zip(draft, whole[length:])}
    assert outcomes == {True, False}
    assert unsampled and len(rows_of) > 3 and any(len(rows) > 1 for rows in rows_of.values())


@pytest.mark.parametrize("draft_tokens", [1, 3, 12])
def test_the_proposer_honours_num_speculative_tokens(draft_tokens):
    text = [*range(80), *range(40)]
    assert propose(Proposer(config(draft_tokens)), text) == list(range(40, 40 + draft_tokens))
    assert propose(Proposer(config(draft_tokens, {"least_chance": 1})), text) == []


def test_only_a_named_memory_brings_in_other_text_and_it_learns_nothing(tmp_path):
    memory, path = Memory(tokenizer=tokenizer_in(tmp_path, "a")), str(tmp_path / "work.memory")
    memory.add(list(range(40)))
    memory.save(path)
    for options, expected in ((None, []), ({"memory": path}, [20, 21, 22, 23])):
        proposer = Proposer(config(anpd=options, tokenizer=str(tmp_path)))
        propose(proposer, list(range(50, 90)))
        assert propose(proposer, list(range(20))) == expected
        assert propose(proposer, list(range(50, 70))) == []

    tokenizer_in(tmp_path / "other", "b")
    with pytest.raises(ValueError, match="another vocabulary"):
        Proposer(config(anpd={"memory": path}, tokenizer=str(tmp_path / "other")))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"draft_tokens": None}, "num_speculative_tokens is None"),
        ({"anpd": "work.memory"}, "Write it like"),
        ({"anpd": {"memroy": "work.memory"}}, "memroy"),
        ({"anpd": {"memory": "absent.memory"}}, "not a file"),
        ({"anpd": {"least_chance": "0.1"}}, "from 0 to 1"),
        ({"enable_prompt_embeds": True}, "enable_prompt_embeds"),
    ],
)
def test_the_proposer_refuses_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        Proposer(config(**settings))


def test_the_draft_model_follows_a_reused_buffer_across_requests():
    buffer, model = np.zeros(2048, np.intc), DraftModel(4)
    ending = [*range(100, 1400), *range(20)]
    for beginning, expected in ((range(30, 60), []), (range(30), [20, 21, 22, 23]), (range(30, 60), [])):
        text = [*beginning, *ending]
        buffer[: len(text)] = text
        draft = model(buffer[: len(text)])
        assert draft.dtype == np.intc and draft.tolist() == expected
    assert model(buffer[:0]).shape == (0,)


@pytest.mark.parametrize("options", [{"draft_tokens": -1}, {"draft_tokens": 2.0}, {"least_chance": 2}])
def test_the_draft_model_refuses_bad_settings(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
        DraftModel(**options)


def test_the_draft_model_refuses_a_batch():
    with pytest.raises(ValueError, match="one text"):
        DraftModel()(np.zeros((1, 5), np.intc))
