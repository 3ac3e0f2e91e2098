"""Fit the weights of the drafter that engines use, and rewrite anpd/ngram/votes.json.

python scripts/fit_votes.py record MODEL PROMPTS answers.jsonl   # greedy answers, as token ids
python scripts/fit_votes.py fit answers.jsonl                    # maximum likelihood
python scripts/fit_votes.py score answers.jsonl                  # replay: tokens a pass, at several cuts
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np
import torch

from anpd import Memory
from anpd.cli import models
from anpd.cli.prompts import read_prompts
from anpd.ngram import votes
from anpd.ngram.chains import Chains


def record(args):
    loaded = models.load(args.model, "float32", None)
    with args.output.open("w") as output:
        for prompt in read_prompts(args.prompts, args.per_category):
            inputs = loaded.inputs([prompt.text], 128)
            ids = loaded.model.generate(**inputs | loaded.options(128, 0.0))[0].tolist()
            split = inputs["input_ids"].shape[1]
            print(json.dumps({"prompt": ids[:split], "answer": ids[split:]}), file=output, flush=True)


def steps(runs):
    """Yield the candidates before each token, and the token: alone, then with a memory of earlier runs."""
    memory = Memory()
    asked = [run for index, first in enumerate(runs) for run in [first, runs[index - 3]][: 1 + (index % 8 == 7)]]
    for chains, cases in ((Chains(1, 8192, 1, 0), runs), (Chains(1, 8192, 1, 0, memory=memory), asked)):
        for run in cases:
            text = np.array([run["prompt"] + run["answer"]], np.int32)
            for length in range(len(run["prompt"]) + 1, text.shape[1]):
                chains.draft(text, [length])
                yield chains._votes[0], text[0, length]
            if cases is asked:
                memory.add(text[0])


def fit(runs):
    parts = []
    for step, (found, token) in enumerate(steps(runs)):
        ids, kinds, traits = (found[name][: found["count"]].copy() for name in ("ids", "kind", "traits"))
        parts.append((np.full(len(ids), step), kinds, traits, ids == token))
    groups, kinds, traits, hits = (torch.from_numpy(np.concatenate(column)) for column in zip(*parts))
    # Each kind's weights are the shared ones plus a small difference, so that rare kinds borrow from the rest.
    shared, own = (torch.zeros(rows, traits.shape[1], requires_grad=True) for rows in (1, len(votes.WEIGHTS)))
    optimiser = torch.optim.LBFGS([shared, own], max_iter=200, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        scores = ((shared + own).index_select(0, kinds) * traits).sum(1)
        totals = torch.ones(len(parts)).index_add(0, groups, scores.clamp(max=60).exp())
        penalty = shared.square().sum() + 8 * own[:, 1:].square().sum() + 0.1 * own[:, 0].square().sum()
        value = (totals.log().sum() - scores[hits].sum() + penalty) / len(parts)
        value.backward()
        return value

    optimiser.step(loss)
    print(f"{len(parts)} tokens, log loss {loss().item():.4f}")
    votes.WEIGHTS[:] = (shared + own).detach().numpy()
    lines = [f" {json.dumps(row)}" for row in votes.WEIGHTS.astype(float).round(2).tolist()]
    votes.WEIGHTS_FILE.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def replay(runs, draft):
    """Tokens a pass (a geometric mean over the runs), then all passes, drafted tokens and accepted ones."""
    rates, passes, drafted, accepted = [], 0, 0, 0
    for run in runs:
        text = np.array(run["prompt"] + run["answer"], np.int32)
        length, before = len(run["prompt"]) + 1, passes
        while length < len(text):
            chain = draft(text[:length])
            right = int(np.cumprod([a == b for a, b in zip(chain, text[length:])]).sum())
            length, passes, drafted, accepted = length + right + 1, passes + 1, drafted + len(chain), accepted + right
        rates.append(len(run["answer"]) / (passes - before + 1))
    return float(np.exp(np.log(rates).mean())), passes, drafted, accepted


def score(runs):
    for draft_tokens in (5, 16):
        for cut in (0, 0.05, 0.1, 0.15, 0.2, 0.3):
            chains = Chains(1, 8192, draft_tokens, cut)
            counts = replay(runs, lambda text, chains=chains: chains.draft(text[None], [len(text)])[0])
            line = "up to {}, cut at {}: {:.3f} tokens a pass; {} passes, {} drafted, {} accepted"
            print(line.format(draft_tokens, cut, *counts))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record")
    recording.add_argument("model")
    recording.add_argument("prompts", type=Path)
    recording.add_argument("output", type=Path)
    recording.add_argument("--per-category", type=int, default=12)
    for name in ("fit", "score"):
        commands.add_parser(name).add_argument("answers", type=Path)
    args = parser.parse_args()
    if args.command == "record":
        return record(args)
    runs = [json.loads(line) for line in args.answers.read_text().splitlines()]
    random.Random(0).shuffle(runs)
    if args.command == "fit":
        fit(runs)
    return score(runs)


if __name__ == "__main__":
    main()
