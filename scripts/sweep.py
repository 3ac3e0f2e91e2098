"""Check anpd against plain generate on every architecture that can be built tiny, and write docs/architectures.md.

python scripts/sweep.py               # all of them, and the table
python scripts/sweep.py llama t5      # only these
"""

import os

os.environ["HF_HUB_OFFLINE"] = "1"  # read when transformers is imported

import argparse
import contextlib
import itertools
import json
import random
import re
import signal
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import tiny_models
import torch
import transformers

import anpd
from anpd.model.prefill.prompt_cache import UNUSED
from anpd.model.prefill.reader import Pace
from anpd.model.verify import reuse

PAGE = Path(__file__).parent.parent / "docs" / "architectures.md"
NEW_TOKENS = 40
SECONDS = 60  # for one architecture
FAULTS = ("differs", "raises")
LEFT_OUT = {"unbuilt": "Could not be built tiny", "broken": "Plain `generate` fails on the tiny model"}

Result = dict[str, str]  # result, reason, input, checks


class Hang(BaseException):
    """Not an Exception, so that neither the probe nor a model can swallow it."""


class Oracle:
    """Knows the answer, and hides part of it behind wrong siblings and before a wrong tail."""

    def __init__(self, answers: list[list[int]]) -> None:
        self._answers = answers

    def start(self, context: Any) -> None:
        self._left, self._random = self._answers[context.row], random.Random(context.row)

    def observe(self, result: Any) -> None:
        self._left, self._root = self._left[len(result.tokens) :], int(result.tokens[-1])

    def draft(self, budget: int) -> anpd.DraftTree:
        nodes, tip, draw = [(self._root, -1, 1.0)], 0, self._random
        for token in [*self._left[: draw.randint(1, 5)], draw.choice(tiny_models.WORDS)]:
            if draw.random() < 0.5:
                nodes.append((draw.choice(tiny_models.WORDS), tip, 0.01))
            nodes.append((token, tip, 0.9))
            tip = len(nodes) - 1
        return anpd.DraftTree(*zip(*nodes))


def generate(model: Any, inputs: tiny_models.Inputs, tokens: int = NEW_TOKENS, **options: Any) -> Any:
    inputs = {name: x.to(model.dtype) if x.is_floating_point() else x.clone() for name, x in inputs.items()}
    torch.manual_seed(0)
    options |= {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(**inputs, max_new_tokens=tokens, **options)
    return output.sequences, torch.stack(output.logits, dim=1)


def compare(model: Any, inputs: tiny_models.Inputs, kernels: str) -> Result | None:
    """None if plain generate fails."""
    try:
        wanted, logits = generate(model, inputs)
    except Exception:
        return None
    answers = wanted[:, -logits.shape[1] :].tolist()
    assistant = anpd.Assistant(lambda: Oracle(answers), draft_tokens=12)
    try:
        with mock.patch.dict(os.environ, ANPD_KERNELS=kernels):
            found, ours = generate(model, inputs, assistant=assistant)
    except Exception as error:
        traceback.print_exc(limit=-4)
        return {"result": "raises", "reason": describe(error)}
    if not torch.equal(found, wanted):
        return {"result": "differs", "reason": "other tokens"}
    tolerance = 1e-4 if model.dtype is torch.float64 else 2e-3
    if not torch.allclose(ours, logits, tolerance, tolerance, equal_nan=True):
        return {
            "result": "differs",
            "reason": f"logits off by {(ours - logits).nan_to_num().abs().max():.1g}",
        }
    stats = assistant.stats
    mode = stats.mode if stats.accepted else "plain"
    reason = stats.reason or ("" if stats.accepted else "no draft was accepted")
    return {"result": mode, "reason": reason, "backend": stats.backend, "variety": str(len(set(map(str, answers[0]))))}


def with_prompt_cache(model: Any, single: tiny_models.Inputs, batch: tiny_models.Inputs) -> Result:
    """Ask a prompt, go on from its whole answer and from a part of that, and ask a padded batch twice."""
    assistant, notes = anpd.NGramAssistant(draft_tokens=4, prompt_cache=True), []
    calls = [single]
    if "input_ids" in single and not model.config.is_encoder_decoder:
        with contextlib.suppress(Exception):  # The calls below find that plain generate fails.
            answer = generate(model, single, 6)[0][:, -6:]
            calls += [longer(single, answer), longer(single, answer[:, :3]), batch, batch]
    for inputs in calls:
        try:
            wanted, logits = generate(model, inputs, 6)
        except Exception:
            continue
        try:
            with mock.patch.object(reuse, "CPU", Pace(least=16, most=16, overhead=0)):
                found, ours = generate(model, inputs, 6, assistant=assistant)
        except Exception as error:
            traceback.print_exc(limit=-4)
            return {"result": "raises", "reason": describe(error)}
        if not (torch.equal(found, wanted) and torch.allclose(ours, logits, 2e-3, 2e-3, equal_nan=True)):
            return {"result": "differs", "reason": "other tokens or logits"}
        notes.append("hit" if assistant.stats.cached_tokens else "miss")
        notes[-1] = "refused" if any(UNUSED.format("") in cause for cause in assistant.stats.slowed_by) else notes[-1]
    used = "yes" if notes[-1:] == ["hit"] and len(notes) == len(calls) else "one row" if "hit" in notes else ""
    return {"result": used, "reason": " ".join(notes)}


def together(model: Any) -> Result | None:
    """Answer three texts at once with `generate_batch`. None if plain generate fails on a text."""
    ids, assistant = tiny_models.text(1)["input_ids"], anpd.NGramAssistant(draft_tokens=3)
    prompts = [ids, ids.flip(1)[:, 2:], ids[:, 5:]]
    try:
        wanted = [generate(model, {"input_ids": prompt}, 16)[0][0, -16:].tolist() for prompt in prompts]
    except Exception:
        return None
    options = {"max_new_tokens": 16, "do_sample": False, "num_beams": 1, "assistant": assistant}
    try:
        results = model.generate_batch([prompt[0].tolist() for prompt in prompts], **options).values()
    except Exception as error:
        traceback.print_exc(limit=-4)
        return {"result": "raises", "reason": describe(error)}
    if error := next(filter(None, (result.error for result in results)), None):
        return {"result": "raises", "reason": error}
    if [result.generated_tokens for result in results] != wanted:
        return {"result": "differs", "reason": "other tokens"}
    return {"result": "turns" if "take turns" in " ".join(assistant.stats.slowed_by) else "shared", "reason": ""}


def several(model: Any, inputs: tiny_models.Inputs) -> Result | None:
    """Sample three answers to one prompt, and search with two beams. None if plain generate fails at both."""
    result = None
    for options in (
        {"do_sample": True, "num_return_sequences": 3, "num_beams": 1},
        {"do_sample": False, "num_beams": 2},
    ):

        def run(assistant: Any, options: dict[str, Any] = options) -> Any:
            torch.manual_seed(0)
            given = {name: x.to(model.dtype) if x.is_floating_point() else x.clone() for name, x in inputs.items()}
            return model.generate(
                **given, max_new_tokens=10, **options, return_dict_in_generate=True, assistant=assistant
            )

        try:
            wanted = run(None).sequences
        except Exception:
            continue
        try:
            if not torch.equal(run(anpd.NGramAssistant(draft_tokens=3)).sequences, wanted):
                return {"result": "differs", "reason": f"other tokens with {options}"}
        except Exception as error:
            traceback.print_exc(limit=-4)
            return {"result": "raises", "reason": describe(error)}
        result = {"result": "same", "reason": ""}
    return result


def longer(inputs: tiny_models.Inputs, answer: torch.Tensor) -> tiny_models.Inputs:
    """The prompt with `answer` and three more words after it."""
    more = torch.cat((answer, torch.tensor([list(tiny_models.WORDS[:3])])), dim=1)
    added = {name: torch.zeros_like(more) for name in inputs if "token_type" in name}
    added |= {"input_ids": more, "attention_mask": torch.ones_like(more)}
    return {name: torch.cat((x, added[name]), dim=1) if name in added else x for name, x in inputs.items()}


def runnable(name: str) -> tuple[Any, int] | Result:
    """A model that plain generate runs on, with the index of its input; or why there is none."""
    failure = None
    for model in tiny_models.candidates(name):
        if isinstance(model, Exception):
            failure = failure or {"result": "unbuilt", "reason": describe(model)}
            continue
        for index, (_, inputs) in enumerate(tiny_models.inputs(model, 1)):
            try:
                if generate(model.float(), inputs, 3)[1].isnan().any():
                    raise ValueError("the logits are NaN")
                return model, index
            except Exception as error:
                failure = {"result": "broken", "reason": describe(error)}
    return failure


def check(name: str) -> Result:
    found = runnable(name)
    if isinstance(found, dict):
        return found
    model, index = found
    (kind, single), (_, batch) = (next(itertools.islice(tiny_models.inputs(model, n), index, None)) for n in (1, 2))
    for gain in tiny_models.GAINS:
        tiny_models.enliven(model, gain)
        with contextlib.suppress(Exception):  # `compare` will find that plain generate fails.
            if len(generate(model, single, 12)[0][0, -12:].unique()) > 4:
                break
    else:
        tiny_models.enliven(model, tiny_models.GAINS[0])
    results = {"lanes": compare(model, single, "lanes")}
    cached = with_prompt_cache(model, single, batch)
    results["together"] = None if model.config.is_encoder_decoder else together(model)
    results["several"] = several(model, single)
    results["float64"] = compare(model.double(), single, "torch")
    if results["float64"] is None:
        results["float32"] = compare(model.float(), single, "torch")
    results["batch"] = compare(model, batch, "torch")
    for case, result in (results | {"prompt cache": cached}).items():
        if result and result["result"] in FAULTS:
            return result | {"reason": f"{case}: {result['reason']}", "input": kind}
    main = results["float64"] or results["float32"]
    if main is None:
        return {"result": "broken", "reason": "it fails after a few tokens"}
    modes = " ".join(f"{case}={result['result']}" for case, result in results.items() if result)
    backend = (results["lanes"] or main)["backend"]
    return main | {
        "input": kind,
        "checks": modes,
        "backend": backend,
        "cache": cached["result"],
        "hits": cached["reason"],
    }


def guarded(name: str) -> Result:
    signal.alarm(SECONDS)
    try:
        return check(name)
    except Hang as hang:
        ours = any(
            frame.f_globals["__name__"].startswith("anpd.") for frame, _ in traceback.walk_tb(hang.__traceback__)
        )
        return {"result": "raises" if ours else "broken", "reason": f"not done in {SECONDS} s"}
    finally:
        signal.alarm(0)


def hang(*_: Any) -> None:
    raise Hang


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:130]}"


def table(results: dict[str, Result]) -> str:
    counts = Counter(result["result"] for result in results.values())
    order = ("tree", "chain", "plain", *FAULTS)
    ran = {name: result for name, result in sorted(results.items()) if result["result"] in order}
    lines = [
        "# Architectures",
        "",
        "`python scripts/sweep.py` writes this page. It builds each generative architecture tiny, with random weights "
        "and small windows, and compares tokens and logits with plain `generate` under a drafter that mixes right and "
        "wrong guesses: one prompt and a padded batch in float64, and one prompt in float32 on our kernels. It then "
        "compares a few turns and a batch with the [prompt cache](prompt-cache.md) on.",
        "",
        f"With transformers {transformers.__version__}, {len(ran)} of {len(results)} architectures run tiny, and "
        f"{counts['tree'] + counts['chain']} of those speculate.",
        "",
        "| Tree | Chain | Plain | Differ | Raise |",
        "| --- | --- | --- | --- | --- |",
        f"| {' | '.join(str(counts[kind]) for kind in order)} |",
        "",
        "The input is text unless a note says otherwise. "
        '"No batch" means that plain `generate` fails on the batch, and "repetitive" that the text has '
        "fewer than four different tokens, so that the logits are most of the check.",
        "",
        "| Architecture | Drafts | Replayed | Prompt cache | Why not more | Notes |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for name, result in ran.items():
        notes = [result["input"]] if result.get("input", "text") != "text" else []
        notes += ["float32"] if "float32" in result.get("checks", "") else []
        notes += ["repetitive"] if int(result.get("variety", NEW_TOKENS)) < 4 else []
        notes += ["no batch"] if "batch" not in result.get("checks", "batch") else []
        reason, replayed = re.sub(r" \(\w+Error: .*", "", result["reason"]), result.get("backend") == "replay"
        cells = f"`{name}`", result["result"], "yes" * replayed, result.get("cache", ""), reason, ", ".join(notes)
        lines.append(f"| {' | '.join(cells)} |")
    for kind, title in LEFT_OUT.items():
        if names := [f"`{name}`" for name, result in sorted(results.items()) if result["result"] == kind]:
            lines += ["", f"{title} ({len(names)}): {', '.join(names)}."]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="model types; all if none is given")
    parser.add_argument("--results", type=Path, help="a JSON file that gathers results from run to run")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(tiny_models.ARCHITECTURES):
        parser.error(f"not a generative architecture: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    signal.signal(signal.SIGALRM, hang)

    kept = arguments.results
    results = json.loads(kept.read_text()) if kept and kept.exists() else {}
    names = arguments.names or list(tiny_models.ARCHITECTURES)
    for name in names:
        results[name] = guarded(name)
        print(name, *results[name].values(), sep=" | ", flush=True)
        if kept:
            kept.write_text(json.dumps(results))
    if results.keys() >= tiny_models.ARCHITECTURES.keys():  # A partial table would mislead.
        PAGE.write_text(table(results))
    return int(any(results[name]["result"] in FAULTS for name in names))


if __name__ == "__main__":
    sys.exit(main())
