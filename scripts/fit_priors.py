"""Fit the weights that the n-gram drafter starts from, for trees and for chains: anpd/ngram/priors.json.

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

import numba
import numpy as np
import torch

from anpd import Assistant, DraftTree, Memory
from anpd.cli.prompts import read_prompts
from anpd.drafters.ngram import NGramDrafter
from anpd.frontend import models
from anpd.ngram.chain import Chains
from anpd.ngram.chain_evidence import CHAIN_SOURCES
from anpd.ngram.evidence import TREE_SOURCES
from anpd.ngram.network import EVERY, UNITS, add_gradient, rate
from anpd.ngram.scorer import CANDIDATES, EVIDENCE, PRIORS, PRIORS_FILE
from anpd.ngram.tree import NgramTable

BUDGETS = (3, 7, 15, 31, 63)
_SOFT = 0.15  # Greedy picks are few and noisy, so this share of a target is the model's sharpened distribution.


def record(args):
    loaded, runs = models.load(models.source_of(args.model), args.dtype, None), []

    class Recorder(NGramDrafter):
        def start(self, context):
            runs.append((prompt.category, dataclasses.replace(context, model=None), []))
            super().start(context)

        def observe(self, result):
            runs[-1][2].append(result)
            super().observe(result)

    assistant = Assistant(Recorder, draft_tokens=BUDGETS[-1])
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


def narrowed(results, budget):
    """Split each recorded pass into the passes that trees of `budget` tokens would have needed for its tokens."""
    yield results[0]
    for result in results[1:]:
        tree, done = result.tree, 0
        while done < len(result.tokens):
            place = {result.path[done]: 0}
            for node, parent in enumerate(tree.parents.tolist()):
                if parent in place and len(place) <= budget:
                    place[node] = len(place)
            nodes, path = list(place), [place[node] for node in result.path if node in place]
            parents = [-1, *(place[parent] for parent in tree.parents[nodes[1:]])]
            yield dataclasses.replace(
                result,
                tokens=result.tokens[done : done + len(path)],
                tree=DraftTree(tree.tokens[nodes], parents, tree.chances[nodes] / tree.chances[nodes[0]]),
                path=path,
                top_ids=result.top_ids[nodes],
                top_chances=result.top_chances[nodes],
            )
            done += len(path)


def replay(context, results, budget, memory=None, predicted=False, guesses=True, blind=0):
    """Yield the table as it stands before each pass, with that pass and the tokens still to come.

    The table is not shown the model's guesses in the first `blind` passes.
    """
    coming = [token for result in results for token in result.tokens.tolist()]
    prediction = garbled(coming, len(context.prompt)) if predicted else ()
    table = NgramTable(context.prompt, context.source, prediction, memory)
    for index, result in enumerate(narrowed(results, budget)):
        if index:
            yield table, result, coming
        table.extend(result.tokens)
        if index >= blind:
            table.recycle(result.tree, len(result.path), result.top_ids, result.top_chances)
        coming = coming[len(result.tokens) :]
    if guesses:
        table.remember()
    else:
        memory.add(text_of(context, results))


def text_of(context, results):
    return np.concatenate([context.prompt, *(result.tokens for result in results)]).astype(np.int32)


def score_trees(runs, budget, memory=None):
    """Draft where each recorded pass began, and count the tokens that the new tree would have given."""
    rates, promised, accepted = [], 0, 0
    for _, context, results in runs:
        gains = []
        for table, _, coming in replay(context, results, budget, memory):
            tree, node, right = table.grow(budget), 0, 0
            while right < len(coming) - 1 and (node := tree.child(node, coming[right])):
                right += 1
            gains.append(1 + right)
            promised += sum(chance for chance, depth in zip(tree.chances, tree.depths) if 0 < depth < len(coming))
            accepted += right
        rates += [np.mean(gains)] if gains else []
    print(
        f"trees of {budget}{'' if memory is None else ' with a memory'}: {geometric_mean(rates):.3f} tokens a pass; "
        f"{accepted / promised:.2f} of the promised tokens accepted"
    )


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


def lessons_of(result, coming):
    """Yield paths below a pass's root, each with its weight and the chances of the tokens that should come next.

    Rejected paths that the model liked are much like real text, and there are many more of them.
    """
    paths, liked = [[]], [1.0]
    for node, (token, parent) in enumerate(zip(result.tree.tokens.tolist(), result.tree.parents.tolist())):
        if node:
            top = dict(zip(result.top_ids[parent].tolist(), result.top_chances[parent].tolist()))
            paths.append([*paths[parent], token])
            liked.append(liked[parent] * top.get(token, 0) / max(top.values()))
        real = node in result.path[: len(coming)]
        if real or liked[node] > 0.05:
            squares = result.top_chances[node] ** 2
            target = defaultdict(float, zip(result.top_ids[node].tolist(), _SOFT * squares / squares.sum()))
            target[coming[len(paths[node])] if real else result.top_ids[node, 0]] += 1 - _SOFT
            yield paths[node], 1.0 if real else 0.6 * liked[node] ** 0.5, target


def tree_examples(cases):
    """Yield the evidence at each node of the `cases`, with its candidates' targets and its weight."""
    for (_, context, results), *options in cases:
        for table, result, coming in replay(context, results, *options):
            for path, weight, target in lessons_of(result, coming):
                table.grow(1, after=path)
                candidates, evidence = table.candidates[0], table.evidence[0]
                pieces = [evidence[name][: evidence["count"]].copy() for name in ("candidate", "feature", "value")]
                ids = candidates["ids"][: candidates["count"]].tolist()
                yield *pieces, np.float32([target.get(token, 0) for token in ids]), weight


def tree_cases(runs):
    """Each run with wide and narrow trees, with a prediction, and with a memory."""
    budgets = itertools.cycle(BUDGETS[:-1])
    cases = [(run, budget) for run in runs for budget in (BUDGETS[-1], next(budgets))]
    cases += [(run, next(budgets), Memory() if index % 3 == 0 else None, True) for index, run in enumerate(runs)]
    cases += [(run, next(budgets), memory) for run, memory in with_memories(runs)]
    # Some callers cannot show the guesses in the prompt, and a table must also draft well before it has any.
    cases += [(run, 3, None, index % 4 == 0, True, (1, 10, 128)[index % 3]) for index, run in enumerate(runs)]
    # A chat template makes every prompt long, but a base model's prompt may be a few tokens.
    for index, (category, context, results) in enumerate(runs[::2]):
        short = dataclasses.replace(context, prompt=context.prompt[-1 - index % 8 :])
        cases.append(((category, short, results[:12]), next(budgets), None, False, True, (1, 128)[index % 2]))
    # A memory that was filled with `add` has counts and no guesses.
    return cases + [(run, next(budgets), memory, False, False) for run, memory in with_memories(runs[::-2])]


def packed(examples):
    """Join the examples' arrays, and add where each example's pieces and candidates begin."""
    *arrays, weights = zip(*examples)
    starts = [np.cumsum([0, *map(len, array)]) for array in arrays[2:]]
    return *map(np.concatenate, arrays), np.float32(weights), *starts


@numba.njit(error_model="numpy")
def descend(network, examples, chosen, gradient, units, all_candidates, all_evidence):
    """Add the gradient of the `chosen` examples' log likelihood to `gradient`, and return their log loss."""
    owners, features, values, targets, weights, piece_starts, starts = examples
    candidates, evidence, loss = all_candidates[0], all_evidence[0], 0.0
    for example in chosen:
        first = piece_starts[example]
        evidence.count, candidates.count = piece_starts[example + 1] - first, starts[example + 1] - starts[example]
        for at in range(evidence.count):
            evidence.candidate[at], evidence.feature[at] = owners[first + at], features[first + at]
            evidence.value[at] = values[first + at]
        rate(network, units, candidates, evidence)
        missed, left = 1.0, 1.0
        for candidate in range(candidates.count):
            target, chance = targets[starts[example] + candidate], candidates.chances[candidate]
            if target:
                loss -= weights[example] * target * np.log(chance + 1e-9)
            missed, left = missed - target, left - chance
            candidates.chances[candidate] = weights[example] * (target - chance)
        loss -= weights[example] * missed * np.log(max(left, 1e-6))
        add_gradient(network, units, candidates, evidence, gradient)
    return loss


def fit_tree(examples, epochs=16, batch=128, step=0.02, decay=0.1):
    """Maximum likelihood, by AdamW with a step that falls to zero."""
    source, weights = np.random.default_rng(0), examples[4]
    network = source.normal(0, 0.05, (sum(TREE_SOURCES.values()), 2, UNITS)).astype(np.float32)
    network[0] = np.resize([0.3, -0.3], UNITS), np.zeros(UNITS)
    scratch = np.zeros((EVERY + 1, UNITS), np.float32), np.zeros(1, CANDIDATES), np.zeros(1, EVIDENCE)
    parameter = torch.from_numpy(network)
    parameter.grad = torch.zeros_like(parameter)
    optimiser, batches = torch.optim.AdamW([parameter], weight_decay=decay, maximize=True), len(weights) // batch + 1
    for epoch in range(epochs):
        loss = 0.0
        for index, chosen in enumerate(np.array_split(source.permutation(len(weights)), batches)):
            optimiser.param_groups[0]["lr"] = step * (1 - (epoch + index / batches) / epochs)
            loss += descend(network, examples, chosen, parameter.grad.zero_().numpy(), *scratch)
            optimiser.step()
    print(f"tree: {len(weights)} nodes, log loss {loss / weights.sum():.4f}")
    return network


def chain_steps(cases):
    for (_, context, results), memory in cases:
        chains, text = Chains(1, 8192, 1, 0, memory=memory), text_of(context, results)
        for length in range(len(context.prompt) + 1, len(text)):
            chains.draft(text[None], [length])
            yield chains, text[length]
        if memory is not None:
            memory.add(text)


def fit_chain(steps, blocks):
    """Maximum likelihood. Each of the `blocks` of features stays near their mean, so rare ones borrow."""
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
    groups, weights = torch.tensor(groups), torch.zeros(PRIORS["chain"].shape, requires_grad=True)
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
    print(f"chain: {count} tokens, log loss {loss().item():.4f}")
    return weights.detach().numpy()


def save():
    sets = []
    for name, sources in {"tree": TREE_SOURCES, "chain": CHAIN_SOURCES}.items():
        weights = PRIORS[name].astype(float).round(2) + 0.0  # The sum turns -0.0 into 0.0.
        parts = np.split(weights, np.cumsum(list(sources.values())))
        lines = [f'  "{source}": {json.dumps(part.tolist())}' for source, part in zip(sources, parts)]
        sets.append(f' "{name}": {{\n' + ",\n".join(lines) + "\n }")
    PRIORS_FILE.write_text("{\n" + ",\n".join(sets) + "\n}\n")


def fit(runs, names):
    if "tree" in names:
        # The evidence does not depend on the weights, so any of the right shape will do for collecting it.
        PRIORS["tree"] = np.zeros((sum(TREE_SOURCES.values()), 2, UNITS), np.float32)
        PRIORS["tree"] = fit_tree(packed(tree_examples(tree_cases(runs))))
    if "chain" in names:
        cases = [*((run, None) for run in runs), *with_memories(runs)]
        PRIORS["chain"] = fit_chain(chain_steps(cases), len(CHAIN_SOURCES) - 1)
    save()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record")
    recording.add_argument("model")
    recording.add_argument("prompts", type=Path)
    recording.add_argument("output", type=Path)
    recording.add_argument("--per-category", type=int, default=10)
    recording.add_argument("--skip", type=int, default=3, help="prompts of each category to keep for benchmarks")
    recording.add_argument("--dtype", default="float32")
    recording.add_argument("--temperature", type=float, default=0.0)
    for name in ("fit", "score"):
        replaying = commands.add_parser(name)
        replaying.add_argument("recordings", type=Path, nargs="+")
        replaying.add_argument("--only", choices=("tree", "chain"))
    args = parser.parse_args()
    if args.command == "record":
        return record(args)
    runs = [run for path in args.recordings for run in pickle.loads(path.read_bytes())]
    random.Random(0).shuffle(runs)
    names = [args.only] if args.only else ["tree", "chain"]
    if args.command == "fit":
        fit(runs, names)
    for draft_tokens, least_chance in itertools.product((5, 16), (0, 0.1, 0.2)) if "chain" in names else ():
        score_chains(runs, draft_tokens, least_chance)
    for budget in BUDGETS if "tree" in names else ():
        score_trees(runs, budget)
        score_trees(runs, budget, Memory())
    return None


if __name__ == "__main__":
    main()
