"""Fit the weights that the n-gram scorer starts from, for trees and for chains: anpd/ngram/priors.json.

    python scripts/fit_priors.py record MODEL PROMPTS runs.pickle   # generate, and keep what drafters are shown
    python scripts/fit_priors.py fit runs.pickle...                 # replay, and fit by maximum likelihood
    python scripts/fit_priors.py score runs.pickle...               # replay: tokens a pass of trees and chains

A replay takes seconds, so it is also the quick way to compare changes to the drafter. It only knows the
guesses of the trees that were recorded: confirm a gain with `anpd bench`.
"""

import argparse
import dataclasses
import itertools
import json
import pickle
import random
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch

from anpd import Assistant, Memory
from anpd.cli.prompts import read_prompts
from anpd.drafters.ngram import NGramDrafter
from anpd.frontend import models
from anpd.ngram.chain import Chains
from anpd.ngram.evidence import CHAIN_SOURCES, PRIORS, PRIORS_FILE, TREE_SOURCES
from anpd.ngram.tree import NgramTable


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


def replay(context, results, memory, predicted=False, guesses=True):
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
    if guesses:
        table.remember()
    else:
        memory.add(text_of(context, results))


def text_of(context, results):
    return np.concatenate([context.prompt, *(result.tokens for result in results)]).astype(np.int32)


def score_trees(runs, memory=None, budget=15):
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


def score_chains(runs, draft_tokens, least_chance):
    chains, passes, drafted, accepted = Chains(1, 8192, draft_tokens, least_chance), 0, 0, 0
    for _, context, results in runs:
        text, length = text_of(context, results), len(context.prompt) + 1
        while length < len(text):
            (chain,) = chains.draft(text[None], [length])
            right = int(np.cumprod([ours == true for ours, true in zip(chain, text[length:])]).sum())
            length, passes, drafted, accepted = length + right + 1, passes + 1, drafted + len(chain), accepted + right
    print(
        f"chains of up to {draft_tokens}, cut at {least_chance}: {1 + accepted / passes:.3f} tokens a pass; "
        f"{accepted} of {drafted} drafted tokens accepted"
    )


def with_memories(runs):
    """Each run with a memory of up to 56 earlier ones, and now and then a prompt that was asked before."""
    for index, run in enumerate(runs):
        if index % 56 == 0:
            memory = Memory()
        yield run, memory
        if index % 8 == 7:
            yield runs[index - 3], memory


def tree_steps(cases, guesses=True):
    """Yield a drafter that has just scored the next token, and that token. Every third run recurs, predicted."""
    cases = [(run, memory, False) for run, memory in cases]
    cases += [(run, memory and Memory(), True) for run, memory, _ in cases[::3]]
    for (_, context, results), memory, predicted in cases:
        for table, coming in replay(context, results, memory, predicted, guesses):
            table.grow(1)
            yield table, coming[0]


def chain_steps(cases):
    for (_, context, results), memory in cases:
        chains, text = Chains(1, 8192, 1, 0, memory=memory), text_of(context, results)
        for length in range(len(context.prompt) + 1, len(text)):
            chains.draft(text[None], [length])
            yield chains, text[length]
        if memory is not None:
            memory.add(text)


def fit(name, steps, blocks=1):
    """Maximum likelihood. Each of several `blocks` of features stays near their mean, so rare ones borrow."""
    owners, features, values, groups, hits = [], [], [], [], []
    for step, (drafter, token) in enumerate(steps):
        candidates, evidence = drafter.candidates[0], drafter.evidence[0]
        owners.append(evidence["candidate"][: evidence["count"]] + len(groups))
        features.append(evidence["feature"][: evidence["count"]].copy())
        values.append(evidence["value"][: evidence["count"]].copy())
        hits.append(candidates["ids"][: candidates["count"]] == token)
        groups += [step] * candidates["count"]
    count = len(hits)
    owners, features, values, hits = (torch.from_numpy(np.concatenate(a)) for a in (owners, features, values, hits))
    groups, weights = torch.tensor(groups), torch.zeros(PRIORS[name].shape, requires_grad=True)
    optimiser = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        chosen = weights.index_select(0, features)
        scores = torch.zeros(len(groups)).index_add(0, owners, chosen[:, 0] + chosen[:, 1] * values) + weights[0, 0]
        totals = torch.ones(count).index_add(0, groups, scores.clamp(max=60).exp())
        parts = weights[1:].view(blocks, -1, 2)
        apart = parts - parts.mean(0)  # A block's first feature is its bias, which may differ more.
        penalty = (
            0.5 * parts.mean(0).square().sum() + 8 * apart[:, 1:].square().sum() + 0.1 * apart[:, 0].square().sum()
        )
        value = (totals.log().sum() - scores[hits].sum() + penalty) / count
        value.backward()
        return value

    optimiser.step(loss)
    print(f"{name}: {count} tokens, log loss {loss().item():.4f}")
    PRIORS[name][:] = weights.detach().numpy()


def fit_all(runs):
    alone = [(run, None) for run in runs]
    fit("tree", tree_steps(alone))
    # A memory that was filled with `add` has counts and no guesses.
    both_kinds = tree_steps(with_memories(runs)), tree_steps(with_memories(runs[::-1]), guesses=False)
    fit("tree with memory", itertools.chain(*both_kinds))
    fit("chain", chain_steps([*alone, *with_memories(runs)]), blocks=len(CHAIN_SOURCES) - 1)
    sets = []
    for name, weights in PRIORS.items():
        sources = CHAIN_SOURCES if name == "chain" else TREE_SOURCES
        parts = np.split(weights.astype(float).round(2), np.cumsum(list(sources.values())))
        lines = [f'  "{source}": {json.dumps(part.tolist())}' for source, part in zip(sources, parts)]
        sets.append(f' "{name}": {{\n' + ",\n".join(lines) + "\n }")
    PRIORS_FILE.write_text("{\n" + ",\n".join(sets) + "\n}\n")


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
    for draft_tokens, least_chance in itertools.product((5, 16), (0, 0.1, 0.2)):
        score_chains(runs, draft_tokens, least_chance)
    score_trees(runs)
    return score_trees(runs, Memory())


if __name__ == "__main__":
    main()
