"""Fit the weights that the n-gram drafter starts from, and rewrite anpd/ngram/priors.json.

    python scripts/fit_priors.py record MODEL PROMPTS runs.pickle   # generate, and keep what drafters are shown
    python scripts/fit_priors.py fit runs.pickle...                 # replay, and fit by maximum likelihood
    python scripts/fit_priors.py score runs.pickle...               # replay: tokens a pass, then with a memory

A replay takes seconds, so it is also the quick way to compare changes to the drafter. It only knows the
guesses of the trees that were recorded: confirm a gain with `anpd bench`.
"""

import argparse
import dataclasses
import json
import pickle
import random
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch

from anpd import Assistant, Memory
from anpd.cli import models
from anpd.cli.prompts import read_prompts
from anpd.drafters.ngram import NGramDrafter
from anpd.ngram import chances
from anpd.ngram.table import NgramTable


def record(args):
    loaded, runs = models.load(args.model, "float32", None), []

    class Recorder(NGramDrafter):
        def start(self, context):
            runs.append((prompt.category, dataclasses.replace(context, model=None), []))
            super().start(context)

        def observe(self, result):
            runs[-1][2].append(result)
            super().observe(result)

    assistant = Assistant(Recorder, draft_tokens=15)
    skipped = read_prompts(args.prompts, args.skip) if args.skip else []
    for prompt in read_prompts(args.prompts, args.skip + args.per_category):
        if prompt not in skipped:
            options = loaded.inputs([prompt.text], 128) | loaded.options(128, args.temperature)
            loaded.model.generate(**options, assistant=assistant)
            print(prompt.id, assistant.stats, flush=True)
            args.output.write_bytes(pickle.dumps(runs))


def garbled(answer, seed):
    """A prediction of `answer`, with some of its tokens replaced, missing or added."""
    source = random.Random(seed)
    rate, prediction = source.choice([0.01, 0.03, 0.05, 0.1, 0.25]), []
    for token in answer:
        other = source.randrange(1000, 30_000)
        prediction += source.choice([[other], [other], [], [other, token]]) if source.random() < rate else [token]
    return prediction


def replay(context, results, memory, predicted=False):
    """Yield the table as it stands before each token, with the tokens still to come."""
    coming = [token for result in results for token in result.tokens.tolist()]
    prediction = garbled(coming, len(context.prompt)) if predicted else ()
    table = NgramTable(context.prompt, context.source, prediction, memory)
    for result in results:
        for token in result.tokens.tolist():
            yield table, coming
            table.extend([token])
            coming = coming[1:]
        table.recycle(result.tree, len(result.path), result.top_ids, result.top_chances)
    table.remember()


def score(runs, memory=None, budget=15):
    rates = defaultdict(list)
    for category, context, results in runs:
        passes = tokens = skip = 0
        for table, coming in replay(context, results, memory):
            tokens += 1
            if skip:
                skip -= 1
                continue
            passes += 1
            tree, node = table.grow(budget if tokens > 1 else 0), 0
            while skip < len(coming) and (node := tree.child(node, coming[skip])):
                skip += 1
        rates[category].append(tokens / passes)
    print(*(f"{name} {geometric_mean(values):.2f}" for name, values in rates.items()), sep=", ", end="; ")
    print(f"all {geometric_mean([rate for values in rates.values() for rate in values]):.3f}")


def fit(runs, memories):
    owners, features, values, groups, hits = [], [], [], [], []
    step = 0
    cases = [(run, memory, False) for run, memory in zip(runs, memories)]
    cases += [(run, memory and Memory(), True) for run, memory, _ in cases[::3]]
    for (_, context, results), memory, predicted in cases:
        for table, coming in replay(context, results, memory, predicted):
            table.grow(1)
            found, evidence = table._found[0], table._evidence[0]
            owners.append(evidence["candidate"][: evidence["count"]] + len(groups))
            features.append(evidence["feature"][: evidence["count"]].copy())
            values.append(evidence["value"][: evidence["count"]].copy())
            hits.append(found["ids"][: found["count"]] == coming[0])
            groups += [step] * found["count"]
            step += 1
    owners, features, values, hits = (torch.from_numpy(np.concatenate(a)) for a in (owners, features, values, hits))
    groups, weights = torch.tensor(groups), torch.zeros(chances.PRIORS["alone"].shape, requires_grad=True)
    optimiser = torch.optim.LBFGS([weights], max_iter=150, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        chosen = weights.index_select(0, features)
        scores = torch.zeros(len(groups)).index_add(0, owners, chosen[:, 0] + chosen[:, 1] * values) + weights[0, 0]
        totals = torch.ones(step).index_add(0, groups, scores.clamp(max=60).exp())
        value = (totals.log().sum() - scores[hits].sum() + 0.5 * weights[1:].square().sum()) / step
        value.backward()
        return value

    optimiser.step(loss)
    print(f"{step} tokens, log loss {loss().item():.4f}")
    return weights.detach()


class TextOnly(Memory):
    """Like a memory that was filled with `add`: counts, and no guesses."""

    def _take(self, ids, guesses=None):
        super()._take(ids)


def fit_all(runs):
    """Memories of both kinds and all ages, and now and then a prompt that was asked before."""
    mixed, memories = [], []
    for kind, order in ((Memory, runs), (TextOnly, runs[::-1])):
        for index, run in enumerate(order):
            if index % 56 == 0:
                memory = kind()
            asked = [run, order[index - 3]] if index % 8 == 7 else [run]
            mixed += asked
            memories += [memory] * len(asked)
    blocks = []
    for name, weights in {
        "alone": fit(runs, [None] * len(runs)),
        "with memory": fit(mixed, memories),
    }.items():
        chances.PRIORS[name][:] = weights.numpy()
        parts = weights.double().round(decimals=2).split(list(chances.SOURCES.values()))
        lines = [f'  "{source}": {json.dumps(part.tolist())}' for source, part in zip(chances.SOURCES, parts)]
        blocks.append(f' "{name}": {{\n' + ",\n".join(lines) + "\n }")
    chances.PRIORS_FILE.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record")
    recording.add_argument("model")
    recording.add_argument("prompts", type=Path)
    recording.add_argument("output", type=Path)
    recording.add_argument("--per-category", type=int, default=10)
    recording.add_argument("--skip", type=int, default=3, help="prompts of each category to keep for benchmarks")
    recording.add_argument("--temperature", type=float, default=0.0)
    for name in ("fit", "score"):
        commands.add_parser(name).add_argument("recordings", type=Path, nargs="+")
    args = parser.parse_args()
    if args.command == "record":
        return record(args)
    runs = [run for path in args.recordings for run in pickle.loads(path.read_bytes())]
    random.Random(0).shuffle(runs)
    if args.command == "fit":
        fit_all(runs)
    score(runs)
    return score(runs, Memory())


if __name__ == "__main__":
    main()
