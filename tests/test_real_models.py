import numpy as np
import pytest
import torch
import zoo
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    AutoTokenizer,
)

from anpd import DraftModelAssistant, NGramAssistant

pytestmark = pytest.mark.weights
STORY = "The old bridge was closed in March. The new bridge, which is wider than the old bridge, opened in May."


def check(model, inputs, **options):
    options, assistant = {"max_new_tokens": 40, "do_sample": False} | options, NGramAssistant(draft_tokens=11)
    torch.manual_seed(0)
    plain = model.generate(**inputs, **options)
    torch.manual_seed(0)
    zoo.assert_same(model.generate(**inputs, **options, assistant=assistant), plain)
    zoo.assert_speculated(assistant.stats)
    return assistant.stats


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 0.7}], ids=["greedy", "sampled"])
def test_smollm2(options):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    turns = [{"role": "user", "content": f"Copy this text, with June in place of May: {STORY}"}]
    inputs = AutoTokenizer.from_pretrained(name).apply_chat_template(
        turns, add_generation_prompt=True, return_tensors="pt"
    )
    stats = check(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), inputs, **options)
    assert stats.mode == "tree" and stats.tokens_per_pass > 1.5


def test_gpt2():
    name = "openai-community/gpt2"
    inputs = AutoTokenizer.from_pretrained(name)(STORY, return_tensors="pt")
    assert check(AutoModelForCausalLM.from_pretrained(name), inputs).mode == "tree"


def test_flan_t5():
    name = "google/flan-t5-small"
    inputs = AutoTokenizer.from_pretrained(name)(f"Correct the grammar: {STORY}", return_tensors="pt")
    assert check(AutoModelForSeq2SeqLM.from_pretrained(name), inputs).tokens_per_pass > 2


def test_whisper():
    name = "openai/whisper-tiny"
    seconds = np.arange(5 * 16_000) / 16_000
    beeps = np.sin(2 * np.pi * 440 * seconds) * (seconds % 0.5 < 0.2)
    inputs = AutoProcessor.from_pretrained(name)(beeps, sampling_rate=16_000, return_tensors="pt")
    check(AutoModelForSpeechSeq2Seq.from_pretrained(name), inputs, language="en", min_new_tokens=40)


def test_gpt2_drafts_for_smollm2():
    names = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
    model, small = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in names)
    tokenizer, theirs = map(AutoTokenizer.from_pretrained, names)
    inputs = tokenizer("At the café by the old bridge,", return_tensors="pt")
    assistant = DraftModelAssistant(small, draft_tokenizer=theirs, tokenizer=tokenizer, draft_tokens=5, ngrams=False)
    assert zoo.check(model, assistant, inputs, max_new_tokens=24).tokens_per_pass > 1.4
    with pytest.raises(ValueError, match="another vocabulary"):
        model.generate(**inputs, max_new_tokens=4, assistant=DraftModelAssistant(small))
