"""The fast path is proved against the user's own model, and a verdict never outlives the code that it judged."""

import pytest
import torch
import transformers
import zoo
from transformers.models.llama import modeling_llama as llama
from zoo import build, compare, prompt

from anpd import NGramAssistant
from anpd.kernels import attention, pointwise, rowwise
from anpd.kernels.selection import Kernels
from anpd.model.patch import modules
from anpd.model.replay import lowering
from anpd.model.replay.plan import Plan
from anpd.model.verify import probe

LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def a_wrong_recognition(monkeypatch):
    monkeypatch.setattr(modules, "_trace_norm", lambda *_: (1e-6, rowwise.SCALE_BY_ONE_MORE))


def a_wrong_kernel(monkeypatch):
    rotate = rowwise.rotate
    monkeypatch.setattr(rowwise, "rotate", lambda x, cos, sin: rotate(x, cos, -sin))


def a_wrong_lowering(monkeypatch):
    monkeypatch.setattr(modules, "_trace_norm", lambda *_: None)  # The norms' own operations are then lowered.
    monkeypatch.setitem(lowering._UNARY, "rsqrt", pointwise.SQUARE)


def a_kernel_that_raises(monkeypatch):
    monkeypatch.setattr(rowwise, "rms_norm", lambda *_: [][0])


def a_kernel_that_is_wrong_only_after_the_prefill(monkeypatch):
    attend = attention.attention
    monkeypatch.setattr(attention, "attention", lambda q, k, *rest: attend(q, k, *rest) * (q.shape[2] == k.shape[2]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", [
    a_wrong_recognition, a_wrong_kernel, a_wrong_lowering, a_kernel_that_raises,
    a_kernel_that_is_wrong_only_after_the_prefill,
])  # fmt: skip
def test_a_fault_of_ours_gives_plains_tokens_and_says_so(fault, dtype, monkeypatch):
    Kernels(torch.device("cpu"), dtype)  # The kernels pass their own checks first, so only the model can show a fault.
    model = build(dtype=dtype)
    fault(monkeypatch)
    for _ in range(2):  # The second call finds the verdict.
        if dtype is torch.float32:
            stats = compare(model, **LOGITS)[2]
        else:  # In half precision only single steps are certain to round as plain decoding does.
            assistant, options = NGramAssistant(draft_tokens=0), prompt() | {"max_new_tokens": 6}
            zoo.assert_same(model.generate(**options, assistant=assistant), model.generate(**options))
            stats = assistant.stats
        assert stats.backend == "eager" and stats.slowed_by[0].startswith(
            "our kernels fail (IndexError" if fault is a_kernel_that_raises else "our kernels give other logits"
        )


def test_kernels_that_fail_the_probe_read_no_later_prompt(monkeypatch):
    Kernels(torch.device("cpu"), torch.float32)
    model, assistant, attend = build(), NGramAssistant(), attention.attention
    monkeypatch.setattr(attention, "attention", lambda q, k, *rest: attend(q, k, *rest) * (k.shape[2] < 16))
    model.generate(**prompt(), max_new_tokens=20, assistant=assistant)
    assert "they read this call's prompt" in assistant.stats.slowed_by[0]
    assert compare(model, **LOGITS)[2].slowed_by[0] == probe.WRONG_KERNELS


@pytest.mark.parametrize("keys", [8, 32], ids=["before the prefill", "in the probe"])
def test_a_lack_of_memory_is_no_verdict(keys, monkeypatch):
    Kernels(torch.device("cpu"), torch.float32)
    model, attend = build(), attention.attention

    def starving(q, k, *rest):
        return torch.empty(1 << 60) if k.shape[2] == keys else attend(q, k, *rest)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="allocate"):
        patch.setattr(attention, "attention", starving)
        model.generate(**prompt(), max_new_tokens=20, assistant=NGramAssistant())
    assert compare(model)[2].slowed_by == ()


@pytest.mark.parametrize("where", ["a module", "a closure"])
def test_the_users_code_sees_the_prompt_first(where):
    class Centred(torch.nn.Identity):
        def forward(self, x):
            return x - vars(self).setdefault("mean", x.mean(1, keepdim=True))

    def make():
        model, centred = build(), Centred()
        if where == "a module":
            model.model.norm = torch.nn.Sequential(centred, model.model.norm)
        else:
            model.model.norm.forward = lambda x, forward=model.model.norm.forward: forward(centred(x))
        return model

    plain = make().generate(**prompt(), max_new_tokens=40)
    assistant = zoo.oracle(plain[:, 24:], trust_hooks=True)
    zoo.assert_same(make().generate(**prompt(), max_new_tokens=40, assistant=assistant), plain)
    zoo.assert_speculated(assistant.stats)
    assert assistant.stats.backend == "eager" and probe.UNPROVED in assistant.stats.slowed_by


def another_attention(model, monkeypatch):
    attend = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda q, *a, **k: attend(q * 0.3, *a, **k)
    )


def another_update(model, monkeypatch):
    layer, update = transformers.DynamicLayer, transformers.DynamicLayer.update
    monkeypatch.setattr(layer, "update", lambda self, k, v, *a, **kw: update(self, k.round(), v.round(), *a, **kw))


def another_mask(model, monkeypatch):
    def windowed(*args, mask_function, make=transformers.AttentionMaskInterface._global_mapping["sdpa"], **kwargs):
        kwargs["allow_is_causal_skip"] = False
        return make(*args, mask_function=lambda b, h, q, k: mask_function(b, h, q, k) & (k > q - 6), **kwargs)

    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "sdpa", windowed)


def another_call(model, monkeypatch):
    monkeypatch.setattr(torch.nn.Linear, "__call__", lambda self, x: torch.nn.Module.__call__(self, x) + 0.1)


def another_config(model, monkeypatch):
    model.config.is_causal = False


@pytest.mark.parametrize("change", [another_attention, another_update, another_mask, another_call, another_config])
def test_a_change_between_calls_is_proved_anew(change, monkeypatch):
    model = build("bloom" if change is another_config else "llama")
    before = compare(model, trust_hooks=True)[0]
    change(model, monkeypatch)
    after, _, stats = compare(model, speculates=False, trust_hooks=True)
    assert not torch.equal(before, after) and stats.backend == "eager"


def test_a_fault_that_only_a_replay_has_costs_only_the_replay(monkeypatch):
    monkeypatch.setitem(lowering._BINARY, "add", pointwise.SUB)  # Outside a capture, torch does additions.
    stats = compare(build(), **LOGITS)[2]
    assert (stats.mode, stats.backend) == ("tree", "eager") and "on the replay back end" in stats.slowed_by[0]


def test_even_an_answer_of_one_token_is_protected(monkeypatch):
    a_wrong_recognition(monkeypatch)
    stats = compare(build(), speculates=False, max_new_tokens=1, **LOGITS)[2]
    assert "our kernels give other logits" in stats.slowed_by[0]


def test_the_reference_is_the_users_own_model_and_the_judged_pass_is_a_replay(monkeypatch):
    model, judged, why_not, replay = build(), [], probe.Probe.why_not, Plan.replay
    steps = probe.Probe._steps

    def noting_steps(self, way, attempt):
        judged.append(way.backend(self._work).forward)
        return steps(self, way, attempt)

    def noting(self, *args):
        with monkeypatch.context() as patch:
            patch.setattr(Plan, "replay", lambda *args: judged.append("replay") or replay(*args))
            return why_not(self, *args)

    monkeypatch.setattr(probe.Probe, "_steps", noting_steps)
    monkeypatch.setattr(probe.Probe, "why_not", noting)
    assert compare(model)[2].backend == "replay" and judged[:2] == [model, "replay"]


def test_a_model_that_amplifies_rounding_keeps_our_kernels():
    """GPT-2's logits share a large offset, so in bfloat16 their last bit is a good part of their spread."""
    model, assistant = build("gpt2"), NGramAssistant(draft_tokens=7)
    with torch.no_grad():
        model.transformer.ln_f.bias[0] = 64
        model.lm_head.weight[:, 0] = 3
    model.bfloat16().generate(**prompt(), max_new_tokens=60, assistant=assistant)
    assert (assistant.stats.backend, assistant.stats.slowed_by) == ("replay", ())


@pytest.mark.parametrize("where", ["a patched class", "a module of the user's", "a function", "an attention function"])
def test_a_verdict_on_the_users_code_is_not_kept(where, monkeypatch):
    model, strength, forward = build(), [0.0], llama.LlamaMLP.forward

    def steered(output):
        output[:, -1] += strength[0] * torch.linspace(-2, 2, output.shape[-1])
        return output

    class Steering(torch.nn.SiLU):
        def forward(self, x):
            return steered(super().forward(x))

    if where == "a patched class":
        monkeypatch.setattr(llama.LlamaMLP, "forward", lambda self, x: steered(forward(self, x)))
    elif where == "an attention function":
        functions = transformers.AttentionInterface._global_mapping
        monkeypatch.setitem(
            functions, "sdpa", lambda *a, sdpa=functions["sdpa"], **k: (steered(sdpa(*a, **k)[0]), None)
        )
    else:
        del model.model.layers[0].mlp.act_fn
        model.model.layers[0].mlp.act_fn = Steering() if "module" in where else lambda x: steered(x.relu())
    unsteered, _, stats = compare(model, trust_hooks=True)
    assert (stats.mode, stats.backend) == ("tree", "eager") and "probe" in stats.slowed_by[-1]
    strength[0] = 1.0
    ours, _, stats = compare(model, speculates=False, trust_hooks=True)
    assert stats.mode == "plain" and "other logits" in stats.reason and not torch.equal(ours, unsteered)
    assert not any("our kernels" in cause for cause in stats.slowed_by)


@pytest.mark.parametrize("library", ["accelerate", "quanto"])
def test_a_verdict_on_a_librarys_code_is_kept(library, monkeypatch, tmp_path):
    import accelerate
    from optimum import quanto

    model = build()
    if library == "accelerate":
        model = accelerate.disk_offload(model, tmp_path, execution_device="cpu")
    else:
        quanto.quantize(model, weights=quanto.qint8)
        quanto.freeze(model)
    compare(model)
    monkeypatch.setattr(probe, "Probe", None)
    monkeypatch.setattr(probe, "why_no_kernels", None)
    stats = compare(model)[2]
    assert (stats.mode, stats.backend) == ("tree", "eager")


class Unknown(transformers.LlamaForCausalLM):
    """An architecture that nobody has seen, with a habit that breaks trees or chains."""

    habit = None

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
        if self.habit == "counts its own positions":
            position_ids = None
        out = super().forward(input_ids, attention_mask=attention_mask, position_ids=position_ids, **kwargs)
        if self.habit == "looks ahead":
            out.logits = out.logits + 0.01 * out.logits.mean(1, keepdim=True) * (input_ids.shape[1] < 20)
        if self.habit == "draws random numbers":
            torch.rand(())
        return out


@pytest.mark.parametrize(
    ("habit", "mode"),
    [
        (None, "tree"),
        ("counts its own positions", "chain"),
        ("looks ahead", "plain"),
        ("draws random numbers", "plain"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_an_unknown_architecture_gets_only_what_it_proves(habit, mode, dtype):
    model = zoo.enliven(Unknown(transformers.LlamaConfig(**zoo.SIZES)), dtype)
    model.habit = habit
    *_, stats = compare(model, speculates=mode != "plain", do_sample=True, trust_hooks=True)
    assert stats.mode == mode
