"""GGUF files: their types, their parts, their vocabularies, and files that are not what they should be."""

import json
import random
import shutil

import gguf
import gguf_files
import huggingface_hub
import numpy as np
import pytest
import torch
import zoo
from gguf import GGMLQuantizationType as Type
from gguf_files import FOLDER, IDS, LOGITS, rewritten

import anpd
from anpd import NGramAssistant
from anpd.errors import LoadError
from anpd.kernels.launch import KINDS
from anpd.kernels.lowbit.formats import IN_FILES
from anpd.loading.source import Source
from anpd.model.packed import PackedTensor


def test_every_type_that_llama_quantize_wrote_keeps_its_numbers():
    model, seen = gguf_files.shared("every-type", dtype=torch.float32), set()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(gguf_files.path("every-type")).tensors}
    for name, weight in model.named_parameters():
        tensor = stored[names.get_name(name, [".weight"])]
        exact = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:
            exact = exact.unflatten(0, (-1, 8, 2)).transpose(1, 2).flatten(0, 2)
        assert torch.equal(weight.float(), exact), name
        seen.add(weight.format if type(weight) is PackedTensor else tensor.tensor_type.name)
    assert seen == {*IN_FILES, "F32", "F16", "Q3_K"}


def test_a_mixture_of_types_is_replayed_and_names_the_type_that_was_expanded(tmp_path):
    model = gguf_files.shared("every-type", dtype=torch.float32)
    options = zoo.prompt() | {"max_new_tokens": 30, "return_dict_in_generate": True, "output_logits": True}
    steps = model.generate(**options, assistant=NGramAssistant(draft_tokens=0))
    assistant = zoo.oracle(steps.sequences[:, 24:])
    zoo.assert_same(model.generate(**options, assistant=assistant), steps, tolerance=0)
    zoo.assert_speculated(assistant.stats)
    assert assistant.stats.backend == "replay" and "Q3_K" in assistant.stats.slowed_by[0]
    dense = anpd.load_model(rewritten("every-type", tmp_path, matrices=Type.F32), dtype=torch.float32)
    with torch.no_grad():
        ours, exact = (x(IDS).logits[0].log_softmax(-1) for x in (model, dense))
    assert (exact.exp() * (exact - ours)).sum(-1).mean() < 0.01


@pytest.mark.parametrize(("kind", "dtype"), [(Type.F16, torch.float16), (Type.BF16, torch.bfloat16)])
def test_a_file_that_is_not_quantised_gives_an_ordinary_model_or_is_rounded(kind, dtype, tmp_path):
    path = rewritten("llama", tmp_path, matrices=kind)
    model = anpd.load_model(path)
    assert model.dtype in (torch.bfloat16, dtype) and model.dtype in KINDS
    assert torch.equal(model.lm_head.weight.float(), gguf_files.shared("llama").lm_head.weight.float())
    model.save_pretrained(tmp_path / "saved")
    rounded = anpd.load_model(path, bits=8, dtype="float32")
    assert rounded.lm_head.weight.format.name == "R8"
    assert (rounded(IDS).logits[0, -8:, :16] - LOGITS["llama"][8:]).abs().median() < 0.05 * LOGITS["llama"].std()


def test_the_file_may_go_once_it_is_loaded(tmp_path):
    path = rewritten("llama", tmp_path, matrices=Type.BF16)
    model = anpd.load_model(path)
    before = model(IDS).logits
    path.write_bytes(b"")
    assert torch.equal(model(IDS).logits, before)


def test_any_part_or_their_folder_names_the_whole(tmp_path):
    first, second = (shutil.copy(part, tmp_path) for part in sorted(FOLDER.glob("llama-parts*")))
    wanted = gguf_files.shared("llama-parts")(IDS).logits
    assert all(torch.equal(anpd.load_model(source)(IDS).logits, wanted) for source in (second, tmp_path))
    shutil.move(second, tmp_path / "renamed.gguf")
    with pytest.raises(FileNotFoundError, match=r"00002-of-00002\.gguf is missing\. Put all 2 parts"):
        anpd.load_model(first)
    with pytest.raises(LoadError, match="belongs to a model of 2 parts"):
        anpd.load_model(tmp_path / "renamed.gguf")
    with pytest.raises(LoadError, match=r"Choose one with gguf_file=.*00001-of-00002\.gguf, renamed\.gguf"):
        anpd.load_model(tmp_path)


def test_a_repository_gives_every_part(tmp_path):
    """The Hub's client finds these files in its cache."""
    root, commit = tmp_path / "models--someone--tiny", "0" * 40
    for folder in ("refs", f"snapshots/{commit}/Q8_0"):
        (root / folder).mkdir(parents=True)
    (root / "refs/main").write_text(commit)
    for part in FOLDER.glob("llama-parts*"):
        shutil.copy(part, root / f"snapshots/{commit}/Q8_0")
    options = {"gguf_file": f"Q8_0/{gguf_files.path('llama-parts').name}", "cache_dir": tmp_path}
    model = anpd.load_model("someone/tiny", **options, local_files_only=True)
    assert torch.equal(model(IDS).logits, gguf_files.shared("llama-parts")(IDS).logits)
    assert anpd.load_tokenizer("someone/tiny", **options, local_files_only=True).chat_template


def test_a_wrong_name_in_a_repository_lists_the_right_ones(monkeypatch):
    def download(*_, **__):
        raise huggingface_hub.errors.EntryNotFoundError("404")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: ["a.gguf", "mmproj-a.gguf", "README.md"])
    with pytest.raises(FileNotFoundError, match=r"--gguf-file: a\.gguf\.$"):
        anpd.load_model("someone/tiny", gguf_file="b.gguf")


@pytest.mark.parametrize("name", ["llama", "mistral"], ids=["byte-level", "SentencePiece"])
def test_the_tokenizer_is_the_originals(name):
    tokenizer = anpd.load_tokenizer(gguf_files.path(name))
    for text, ids in json.loads((FOLDER / "token_ids.json").read_text())[name].items():
        assert tokenizer(text).input_ids == ids
        assert tokenizer.decode(ids).removeprefix("<s>").removeprefix(" " * (name == "mistral")) == text
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "the"}], add_generation_prompt=True).input_ids
    assert tokenizer.decode(chat, skip_special_tokens=True) == "the"
    assert tokenizer.convert_ids_to_tokens(chat[-2:]) == ["<|end|>", "<|assistant|>"]
    ends = anpd.load_model(gguf_files.path(name)).generation_config.eos_token_id
    assert tokenizer.convert_ids_to_tokens(ends) == ["</s>", "<|end|>"]


OFF_AND_PENALTY = {"temp": 0.0, "top_k": -1, "penalty_repeat": 1.1}


def test_the_files_sampling_settings_apply_only_when_sampling(tmp_path):
    path = rewritten("llama", tmp_path, {"general.sampling.temp": 0.6, "general.sampling.top_k": 1})
    model, options = anpd.load_model(path, dtype="float32"), zoo.prompt() | {"max_new_tokens": 9}
    assert (model.generation_config.temperature, model.generation_config.do_sample or False) == (0.6, False)
    assert torch.equal(model.generate(**options), model.generate(**options, do_sample=True))
    path = rewritten("llama", tmp_path, {f"general.sampling.{key}": x for key, x in OFF_AND_PENALTY.items()})
    model = anpd.load_model(path)
    assert model.generation_config.repetition_penalty == 1.1 and model.generation_config.top_k == 0
    assert model.generate(**options, do_sample=True).shape[1] > 24


def test_a_large_vocabulary_needs_no_hub_and_an_end_token_of_the_wrong_type_is_mended(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    settings = Source(gguf_files.path("llama")).file.settings
    tokens = settings["tokenizer.ggml.tokens"] + [f"[PAD{i}]" for i in range(100_000)]
    changes = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": [1] * len(tokens)}
    path = rewritten("llama", tmp_path, changes)
    assert anpd.load_tokenizer(path)("<|end|>").input_ids == [end := tokens.index("<|end|>")]
    assert end in anpd.load_model(path).generation_config.eos_token_id


def test_a_file_loads_in_inference_mode_and_can_be_shared_between_processes():
    with torch.inference_mode():
        model = anpd.load_model(gguf_files.path("llama"))
    assert torch.equal(model.share_memory()(IDS).logits, gguf_files.shared("llama")(IDS).logits)


@pytest.mark.parametrize(("name", "words"), [("./nothing", "no model at"), ("someone/tiny:Q4_K_M", "--gguf-file")])
def test_a_wrong_name_has_a_cure(name, words):
    with pytest.raises(LoadError, match=words):
        anpd.load_model(name, local_files_only=True)


ONES = np.ones(32, np.float32)


@pytest.mark.parametrize(("settings", "tensors", "words"), [
    ({"general.architecture": "mamba"}, {}, "the architecture 'mamba'.*bits=4"),
    ({"general.architecture": "\x1b[2J"}, {}, r"the architecture '\\x1b"),
    ({"general.type": "adapter"}, {}, "is a LoRA adapter"),
    ({"general.architecture": "clip"}, {}, "projector, and not a language model"),
    ({"llama.block_count": None}, {}, "no setting llama.block_count"),
    ({"llama.block_count": 10**9}, {}, "the last of its 1000000000 layers"),
    ({"llama.feed_forward_length": 10**9}, {}, "has the shape"),
    ({"llama.attention.head_count": 0}, {}, "settings do not make a model"),
    ({"llama.attention.causal": False}, {}, "writes no text"),
    ({"llama.pooling_type": 3}, {}, "writes no text"),
    ({"llama.rope.scaling.type": "new"}, {}, "rope scaling of the type 'new'"),
    ({}, {"rope_freqs.weight": np.arange(8, 0, -1, np.float32)}, "not of Llama 3's form"),
    ({}, {"blk.1.ffn_up.weight": None}, "lacks the tensor blk.1.ffn_up.weight"),
    ({}, {"blk.0.attn_q_norm.weight": ONES}, "has the tensor 'blk.0.attn_q_norm.weight'"),
    ({}, {"output_norm.weight": ONES * np.nan}, "not numbers"),
    ({}, {"output_norm.weight": ONES * 0}, "all zeros"),
])  # fmt: skip
def test_a_file_that_would_be_misread_is_refused(settings, tensors, words, tmp_path):
    with pytest.raises(LoadError, match=words):
        anpd.load_model(rewritten("llama", tmp_path, settings, tensors))


def test_an_unknown_way_of_splitting_text_is_refused(tmp_path):
    with pytest.raises(LoadError, match="splitting rule 'new'"):
        anpd.load_tokenizer(rewritten("llama", tmp_path, {"tokenizer.ggml.pre": "new"}))


@pytest.mark.parametrize(("content", "words"), [
    (b"", "not a GGUF file"), (b"<!DOCTYPE html>", "not a GGUF file"),
    (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"), (b"GGUF\x09\0\0\0" + bytes(99), "version 9"),
])  # fmt: skip
def test_a_file_of_another_kind_is_refused(content, words, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(LoadError, match=words):
        anpd.load_model(path)


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    whole, path = gguf_files.path("llama").read_bytes(), tmp_path / "cut.gguf"
    for size in (*range(4, 60, 5), *range(60, len(whole), 997), len(whole) - 33):
        path.write_bytes(whole[:size])
        with pytest.raises(LoadError, match=r"ends early.*Download it again"):
            anpd.load_model(path)


def test_a_damaged_header_gives_our_error_or_a_model(tmp_path):
    whole, path, chance, refused = gguf_files.path("qwen3").read_bytes(), tmp_path / "bad.gguf", random.Random(0), 0
    end = gguf.GGUFReader(gguf_files.path("qwen3")).data_offset
    for _ in range(100):
        at = chance.choice([chance.randrange(1200), chance.randrange(end - 1500, end)])
        path.write_bytes(whole[:at] + bytes([chance.choice([0, 1, 127, 255])]) + whole[at + 1 :])
        try:
            anpd.load_tokenizer(path), anpd.load_model(path)
        except LoadError:
            refused += 1
    assert refused > 40


def test_a_scale_that_is_not_a_number_is_refused(tmp_path):
    reader = gguf.GGUFReader(path := shutil.copy(gguf_files.path("llama"), tmp_path), "r+")
    next(tensor for tensor in reader.tensors if "ffn_down" in tensor.name).data[3, :2] = 255
    reader.data.flush()
    with pytest.raises(LoadError, match=r"ffn_down\.weight has scales that are not numbers"):
        anpd.load_model(path)


@pytest.mark.parametrize(("options", "words"), [
    ({"bits": 4}, "quantised already"), ({"bits": 5}, "Give 4, 6 or 8"), ({"bits": "4"}, "Give 4, 6 or 8"),
    ({"device": "cuda"}, "only on the CPU"), ({"device_map": {"": 0}}, "only on the CPU"),
    ({"dtype": torch.int8}, "Give torch.float32"), ({"gguf_file": "a.gguf"}, "nothing to choose from"),
    ({"generation_config": 1}, "takes no generation_config"),
])  # fmt: skip
def test_a_wrong_argument_names_its_cure(options, words):
    with pytest.raises(ValueError, match=words):
        anpd.load_model(gguf_files.path("llama"), **options)
