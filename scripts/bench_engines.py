"""Measure the engines' adapters. Contenders take turns, so that a change in the machine's load hits them all.

    python scripts/bench_engines.py steps                  # the proposer's own cost a step; needs no engine
    python scripts/bench_engines.py vllm                   # plain, vLLM's ngram, and anpd
    python scripts/bench_engines.py llama-cpp              # plain, the bundled prompt lookup, and anpd
    python scripts/bench_engines.py record calls.json.gz   # vLLM's calls to the proposer, for the tests to replay

`scripts/engine.sh` installs an engine and runs a command with it. The models are of SmolLM2's family.
"""

import argparse
import gzip
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median
from types import SimpleNamespace

import numpy as np
from engine_runs import MODEL, PROPOSER, LlamaCpp, Vllm, built_in_prompts, chat_ids, write_gguf

from anpd.engines.llama_cpp import DraftModel
from anpd.engines.vllm import Proposer


def passages(length, random):
    """Text in which common words recur and about half is copied from earlier, as a stand-in for real requests."""
    text = (random.zipf(1.2, length) % 50_000).astype(np.int32)
    for at in range(64, length - 32, 32):
        start, size = random.integers(at - 32), random.integers(32)
        text[at : at + size] = text[start : start + size]
    return text


def steps(args):
    random, clock = np.random.default_rng(0), time.process_time if args.cpu_time else time.perf_counter
    contexts, count, rows = (256, 2048, 16_384, 100_000), 100, args.rows
    longest = contexts[-1] + 3 * count + rows
    config = SimpleNamespace(
        speculative_config=SimpleNamespace(num_speculative_tokens=args.draft_tokens),
        scheduler_config=SimpleNamespace(max_num_seqs=rows),
        model_config=SimpleNamespace(max_model_len=longest, get_vocab_size=lambda: 50_000),
    )
    text = passages(2 * longest, random)
    tokens = np.stack([text[start : start + longest] for start in random.integers(longest, size=rows)])
    proposers, costs, drafted = {context: Proposer(config) for context in contexts}, defaultdict(list), defaultdict(int)
    ballast = np.zeros(64 << 20, np.uint8)
    for step in range(count):
        for context, proposer in proposers.items():
            lengths = (context + 2 * step + np.arange(rows)).astype(np.int32)
            sampled = [[0, 0]] * rows
            ballast += 1  # A model's pass leaves nothing of ours in the processor's caches.
            start = clock()
            drafts = proposer.propose(sampled, lengths, tokens)
            costs[context].append(1000 * (clock() - start))
            drafted[context] += sum(map(len, drafts))
    for context, (_, *rest) in costs.items():
        start = clock()
        proposers[context].propose(sampled, np.full(rows, context, np.int32), tokens)  # all new
        first = 1000 * (clock() - start)
        print(
            f"{rows} rows of {context} tokens: median {median(rest):.2f} ms a step, 95th centile "
            f"{np.percentile(rest, 95):.2f}; {drafted[context] / rows / count:.1f} drafted a row; "
            f"{first / rows:.3f} ms to take in a new request"
        )


def report(engines, answers, seconds):
    for name, engine in engines.items():
        tokens, counts = sum(map(len, answers[name])), engine.counts
        same = sum(ours == plain for ours, plain in zip(answers[name], answers["plain"]))
        gain = geometric_mean(plain / ours for ours, plain in zip(seconds[name], seconds["plain"]))
        print(
            f"{name}: {tokens / sum(seconds[name]):.1f} tokens a second, {gain:.2f}x plain (geometric mean); "
            f"{tokens / (tokens - counts['accepted']):.3f} tokens a pass; {counts['accepted']} of "
            f"{counts['drafted']} drafted tokens accepted; {same} of {len(answers[name])} answers as plain"
        )


def in_turn(engines, turn):
    names = list(engines)
    return [(name, engines[name]) for name in names[turn % len(names) :] + names[: turn % len(names)]]


def vllm(args):
    length = {"num_speculative_tokens": args.draft_tokens}
    lookup = {"method": "ngram", "prompt_lookup_min": args.lookup[0], "prompt_lookup_max": args.lookup[1]}
    configs = {"plain": None, "ngram": lookup | length, "anpd": PROPOSER | length}
    engines = {name: Vllm(config, args.rows, args.model) for name, config in configs.items()}
    prompts, answers, seconds = chat_ids(built_in_prompts(), args.model), defaultdict(list), defaultdict(list)
    for engine in engines.values():
        engine.answer(prompts[:1], [8])
        engine.counts.clear()
    for turn, batch in enumerate([prompts[::2], prompts[1::2]] * args.rounds):
        for name, engine in in_turn(engines, turn):
            start = time.perf_counter()
            answers[name] += engine.answer(batch, [args.new_tokens] * len(batch))
            seconds[name].append(time.perf_counter() - start)
    report(engines, answers, seconds)


def llama_cpp(args):
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    drafters = {
        "plain": None,
        "lookup of 10": LlamaPromptLookupDecoding(),
        "lookup of 2": LlamaPromptLookupDecoding(num_pred_tokens=2),  # what its authors advise for a CPU
        "anpd": DraftModel(),
    }
    with tempfile.TemporaryDirectory() as folder:
        path = args.gguf or write_gguf(f"{folder}/model.gguf")
        engines = {name: LlamaCpp(path, drafter, args.threads) for name, drafter in drafters.items()}
    prompts, answers, seconds = chat_ids(built_in_prompts(args.per_category)), defaultdict(list), defaultdict(list)
    for engine in engines.values():
        engine.answer(prompts[0], 4)
        engine.counts.clear()
    for turn, prompt in enumerate(prompts):
        for name, engine in in_turn(engines, turn):
            engine.llm.reset()
            start = time.perf_counter()
            answers[name].append(engine.answer(prompt, args.new_tokens))
            seconds[name].append(time.perf_counter() - start)
    report(engines, answers, seconds)


def record(args):
    calls, propose = [], Proposer.propose

    def recorded(self, sampled, lengths, tokens, **named):
        rows = [tokens[row, : lengths[row] + 8].tolist() for row in range(len(tokens))]  # with what is left over
        calls.append({"sampled": [list(ids) for ids in sampled], "lengths": lengths.tolist(), "rows": rows})
        return propose(self, sampled, lengths, tokens, **named)

    Proposer.propose = recorded
    engine = Vllm(PROPOSER | {"num_speculative_tokens": 4}, 3, max_num_batched_tokens=64)
    prompts = chat_ids(built_in_prompts(1))
    prompts.append(prompts[-1])
    answers = engine.answer(prompts, [20 + 13 * index % 30 for index in range(len(prompts))])
    texts = [prompt + answer for prompt, answer in zip(prompts, answers)]
    args.output.write_bytes(gzip.compress(json.dumps({"calls": calls, "texts": texts}).encode(), mtime=0))
    print(f"{len(calls)} calls;", dict(engine.counts))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)

    def command(function, **defaults):
        added = commands.add_parser(function.__name__.replace("_", "-"))
        added.set_defaults(run=function)
        for name, default in defaults.items():
            added.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
        return added

    command(steps, rows=256, draft_tokens=5).add_argument("--cpu-time", action="store_true", help="for a busy machine")
    lookup = command(vllm, model=MODEL, rows=4, draft_tokens=5, new_tokens=96, rounds=1)
    lookup.add_argument("--lookup", type=int, nargs=2, default=(2, 4), metavar=("MIN", "MAX"))
    command(llama_cpp, threads=2, per_category=2, new_tokens=96).add_argument("--gguf", help="else one is made")
    command(record).add_argument("output", type=Path)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
