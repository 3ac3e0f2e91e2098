"""Models with packed weights, from `bits=` or from a file, in all that users do with a model."""

import copy
import io

import gguf_files
import peft
import pytest
import torch
import transformers
import zoo
from gguf_files import IDS
from safetensors.torch import save_file

import anpd
from anpd import DraftModelAssistant, LayerSkipAssistant, MedusaAssistant, NGramAssistant, QuantizedAssistant, hook
from anpd.medusa import checkpoint, training
from anpd.model.packed import PackedTensor

LOGITS = {"max_new_tokens": 40, "return_dict_in_generate": True, "output_logits": True}
WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}


def rounded(folder, name="llama", bits=4, dtype=torch.float32, **changes):
    original = zoo.build(name, dtype, **changes)
    original.save_pretrained(folder)
    return anpd.load_model(folder, bits), original


def steps_of(model, inputs=None, **options):
    return model.generate(**inputs or zoo.prompt(), **LOGITS | options, assistant=NGramAssistant(draft_tokens=0))


def assert_same_bits(model, assistant, inputs=None, **options):
    torch.manual_seed(0)
    steps = steps_of(model, inputs, **options)
    torch.manual_seed(0)
    zoo.assert_same(model.generate(**inputs or zoo.prompt(), **LOGITS | options, assistant=assistant), steps, 0)
    zoo.assert_speculated(assistant.stats)
    assert (assistant.stats.backend, assistant.stats.slowed_by) == ("replay", ())


@pytest.mark.parametrize(("name", "changes"), [
    ("llama", WIDE | {"intermediate_size": 77}), ("gpt2", {}), ("gemma3_text", WIDE), ("gpt_oss", WIDE),
    ("qwen3_moe", WIDE | {"moe_intermediate_size": 40}), ("whisper", {}),
])  # fmt: skip
def test_any_checkpoint_is_rounded_while_it_loads(name, changes, tmp_path):
    model, original = rounded(tmp_path, name, 8, **changes)
    packed = {key: weight for key, weight in model.named_parameters() if type(weight) is PackedTensor}
    assert sum(weight.numel() for weight in packed.values()) > 0.6 * model.num_parameters()
    saved = type(original).from_pretrained(tmp_path)
    for key, weight in packed.items():
        assert (weight - saved.get_parameter(key)).norm() < 0.01 * weight.norm()
    inputs = zoo.inputs_for(model)
    steps = steps_of(model, inputs)
    assistant = zoo.oracle(zoo.new_tokens(model, inputs, steps))
    zoo.assert_same(model.generate(**inputs, **LOGITS, assistant=assistant), steps, 0)
    zoo.assert_speculated(assistant.stats)
    zoo.assert_backend(model, assistant.stats)


def test_more_bits_err_less_and_tied_weights_stay_one(tmp_path):
    original, errors = transformers.LlamaForCausalLM(zoo.build(**WIDE, tie_word_embeddings=True).config), []
    original.save_pretrained(tmp_path)
    for bits in (4, 6, 8):
        model = anpd.load_model(tmp_path, bits=bits)
        assert model.lm_head.weight.panels is model.get_input_embeddings().weight.panels
        assert model.model.layers[0].mlp.up_proj.weight.panels.nbytes == 64 * 96 * (bits + 0.5) / 8
        errors.append((model(**zoo.prompt()).logits - original(**zoo.prompt()).logits).norm())
    assert errors[0] > 2 * errors[1] > 3 * errors[2]


def test_a_checkpoint_with_no_bits_is_loaded_as_it_is_and_enabled(tmp_path):
    model, original = rounded(tmp_path, bits=None)
    assert torch.equal(model.lm_head.weight, original.lm_head.weight)
    assert torch.equal(*(x.generate(**zoo.prompt(), max_new_tokens=30) for x in (model, original)))
    assert hook.ENABLED[model].stats.drafted


@pytest.mark.parametrize("name", ["t5", "bloom", "llama4_text", "hooked"])
def test_a_model_that_cannot_be_replayed_decodes_plainly_and_says_why(name, tmp_path):
    model, assistant = rounded(tmp_path, name.replace("hooked", "llama"), 8)[0], NGramAssistant(trust_hooks=True)
    if name == "hooked":
        model.lm_head.register_forward_hook(lambda *_: None)
    steps = model.generate(**zoo.prompt(), **LOGITS, assistant=NGramAssistant(draft_tokens=0, trust_hooks=True))
    zoo.assert_same(model.generate(**zoo.prompt(), **LOGITS, assistant=assistant), steps, 0)
    assert not assistant.stats.drafted and "drafts only in replayed trees" in assistant.stats.reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 0.3}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("lengths", [(24,), (150, 9)], ids=["one", "batch"])
def test_every_number_of_drafted_tokens_gives_the_same_bits(dtype, options, lengths):
    model, inputs = gguf_files.shared("llama", dtype=dtype), zoo.prompt(lengths)
    torch.manual_seed(0)
    answers = steps_of(model, inputs, **options).sequences[:, max(lengths) :]
    for count in (3, 40):
        assert_same_bits(model, zoo.oracle(answers, count), inputs, **options)


@pytest.mark.parametrize("kind", ["n-grams", "copy", "draft model", "layer skip", "Medusa"])
def test_every_assistant_gives_the_same_bits(kind, tmp_path):
    model, original = rounded(tmp_path, bits=8, **WIDE, num_hidden_layers=4)
    options = {"draft_tokens": 6}
    if kind == "Medusa":
        checkpoint.save(training.untrained(2, original.lm_head.weight.detach(), "tiny"), tmp_path / "heads")
    assistant = {
        "n-grams": lambda: NGramAssistant(**options),
        "copy": lambda: QuantizedAssistant(**options),
        "draft model": lambda: DraftModelAssistant(anpd.load_model(tmp_path, 4), **options),
        "layer skip": lambda: LayerSkipAssistant(**options),
        "Medusa": lambda: MedusaAssistant(tmp_path / "heads", **options),
    }[kind]()
    assert_same_bits(model, assistant)


def test_a_copy_of_a_four_bit_model_is_not_made_and_the_stats_say_so(tmp_path):
    assistant = QuantizedAssistant()
    rounded(tmp_path, **WIDE)[0].generate(**zoo.prompt(), max_new_tokens=9, assistant=assistant)
    assert "quantised already" in str(assistant.stats)


def test_the_prompt_cache_gives_the_same_bits():
    model, assistant = gguf_files.shared("llama"), NGramAssistant(prompt_cache=True)
    inputs = zoo.prompt((80,))
    model.generate(inputs["input_ids"][:, :70], max_new_tokens=2, assistant=assistant)
    zoo.assert_same(model.generate(**inputs, **LOGITS, assistant=assistant), steps_of(model, inputs), 0)
    assert assistant.stats.cached_tokens >= 64


def test_plain_generate_and_beams_agree_up_to_rounding():
    model = gguf_files.shared("llama", dtype=torch.float32)
    plain = model.generate(**zoo.prompt(), **LOGITS, assistant=None)
    torch.testing.assert_close(plain.logits[0], steps_of(model).logits[0], atol=0.05, rtol=0)
    assert model.generate(**zoo.prompt(), max_new_tokens=5, num_beams=2).shape == (1, 29)


def test_a_pipeline_chats():
    path, chat = gguf_files.path("llama"), [{"role": "user", "content": "the cat"}]
    model, tokenizer = gguf_files.shared("llama"), anpd.load_tokenizer(path)
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = pipe(chat, max_new_tokens=40, do_sample=False)[0]["generated_text"][-1]["content"]
    assert answer == tokenizer.decode(steps_of(model, inputs).sequences[0, -40:], skip_special_tokens=True)


def test_casts_and_copies_leave_the_weights_alone():
    model = gguf_files.load("qwen3moe", dtype=torch.float32)
    packed = {key: weight.dequantize() for key, weight in model.named_parameters() if type(weight) is PackedTensor}
    model = model.half().to("cpu", torch.bfloat16)
    assert model(IDS).logits.dtype is model.dtype is torch.bfloat16
    torch.save(model.float().state_dict(), file := io.BytesIO())
    file.seek(0)
    for state in (model.state_dict(), copy.deepcopy(model).state_dict(), torch.load(file, weights_only=False)):
        assert all(
            type(state[key]) is PackedTensor and torch.equal(state[key].dequantize(), packed[key]) for key in packed
        )


@pytest.mark.parametrize(("change", "words"), [
    (lambda model, _: model.to("meta"), "only on the CPU"),
    (lambda model, _: model.lm_head.weight.data.mul_(2), "cannot be changed"),
    (lambda model, _: model.lm_head.weight.data[0].zero_(), "cannot be changed"),
    (lambda model, _: model.lm_head.weight.data[:, 3:].zero_(), "cannot be changed"),
    (lambda model, _: model.lm_head.weight.__setitem__(0, 0), "cannot be changed"),
    (lambda model, _: model.load_state_dict({"lm_head.weight": torch.ones(320, 32)}, False), "cannot be changed"),
    (lambda model, folder: model.save_pretrained(folder), "cannot be saved.*load that again"),
    (lambda model, _: model(torch.tensor([[320]])), "out of range"),
    (lambda model, _: copy.deepcopy(model).requires_grad_()(IDS), "cannot be trained"),
    (lambda model, folder: save_file({"head": model.lm_head.weight}, folder / "file"), "save_embedding_layers=False"),
])  # fmt: skip
def test_what_cannot_work_is_refused_and_the_model_stays_usable(change, words, tmp_path):
    model = gguf_files.load("llama")
    before = model(IDS).logits
    with pytest.raises((ValueError, RuntimeError, IndexError), match=words):
        change(model, tmp_path)
    assert torch.equal(model(IDS).logits, before) and not any(tmp_path.iterdir())


def test_an_adapter_is_trained_saved_and_drafted_for_but_not_merged(tmp_path):
    def base():
        return gguf_files.load("llama", dtype=torch.float32)

    torch.manual_seed(0)
    model = peft.get_peft_model(base(), peft.LoraConfig(target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM"))
    optimizer, losses = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 0.02), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    model.eval().save_pretrained(tmp_path)
    wanted = model(IDS).logits
    assert torch.equal(peft.PeftModel.from_pretrained(base(), tmp_path)(IDS).logits, wanted)
    assert_same_bits(model, zoo.oracle(steps_of(model).sequences[:, 24:]))
    with pytest.raises(RuntimeError, match="Keep an adapter unmerged"):
        model.merge_and_unload()
    assert torch.equal(model(IDS).logits, wanted)


def test_without_our_kernels_the_model_runs_and_says_why_it_is_slow(monkeypatch, caplog):
    model, assistant = gguf_files.load("llama", dtype=torch.float32), NGramAssistant()
    wanted = steps_of(model).logits[0]
    monkeypatch.setenv("ANPD_KERNELS", "torch")
    found = model.generate(**zoo.prompt(), **LOGITS, assistant=assistant).logits[0]
    torch.testing.assert_close(found, wanted, atol=0.1, rtol=0)
    assert "ANPD_KERNELS" in assistant.stats.slowed_by[0] and "expanded for every product" in caplog.text
