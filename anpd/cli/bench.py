"""`anpd bench`: time every contender on every prompt.

The contenders alternate, so that a change in the machine's load affects them all alike.
"""

import contextlib
import dataclasses
import json
import platform
import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from anpd import __version__
from anpd.atomic import write_atomically
from anpd.cli import clients, contenders, conversation, llama_server, memories, report
from anpd.cli.contenders import Answer, Contender
from anpd.cli.conversation import Conversation
from anpd.cli.difference import first_difference
from anpd.cli.files import check_writable
from anpd.cli.prompts import BUILT_IN, Prompt, read_prompts
from anpd.cli.report import Run
from anpd.cli.terminal import Progress, say
from anpd.defaults import CONTENDERS, NO_CACHE, PLAIN
from anpd.errors import UserError, explained, shown_to_user
from anpd.frontend import models
from anpd.kernels import selection

_WARM_UP = "Count to twenty in words: one, two, three, four, five, six, seven, eight, nine, ten. " * 3
_Lineup = dict[str, Contender]  # by name
_Call = dict[str, Any]  # arguments for `generate`


def bench(args: Namespace) -> None:
    _check_conversation(args)
    _check_clients(args)
    prompts = read_prompts(args.prompts or BUILT_IN, args.per_category)
    source = models.source_of(args.model, args.bits, args.gguf_file)
    own = [models.path_of(source)] if source.is_gguf else []
    ggufs = args.gguf or (own if args.llama_server else [])
    if args.json:
        check_writable(args.json)
        for given in (args.prompts, args.memory, *ggufs, *own):
            if isinstance(given, Path) and given.resolve() == args.json.resolve():
                raise UserError(f"--json would overwrite {given}. Name another file.")
    servers = llama_server.commands(args.llama_server, ggufs, args.llama_args)
    sizes = args.draft_tokens or ["auto"]
    if args.heads and not (args.heads.count("/") == 1 or Path(args.heads).expanduser().exists()):
        raise UserError(f"There are no heads at {args.heads}. `anpd train-heads` makes some.")
    if args.samples > 1 and args.temperature < models.LEAST_TEMPERATURE:
        raise UserError("Greedy answers to one prompt are all the same. Give --samples a --temperature, such as 0.7.")
    if (is_batch := args.batch_size * args.samples > 1) and servers:
        raise UserError("llama.cpp is timed one answer at a time. Leave out --batch-size and --samples.")
    names = args.only or list(contenders.IN_CONVERSATION if args.conversation else CONTENDERS)
    if is_batch and "lookup" in names:
        say("Stock prompt lookup takes no batches, and is left out.", "dim", stderr=True)
        names = [name for name in names if name != "lookup"]

    sources = [source, models.source_of(args.draft_model)] if args.draft_model else [source]
    loaded, *drafts = models.load_together(sources, args.dtype, args.device, on_cpu="float32")
    options = loaded.options(args.max_new_tokens, args.temperature)
    options |= {"num_return_sequences": args.samples} if args.samples > 1 else {}
    talk = Conversation(loaded, args) if args.conversation else None
    batches = [] if talk else [prompts[at : at + args.batch_size] for at in range(0, len(prompts), args.batch_size)]
    calls = [loaded.inputs([p.text for p in batch], args.max_new_tokens) | options for batch in batches]
    if args.clients:
        if loaded.model.config.is_encoder_decoder:
            raise UserError(f"{args.model} is an encoder-decoder, which cannot be served. Leave out --clients.")
        return _report(clients, _setup(args, loaded), clients.run(args, loaded.model, calls, servers), args.json)
    lineup = contenders.in_process(loaded, names, sizes, args.draft_bits)
    draft = drafts[0] if drafts else None
    with shown_to_user(ValueError, OSError):
        lineup |= contenders.model_drafters(loaded, draft, args.layer_skip, args.heads, sizes[-1])
    saved = memories.load(args.memory, loaded.tokenizer) if isinstance(args.memory, Path) else None
    setup = _setup(args, loaded)
    with contextlib.ExitStack() as stack:
        for name, server in servers.items():
            longest = talk.length if talk else max(call["input_ids"].shape[1] for call in calls) + args.max_new_tokens
            top_k = loaded.model.generation_config.top_k or 50
            lineup[name] = stack.enter_context(llama_server.serve(server, longest + 256, top_k, talk is not None))
        say("Warming up.", "dim", stderr=True)
        # The real prompts are known to fit the model, so the warm-up prompt is cut to their length.
        warm_up = _WARM_UP[: max(len(prompt.text) for prompt in prompts)]
        if talk:
            lineup = talk.remembering(lineup)
        _warm_up(lineup, loaded.inputs([warm_up] * min(args.batch_size, len(prompts)), 1) | options)
        if args.memory:  # The memory joins after the warm-up, so that it does not learn the warm-up's text.
            lineup["memory"] = contenders.with_memory(loaded, saved, sizes[-1])
        parts = talk.run(lineup) if talk else _measure(lineup, setup["reference"], batches, calls, args.seed)
        _report(conversation if talk else report, setup, parts, args.json)


def _report(form: Any, setup: dict[str, Any], parts: Iterator[list[Any]], path: Path | None) -> None:
    """Gather the runs, and have the module `form` sum them up. Those that ended before a Ctrl-C are still reported."""
    runs = list[Any]()
    try:
        for finished in parts:
            runs += finished
    finally:
        if runs:
            form.show(setup, runs)
        if runs and path:
            _save(path, setup, form.summary(runs), runs)


def _check_clients(args: Namespace) -> None:
    others = "conversation", "only", "memory", "draft_bits", "draft_model", "layer_skip", "heads"
    given = [name for name in others if getattr(args, name) is not None] + [
        name for name in ("batch_size", "samples") if getattr(args, name) > 1
    ]
    if args.clients and given:
        raise UserError(f"--clients has contenders of its own. Leave out --{given[0].replace('_', '-')}.")


def _check_conversation(args: Namespace) -> None:
    if not args.conversation and NO_CACHE in (args.only or ()):
        raise UserError("no-cache differs from anpd only in a conversation. Add --conversation.")
    given = {"--prompts": args.prompts, "--per-category": args.per_category, "--memory": args.memory}
    for flag, value in (given | {"--batch-size": args.batch_size > 1, "--samples": args.samples > 1}).items():
        if args.conversation and value:
            raise UserError(f"--conversation has one text of its own. Leave out {flag}.")


def _warm_up(lineup: _Lineup, call: _Call) -> None:
    """Run each contender once. If transformers' own drafting fails, it is removed from `lineup`."""
    for name in list(lineup):
        try:
            lineup[name](call | {"max_new_tokens": min(32, call["max_new_tokens"])}, 0)
        except (ValueError, RuntimeError) as error:
            if name not in contenders.STOCK:  # For example, the Medusa heads may belong to another model.
                raise UserError(f"{name} cannot run. {error}") from error
            say(f"Stock {contenders.STOCK[name]} fails here, and is left out: {error}", "dim", stderr=True)
            del lineup[name]


def _measure(
    lineup: _Lineup, reference: str, batches: list[list[Prompt]], calls: list[_Call], seed: int
) -> Iterator[list[Run]]:
    """Yield the runs of each batch. The contenders take turns at going first."""
    names = list(lineup)
    with Progress("runs", len(batches) * len(names)) as progress:
        for index, (batch, call) in enumerate(zip(batches, calls)):
            answers, turn = {}, index % len(names)
            for name in names[turn:] + names[:turn]:
                answers[name] = lineup[name](call, seed + index)
                progress.advance(1)
            yield [_compare(batch, name, answers[name], answers[PLAIN], answers[reference]) for name in names]


def _compare(batch: list[Prompt], name: str, answer: Answer, plain: Answer, reference: Answer) -> Run:
    """Describe `answer`: how much faster it was than plain decoding, and where it first differs from the reference."""
    difference, gap = first_difference(answer.rows, reference.rows, reference.logits) or (None, None)
    tokens, plain_tokens = (sum(map(len, side.rows)) for side in (answer, plain))
    return Run(
        prompt="+".join(prompt.id for prompt in batch),
        category="+".join(dict.fromkeys(prompt.category for prompt in batch)),
        contender=name,
        tokens=tokens,
        longest=max(map(len, answer.rows)),
        passes=answer.passes,
        seconds=answer.seconds,
        speed_up=(max(tokens, 1) / answer.seconds) / (plain_tokens / plain.seconds),
        first_difference=difference,
        logit_gap=gap,
        reason=answer.reason,
        slowed_by=answer.slowed_by,
    )


def _setup(args: Namespace, loaded: models.Loaded) -> dict[str, Any]:
    """Describe the model, the machine and the settings, for the report's heading and the JSON file."""
    device = loaded.model.device
    hardware = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        hardware = named[1] if named else hardware
    hardware = f"{hardware} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    return {
        "model": " ".join(filter(None, (args.model, args.gguf_file, args.bits and f"in {args.bits} bits"))),
        "dtype": str(loaded.model.dtype).removeprefix("torch."),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else hardware,
        "reference": contenders.reference_for(loaded),
        "max_new_tokens": args.max_new_tokens,
        "temperature": args.temperature,
        "batch_size": args.batch_size,
        "samples": args.samples,
        "conversation": args.conversation,
        "clients": args.clients,
        "kernels": selection.setting(),
        "versions": {
            "anpd": __version__,
            "torch": torch.__version__,
            "transformers": transformers.__version__,
        },
    }


def _save(path: Path, setup: dict[str, Any], summary: dict[str, Any], runs: list[Any]) -> None:
    document = {
        "format": 1,
        **setup,
        "summary": summary,
        "runs": list(map(dataclasses.asdict, runs)),
    }
    with explained(f"Cannot write {path}", "Free some space, or name another file.", OSError):
        write_atomically(path, json.dumps(document, indent=1).encode() + b"\n")
