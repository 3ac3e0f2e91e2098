"""Text that a grammar forces is drafted, what it forbids is not, and its processor cannot tell."""

import functools
import json
import re
from pathlib import Path

import pytest
import torch
import transformers
import zoo
from zoo import assert_same, assert_speculated, prompt

from anpd import (
    Assistant,
    DraftModelAssistant,
    DraftTree,
    LayerSkipAssistant,
    NGramAssistant,
    QuantizedAssistant,
    enable,
    load_model,
)
from anpd.decode import matchers
from anpd.decode.sequence import Sequence

END = 2
WORDS = ["<pad>", "<s>", "</s>", *"abcdefghijklmnopqrstuvwxyz0123456789:;_", "na", "name", "me", "st", "street"]
WORDS += ["re", "et", "ee", "_n", "um", "ber", "number", "fam", "ly", "ily", "e:", ";s", "12", "ab", "er", "mi", "tr"]
PATTERN = "(family_name:[a-z0-9]{1,2};(street|house)_number:[a-z0-9]{1,3};){2}"
LIBRARIES = ["xgrammar", "outlines", "llguidance"]


@pytest.fixture(autouse=True)
def _no_compiling():
    with torch.compiler.set_stance("force_eager"):  # outlines compiles its masking.
        yield


@functools.cache
def tokenizer():
    from tokenizers import Tokenizer, decoders, models

    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(WORDS)}, []))
    backend.decoder = decoders.ByteLevel()
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **specials)


class Guidance:
    """llguidance ships no processor, so each program has one like this."""

    def __init__(self, matchers):
        self.matchers, self.started = matchers, False

    def __call__(self, ids, scores):
        for row, matcher in enumerate(self.matchers if isinstance(self.matchers, list) else [self.matchers]):
            if self.started and not matcher.is_stopped():
                assert matcher.consume_token(int(ids[row, -1]))
            allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
            scores[row, allowed[: scores.shape[1]] == 0] = -torch.inf
        self.started = True
        return scores


def maker(library, words, pattern=None, schema=None, rows=1):
    """A function that returns a fresh processor."""
    module = pytest.importorskip(library)
    if library == "xgrammar":
        compiler = module.GrammarCompiler(module.TokenizerInfo.from_huggingface(words), max_threads=1)
        compiled = compiler.compile_regex(pattern) if pattern else compiler.compile_json_schema(schema)
        return lambda: module.contrib.hf.LogitsProcessor(compiled)
    if library == "llguidance":
        from llguidance import LLMatcher, hf

        grammar = LLMatcher.grammar_from_regex(pattern) if pattern else LLMatcher.grammar_from_json_schema(schema)
        own = hf.from_tokenizer(words)
        return lambda: Guidance([LLMatcher(own, grammar) for _ in range(rows)])
    from outlines.backends.outlines_core import OutlinesCoreBackend, OutlinesCoreLogitsProcessor

    backend = OutlinesCoreBackend(module.from_transformers(zoo.build(), words))
    made = backend.get_regex_logits_processor(pattern) if pattern else backend.get_json_schema_logits_processor(schema)
    return lambda: OutlinesCoreLogitsProcessor(made.index, "torch")


@functools.cache
def tiny(library, rows=1):
    return maker(library, tokenizer(), PATTERN, rows=rows)


def run(make, assistant, lengths=(24,), name="llama", **options):
    """Returns the result, and the ids that the processors were shown in each call."""
    shown = []

    def watch(ids, scores):
        shown.append(ids.tolist())
        return scores

    options |= {"max_new_tokens": 80, "eos_token_id": END, "pad_token_id": END}
    options |= {"return_dict_in_generate": True, "output_scores": True, "logits_processor": [watch, make()]}
    torch.manual_seed(1)
    return zoo.shared(name).generate(**prompt(lengths), **options, assistant=assistant), shown


def check(make, assistant, **options):
    (plain, expected), (ours, shown) = run(make, None, **options), run(make, assistant, **options)
    assert_same(ours, plain)
    assert shown == expected
    assert_speculated(assistant.stats)
    return assistant.stats


def test_a_quantised_model_drafts_forced_text(tmp_path):
    zoo.build().save_pretrained(tmp_path)
    model, assistant, options = load_model(tmp_path, 4), NGramAssistant(), {"eos_token_id": END, "max_new_tokens": 80}
    steps, ours = (
        model.generate(**prompt(), **options, logits_processor=[tiny("llguidance")()], assistant=each)
        for each in (NGramAssistant(draft_tokens=0), assistant)
    )
    assert torch.equal(ours, steps) and ours[0, -1] == END
    assert_speculated(assistant.stats)
    assert assistant.stats.backend == "replay"


def troubles(stats):
    return [cause for cause in stats.slowed_by if "grammar" in cause]


class Silent:
    """Drafts nothing, and keeps each tree that was checked with the answer before it."""

    def __init__(self, checked=None):
        self.checked, self.answer = [] if checked is None else checked, []

    def start(self, context):
        pass

    def observe(self, result):
        self.checked += [(self.answer, result.tree)] if self.answer else []
        self.answer = self.answer + result.tokens.tolist()

    def draft(self, budget):
        return DraftTree.chain(self.answer[-1])


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("lengths", [(24,), (24, 15, 9)], ids=["one", "batch"])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 5}], ids=["greedy", "sampled"])
def test_forced_text_is_drafted_with_the_same_output(library, lengths, options):
    stats = check(tiny(library, len(lengths)), Assistant(Silent, draft_tokens=15), lengths=lengths, **options)
    assert not troubles(stats)
    # The rows of a sampled batch advance together.
    assert stats.tokens_per_pass / len(lengths) > (1.2 if options and len(lengths) > 1 else 2)


@pytest.mark.parametrize("library", LIBRARIES)
def test_no_lane_holds_a_token_that_the_grammar_forbids(library):
    class Wild(Silent):
        def draft(self, budget):
            tokens = [(7 * len(self.answer) + 5 * node) % zoo.VOCABULARY for node in range(budget)]
            return DraftTree(
                [self.answer[-1], *tokens], [-1, *(n // 4 for n in range(budget))], [1] + [0.1] * len(tokens)
            )

    checked = []
    check(tiny(library), Assistant(functools.partial(Wild, checked), draft_tokens=11))
    for answer, tree in checked:
        paths = [answer]
        for token, parent in zip(tree.tokens.tolist()[1:], tree.parents.tolist()[1:]):
            paths.append([*paths[parent], token])
        for path in (paths[node] for node in set(range(len(tree))) - set(tree.parents.tolist())):
            processor = tiny(library)()
            for at, token in enumerate(path[: path.index(END) + 1] if END in path else path):
                assert processor(torch.tensor([[1, *path[:at]]]), torch.zeros(1, zoo.VOCABULARY))[0, token] == 0


@pytest.mark.parametrize(
    "make",
    [
        NGramAssistant,
        NGramAssistant.paper,
        lambda: QuantizedAssistant(draft_tokens=7),
        lambda: LayerSkipAssistant([1], draft_tokens=7),
        lambda: DraftModelAssistant(zoo.blurred(zoo.shared("llama")), draft_tokens=7),
    ],
)
def test_every_assistant_gains(make):
    assert check(tiny("llguidance"), make(), lengths=(22,)).accepted > 20


def test_a_model_that_takes_only_chains():
    stats = check(tiny("outlines"), Assistant(Silent, draft_tokens=7), name="bloom")
    assert stats.mode == "chain" and not troubles(stats)


@pytest.mark.parametrize("lengths", [(24,), (24, 15)], ids=["one", "batch"])
def test_a_chain_that_was_drawn_is_never_cut(monkeypatch, lengths):
    drawn, observe = [], Sequence.observe

    def spy(self, tokens, tree, *args):
        drawn.append(chain := [token for token, _ in self.proposals])
        assert tree.tokens[1 : 1 + len(chain)].tolist() == chain
        assert tree.parents[1 : 1 + len(chain)].tolist() == list(range(len(chain)))
        observe(self, tokens, tree, *args)

    monkeypatch.setattr(Sequence, "observe", spy)
    assistant = DraftModelAssistant(zoo.blurred(zoo.shared("llama")), draft_tokens=7)
    result, _ = run(tiny("llguidance", len(lengths)), assistant, lengths, do_sample=True)
    assert any(drawn) and assistant.stats.accepted > 20 and (result.sequences[:, -1] == END).all()
    assert_speculated(assistant.stats)


@pytest.mark.parametrize("backend", ["outlines_core", "xgrammar", "llguidance"])
def test_outlines_own_calls_draft_once_the_model_is_enabled(backend):
    pytest.importorskip(backend)
    outlines, model = pytest.importorskip("outlines"), zoo.build()
    generator = outlines.Generator(outlines.from_transformers(model, tokenizer()), outlines.regex(PATTERN), backend)
    options = {"max_new_tokens": 80, "eos_token_id": END}
    plain, assistant = generator("abc", **options), enable(model, Assistant(Silent, draft_tokens=15))
    assert generator("abc", **options) == plain and not troubles(assistant.stats)
    assert_speculated(assistant.stats)


def test_a_lone_matcher_is_recognised():
    stats = check(lambda: Guidance(tiny("llguidance")().matchers[0]), Assistant(Silent, draft_tokens=15))
    assert not troubles(stats)


@pytest.mark.parametrize("method", ["__init__", "push", "pop", "allowed", "lengths"])
def test_a_library_that_cannot_be_read_costs_only_drafts(monkeypatch, method):
    def changed(*_):
        raise AttributeError("no such method")

    monkeypatch.setattr(matchers._Outlines, method, changed)
    plain, _ = run(tiny("outlines"), None)
    (trouble,) = troubles(check(tiny("outlines"), zoo.oracle(plain.sequences[:, 24:])))
    assert "cannot be read (AttributeError: no such method)" in trouble


def test_a_matcher_that_the_processor_does_not_apply_costs_only_drafts():
    class Dormant(Guidance):
        def __call__(self, ids, scores):
            return scores

    def make():
        return Dormant(tiny("llguidance", 2)().matchers)

    plain, _ = run(make, None, (24, 15))
    (trouble,) = troubles(check(make, zoo.oracle(plain.sequences[:, 24:]), lengths=(24, 15)))
    assert "refused an emitted token" in trouble


def test_the_loop_imports_no_grammar_library():
    for path in Path(matchers.__file__).parent.glob("*.py"):
        assert not re.search(r"(import|from) (xgrammar|outlines|llguidance)", path.read_text()), path


@pytest.mark.weights
@pytest.mark.parametrize("library", LIBRARIES)
def test_json_with_long_keys_takes_a_third_of_the_passes(library):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    words = transformers.AutoTokenizer.from_pretrained(name)
    kinds = {
        "title_of_the_published_book": "string",
        "name_of_the_original_author": "string",
        "year_of_first_publication": "integer",
        "is_available_in_paperback_format": "boolean",
    }
    properties = {key: {"type": kind} for key, kind in kinds.items()}
    schema = {"type": "object", "properties": properties, "required": list(kinds), "additionalProperties": False}
    make, assistant = maker(library, words, schema=json.dumps(schema)), NGramAssistant()
    turns = [{"role": "user", "content": "Describe the novel Dune by Frank Herbert (1965) in JSON."}]
    inputs = words.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    plain = model.generate(**inputs, max_new_tokens=90, logits_processor=[make()])
    assert_same(model.generate(**inputs, max_new_tokens=90, logits_processor=[make()], assistant=assistant), plain)
    assert_speculated(assistant.stats)
    assert assistant.stats.tokens_per_pass >= 3, assistant.stats
