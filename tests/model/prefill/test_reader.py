"""What the prompt cache saves reading, and that the answer stays the same."""

import pytest
import torch
import zoo
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from prompting import DOCUMENT, WHOLE, Asker, padded, refusal, words

import anpd
from anpd.model.prefill.reader import Pace
from anpd.model.verify import reuse

HYBRIDS = [name for name in ("lfm2", "qwen3_5_text") if zoo.ZOO[name][0] == "tree"]
FAMILIES = ["llama", "gpt2", "qwen3_moe", "gemma3_text", *HYBRIDS]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_later_turn_reads_only_what_is_new_and_has_the_bits_of_a_miss(name, dtype):
    ask = Asker(zoo.shared(name, dtype))
    assert ask(DOCUMENT, max_new_tokens=7) == 0
    answer = ask.result.sequences[0, 60:].tolist()
    assert ask(DOCUMENT + answer + [5, 6]) == 66 and ask.stats.prompt_tokens == 69
    # A recurrent state cannot be cut inside the answer, so reading goes on from the prompt's last token.
    assert ask(DOCUMENT + answer[:3] + [1, 1]) == (59 if name in HYBRIDS else 63)
    assert ask(DOCUMENT) == 59 and not refusal(ask.stats)
    ask.assert_speculated()


# Each call has rows, and each row cuts an earlier text, with its answer, at some share of its length and adds to it.
rows = st.tuples(st.integers(0, 50), st.sampled_from([0, 0.3, 0.6, 0.9, 0.97, 1, 1]), st.sampled_from([0, 1, 3, 20]))


@pytest.mark.parametrize("name", ["llama", "gemma3_text", *HYBRIDS[-1:]])
@settings(max_examples=8, phases=[Phase.generate])  # Shrinking would take minutes.
@given(st.lists(st.lists(rows, min_size=1, max_size=3), min_size=3, max_size=4), st.sampled_from([0.04, 10, 10]))
def test_prompts_that_share_extend_and_cut_prefixes_get_plain_answers(name, calls, megabytes):
    ask, texts = Asker(zoo.shared(name), anpd.PromptCache(megabytes)), [DOCUMENT]
    for call in [[(0, 1, 0)], *calls]:
        earlier = [texts[which % len(texts)] for which, _, _ in call]
        prompts = [
            text[: int(len(text) * share)] + words(more, len(texts) + row) or [7]
            for row, (text, (_, share, more)) in enumerate(zip(earlier, call))
        ]
        assert ask(*prompts, max_new_tokens=8) <= ask.stats.prompt_tokens - len(prompts)
        assert ask.cache.used_megabytes <= megabytes and "not used" not in str(refusal(ask.stats))
        texts += [prompt + answer for prompt, answer in zip(prompts, ask.answers)]
    ask.assert_speculated()


@pytest.mark.parametrize("name", ["gemma3_text", *HYBRIDS])
@pytest.mark.parametrize(("end_tokens", "least"), [([1], 61), (None, 32)])
def test_it_hits_when_the_template_drops_the_last_turns_reasoning(name, end_tokens, least):
    ask, header, think = Asker(zoo.shared(name)), [1, 40, 41], [42, 43]
    options = {"eos_token_id": end_tokens, "min_new_tokens": 10}
    ask(DOCUMENT + header + think, **options)
    assert ask(DOCUMENT + header + ask.answers[0][5:] + [1, 9, 9] + header + think, **options) >= least


@pytest.mark.parametrize("name", ["llama", "gemma3_text", *HYBRIDS])
def test_prompts_that_share_a_system_prompt_hit_by_the_third(name):
    ask, system = Asker(zoo.shared(name)), DOCUMENT[:13]
    cached = [ask([*system, 60 + number, *words(70, number)], max_new_tokens=2) for number in range(3)]
    assert cached == [0, 0 if name in HYBRIDS else 13, 13]


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "llama4_text", *HYBRIDS])
def test_a_padded_batch_reads_its_common_prefix_once_and_shares_with_single_calls(name):
    ask = Asker(zoo.shared(name))
    batch = DOCUMENT + [61] * 9, [*DOCUMENT, 62], DOCUMENT + [63] * 4
    assert 2 * 60 - 13 <= ask(*batch) <= 2 * 60
    later = [row + answer + [5] for row, answer in zip(batch, ask.answers)]
    assert ask(later[1]) >= (70 if name != "llama4_text" else 61)
    assert ask(later[0], [9, 8, 7], later[2]) >= 2 * 60
    ask.assert_speculated()


@pytest.mark.parametrize("name", ["llama", "gemma3_text", *HYBRIDS[-1:]])
def test_a_row_that_ends_early_leaves_only_its_own_tokens(name):
    ask = Asker(zoo.shared(name))
    batch = DOCUMENT, [*DOCUMENT[:50], 61]
    first, second = zoo.shared(name).generate(**padded(*batch), max_new_tokens=20)[:, 60:].tolist()
    end = next(token for token in second[2:] if token not in first + second[:2])
    assistant = anpd.NGramAssistant(draft_tokens=4, prompt_cache=ask.cache)
    ask.model.generate(**padded(*batch), max_new_tokens=20, eos_token_id=end, assistant=assistant)
    ended = batch[1] + second[: second.index(end) + 1]
    assert 50 <= ask(ended + [0] * 20 + [5]) < len(ended)
    assert ask(batch[0] + first + [5]) == 79


@pytest.mark.parametrize("name", HYBRIDS)
def test_padding_never_reaches_a_recurrent_state(name):
    ask = Asker(zoo.shared(name))
    ask(DOCUMENT)
    assert ask([7], DOCUMENT[:34]) == 32
    assert ask([8], words(34, 0)) == 0


@pytest.mark.parametrize("name", ["llama", "gemma3_text", *HYBRIDS[:1]])
def test_the_padding_of_a_single_row_holds_no_stray_numbers(name, monkeypatch):
    monkeypatch.setenv("ANPD_KERNELS", "torch")  # Our own attention would skip a NaN that the mask hides.
    ask, inputs = Asker(zoo.shared(name)), {name: x[1:] for name, x in padded(DOCUMENT, DOCUMENT[:4]).items()}
    torch.use_deterministic_algorithms(True)  # torch then fills each new empty tensor with NaN.
    try:
        assert [ask([0], **inputs), ask([0], **inputs)] == [0, 3]
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", ["llama", *HYBRIDS[:1]])
def test_a_batch_reads_its_common_prefix_once_even_if_the_cache_has_no_room_for_it(name):
    assert Asker(zoo.shared(name), anpd.PromptCache(0.001))([*DOCUMENT, 61], [*DOCUMENT, 62]) == 60


def test_several_samples_read_their_prompt_once():
    ask = Asker(zoo.shared())
    assert ask(DOCUMENT, do_sample=True, num_return_sequences=3) == 2 * 60
    assert ask.stats.prompt_tokens == 3 * 60


@pytest.mark.parametrize("name", ["llama", "gemma3_text", *HYBRIDS[-1:]])
def test_the_returned_kv_cache_is_the_usual_one_and_the_callers_own(name):
    ask = Asker(zoo.shared(name))
    for _ in range(2):
        ask(DOCUMENT)
        zoo.assert_same_cache(cache := zoo.cache_of(ask.result), zoo.cache_of(ask.plain), 2e-3)
        for layer in cache.layers:
            for tensor in (getattr(layer, "keys", None), *getattr(layer, "recurrent_states", {}).values()):
                tensor is None or tensor.fill_(torch.nan)
    assert ask(DOCUMENT + ask.answers[0] + [5]) == 69


@pytest.mark.parametrize(("name", "dtype"), [("llama", torch.float64), ("bloom", torch.float32)])
def test_off_our_kernels_a_hit_agrees_up_to_rounding(name, dtype):
    ask = Asker(zoo.shared(name, dtype))
    ask(DOCUMENT)
    assert ask(DOCUMENT + ask.answers[0] + [5]) == 69
    ask.assert_speculated()


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_long_chunks_grow_and_have_the_bits_of_a_prompt_that_is_read_whole(name, monkeypatch):
    monkeypatch.setattr(reuse, "CPU", Pace(least=70, most=140, overhead=4))
    ask, progress = Asker(zoo.shared(name, max_position_embeddings=600)), Progress()
    ask(words(500, 0), streamer=progress)
    assert [read for read, _ in progress.seen[:6]] == [0, 70, 210, 350, 490, 500]


class Progress:
    def __init__(self, stop_at=None):
        self.seen, self.stop_at = [], stop_at

    def put_progress(self, read, total):
        self.seen.append((read, total))
        if read == self.stop_at:
            raise KeyboardInterrupt

    def put(self, ids):
        pass

    def end(self):
        pass


@pytest.mark.parametrize("name", ["llama", "gemma3_text", *HYBRIDS])
def test_an_interrupted_prefill_keeps_what_it_had_read(name):
    ask, prompt = Asker(zoo.shared(name)), words(150, 0)
    with pytest.raises(KeyboardInterrupt):
        assistant = anpd.NGramAssistant(prompt_cache=ask.cache)
        ask.model.generate(**padded(prompt), max_new_tokens=5, assistant=assistant, streamer=Progress(stop_at=48))
    assert ask(prompt) == 48


@pytest.mark.parametrize(("name", "steps"), [("llama", [0, 16, 32, 48, 60]), ("bloom", [0, 60])])
def test_without_a_cache_progress_comes_in_chunks_only_where_they_change_no_bit(name, steps):
    model, progress, assistant = zoo.shared(name), Progress(), anpd.NGramAssistant(draft_tokens=3)
    options = padded(DOCUMENT) | WHOLE | {"max_new_tokens": 4, "assistant": assistant}
    chunked, whole = model.generate(**options, streamer=progress), model.generate(**options)
    assert progress.seen == [(read, 60) for read in steps] and not refusal(assistant.stats)
    assert torch.equal(torch.stack(chunked.logits), torch.stack(whole.logits))
