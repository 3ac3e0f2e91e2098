import copy
import itertools
from collections import Counter

import pytest
import torch
import transformers
import zoo
from hypothesis import given
from hypothesis import strategies as st

from anpd import DraftModelAssistant
from anpd.decode.accept import Proposal, after_proposal

weights = st.lists(st.integers(0, 5), min_size=1, max_size=6).filter(any)


@given(p=weights, q=weights)
def test_over_all_proposals_the_rule_gives_the_target_and_accepts_all_that_can_be(p, q):
    p, q = (torch.tensor(side, dtype=torch.float64) / sum(side) for side in (p, q))
    outcomes = {token: after_proposal(p, Proposal(token, q)) for token in range(len(q)) if q[token]}
    torch.testing.assert_close(sum(q[token] * outcome for token, outcome in outcomes.items()), p)
    accepted = sum(q[token] * outcome[token] for token, outcome in outcomes.items() if token < len(p))
    assert float(accepted) == pytest.approx(float(sum(map(min, p, q))))


def every_outcome(monkeypatch, generate):
    """The exact distribution of what `generate` returns: it is run once for each way that its draws can fall."""
    found, waiting = Counter(), [[]]
    while waiting:
        script, made, chance = waiting.pop(), [], [1.0]

        def draw(chances, num_samples, generator=None, script=script, made=made, chance=chance):
            for row in chances.reshape(-1, chances.shape[-1]):
                if len(made) == len(script):
                    first, *others = (row > 1e-6).nonzero()[:, 0].tolist()
                    waiting.extend([*made, other] for other in others)
                    script.append(first)
                made.append(script[len(made)])
                chance[0] *= float(row[made[-1]] / row.sum())
            return torch.tensor(made[-chances[..., 0].numel() :]).view(*chances.shape[:-1], 1)

        monkeypatch.setattr(torch, "multinomial", draw)
        result = generate()
        found[tuple(result.flatten().tolist())] += chance[0]
    return found


@pytest.mark.parametrize(("draft_tokens", "ngrams"), [(2, False), ("auto", True)])
def test_end_to_end_the_exact_distribution_is_the_targets(draft_tokens, ngrams, monkeypatch):
    model = zoo.shared("llama")
    small = zoo.blurred(model, 0.05)
    monkeypatch.setattr("anpd.drafters.draft_model._weights", lambda which: 1 if which is small else 100)
    assistant, counts = DraftModelAssistant(small, draft_tokens=draft_tokens, ngrams=ngrams), Counter()
    call = zoo.prompt((10,)) | {"max_new_tokens": 4, "do_sample": True, "top_k": 2, "temperature": 1.5}

    def assisted():
        result = model.generate(**call, assistant=assistant)
        counts.update(accepted=assistant.stats.accepted, drafted=assistant.stats.drafted)
        return result

    wanted = every_outcome(monkeypatch, lambda: model.generate(**call))
    assert every_outcome(monkeypatch, assisted) == pytest.approx(wanted, abs=1e-5)
    assert len(wanted) == 16 and 0 < counts["accepted"] < counts["drafted"]


@pytest.mark.parametrize("lengths", [(24,), (24, 9)], ids=["one", "batch"])
def test_a_perfect_draft_model_is_always_accepted_when_sampling(lengths):
    model = zoo.shared("llama")
    assistant = DraftModelAssistant(copy.deepcopy(model), draft_tokens=3, ngrams=False)
    torch.manual_seed(0)
    model.generate(**zoo.prompt(lengths), max_new_tokens=40, do_sample=True, top_p=0.9, top_k=9, assistant=assistant)
    assert assistant.stats.accepted == assistant.stats.drafted > 20


@pytest.mark.parametrize("name", ["gemma3_text", "bloom", "lfm2", "qwen3_5_text", "mamba", "jamba", "t5"])
def test_a_model_that_drafts_for_itself_is_never_wrong(name):
    model = zoo.shared(name)
    assistant = DraftModelAssistant(model, draft_tokens=4)
    model.generate(**zoo.prompt((9, 9)), max_new_tokens=26, do_sample=True, top_k=1, assistant=assistant)
    # A chain ends at a pad token, and then the other row's does too.
    assert zoo.ZOO[name][0] == "plain" or assistant.stats.accepted >= 0.9 * assistant.stats.drafted > 30


def test_sampled_drafts_repeat_under_a_seed_whatever_the_clock_says(monkeypatch):
    model = zoo.shared("llama")
    small = zoo.blurred(model)
    monkeypatch.setattr("anpd.drafters.draft_model._weights", lambda which: 1 if which is small else 100)
    assistant, runs = DraftModelAssistant(small), []
    for ticks in (itertools.count(), (n**3 for n in itertools.count())):
        monkeypatch.setattr("time.perf_counter", ticks.__next__)
        torch.manual_seed(0)
        runs.append(model.generate(**zoo.prompt(), max_new_tokens=60, do_sample=True, assistant=assistant).tolist())
    assert runs[0] == runs[1]
    zoo.assert_speculated(assistant.stats)


@pytest.mark.parametrize("padded", ["draft", "main"])
@pytest.mark.parametrize("do_sample", [False, True])
def test_either_vocabulary_may_be_padded(padded, do_sample):
    model = zoo.build()
    small = zoo.blurred(model)
    torch.manual_seed(0)
    (small if padded == "draft" else model).resize_token_embeddings(80, mean_resizing=False)
    assistant = DraftModelAssistant(small, draft_tokens=4, ngrams=False)
    if do_sample:
        ids = model.generate(**zoo.prompt(), max_new_tokens=60, do_sample=True, top_k=0, assistant=assistant)
        assert ids.max() < model.config.vocab_size
        zoo.assert_speculated(assistant.stats)
    else:
        zoo.check(model, assistant)


def reversed_copy(model):
    """It speaks `zoo.tokenizer(reverse=True)`."""
    other, order = zoo.blurred(model), [0, 1, *range(zoo.VOCABULARY - 1, 1, -1)]
    for layer in (other.get_input_embeddings(), other.get_output_embeddings()):
        layer.weight.data = layer.weight.data[order]
    return other


@pytest.mark.parametrize("name", ["llama", "bloom"])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 0.3}], ids=["greedy", "sampled"])
def test_another_family_drafts_through_text(name, options):
    model = zoo.shared(name)
    tokenizers = {"tokenizer": zoo.tokenizer(), "draft_tokenizer": zoo.tokenizer(reverse=True)}
    inputs = {"input_ids": torch.cat((torch.tensor([[1]]), zoo.prompt()["input_ids"]), dim=1)}
    assistant = DraftModelAssistant(reversed_copy(model), draft_tokens=4, ngrams=False, **tokenizers)
    assert zoo.check(model, assistant, inputs, suppress_tokens=[0, 1], **options).tokens_per_pass > 1.5


def test_a_vocabulary_that_differs_is_a_clear_error(tmp_path):
    model, call = zoo.shared("llama"), zoo.prompt() | {"max_new_tokens": 4}
    with pytest.raises(ValueError, match=r"another vocabulary \(999 tokens\).*\(64\).*draft_tokenizer="):
        model.generate(**call, assistant=DraftModelAssistant(zoo.build(vocab_size=999)))
    with pytest.raises(ValueError, match="Pass tokenizer="):
        model.generate(**call, assistant=DraftModelAssistant(model, draft_tokenizer=zoo.tokenizer()))
    model.save_pretrained(tmp_path), zoo.tokenizer(reverse=True).save_pretrained(tmp_path)
    same_size = DraftModelAssistant(type(model).from_pretrained(tmp_path), tokenizer=zoo.tokenizer())
    with pytest.raises(ValueError, match="another vocabulary"):
        model.generate(**call, assistant=same_size)
    same_size.draft_tokenizer = zoo.tokenizer()
    with pytest.raises(ValueError, match="not the tokenizer of"):
        model.generate(**call, assistant=same_size)
    with pytest.raises(TypeError, match="loaded model"):
        DraftModelAssistant("gpt2")


def test_a_draft_model_with_few_positions_goes_on_with_the_latest_text():
    model, small = zoo.shared("gpt2"), zoo.blurred(zoo.shared("gpt2"), 0)
    small.transformer.wpe = torch.nn.Embedding.from_pretrained(small.transformer.wpe.weight[:64])
    small.config.n_positions = 64
    stats = zoo.check(model, DraftModelAssistant(small, draft_tokens=3, ngrams=False), max_new_tokens=200)
    assert stats.reason is None and stats.drafted > 2 * stats.passes


def test_a_quantised_draft_model_of_another_dtype_drafts_and_is_not_altered():
    quanto = pytest.importorskip("optimum.quanto")
    model = zoo.shared("llama")
    small = zoo.blurred(model).float()
    quanto.quantize(small, weights=quanto.qint8), quanto.freeze(small)

    def state():
        return copy.deepcopy((small.config.to_dict(), small.generation_config.to_dict(), str(small)))

    before, logits = state(), small(**zoo.prompt()).logits
    zoo.check(model, DraftModelAssistant(small, draft_tokens=4, ngrams=False))
    assert state() == before and torch.equal(small(**zoo.prompt()).logits, logits)


def test_a_draft_model_that_cannot_draft_says_why():
    model, small = zoo.shared("llama"), zoo.build(attention_dropout=0.5).train()
    state = torch.get_rng_state()
    model.generate(**zoo.prompt(), max_new_tokens=9, assistant=DraftModelAssistant(small, draft_tokens=4))
    assert torch.equal(torch.get_rng_state(), state)
    stats = zoo.check(zoo.shared("llama"), DraftModelAssistant(small, draft_tokens=4, ngrams=False), speculates=False)
    assert stats.mode == "plain" and "model.eval()" in stats.reason
    deaf = DraftModelAssistant(zoo.build("whisper", num_mel_bins=16), draft_tokens=4)
    assert "only the n-gram table drafts" in zoo.check(zoo.shared("whisper"), deaf, speculates=False).reason


def test_a_compiled_draft_model_with_settings_of_its_own_drafts():
    small = zoo.blurred(zoo.shared("llama"))
    small.generation_config.update(stop_strings=["a"], num_beams=2, use_cache=False, cache_implementation="static")
    assistant = DraftModelAssistant(torch.compile(small, backend="eager"), draft_tokens=4, ngrams=False)
    zoo.check(zoo.shared("llama"), assistant)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_the_draft_model_may_be_on_another_device():
    model = zoo.build()
    assistant, inputs = DraftModelAssistant(zoo.blurred(model), draft_tokens=4), zoo.prompt()["input_ids"].cuda()
    zoo.check(model.cuda(), assistant, {"input_ids": inputs})
    model.generate(inputs, max_new_tokens=40, do_sample=True, assistant=assistant)
    zoo.assert_speculated(assistant.stats)


def test_a_decoder_alone_reads_the_models_encoder_output():
    model = zoo.shared("whisper")
    decoder = transformers.WhisperForCausalLM(copy.deepcopy(model.config)).to(model.dtype).eval()
    decoder.model.decoder.load_state_dict(model.model.decoder.state_dict())
    decoder.proj_out.load_state_dict(model.proj_out.state_dict())
    assistant = DraftModelAssistant(zoo.blurred(decoder, 0.003), draft_tokens=4, ngrams=False)
    stats = zoo.check(model, assistant, zoo.inputs_for(model, (24, 24)))
    assert stats.reason is None and stats.tokens_per_pass > 2 * 3


def test_a_text_model_that_cannot_hear_the_audio_says_so():
    stats = zoo.check(zoo.shared("whisper"), DraftModelAssistant(zoo.shared(), draft_tokens=4), speculates=False)
    assert "cannot see the main model's audio" in stats.reason
