"""`anpd learn`: fill a memory from files, or from what the model says."""

import itertools
from argparse import Namespace
from os.path import realpath
from pathlib import Path
from typing import Any

import torch

from anpd.assistants import NGramAssistant
from anpd.cli import documents, memories, models
from anpd.cli.files import NotText
from anpd.cli.terminal import Progress, UserError, say
from anpd.ngram.memory import Memory

# The model finishes each of these into a request of its own, and then answers it.
_OPENINGS = (
    "What", "Write a", "How", "Explain", "Who", "Why", "Can you", "When", "Describe", "I", "Where",
    "Write a Python function", "Give me", "Which", "If", "Compose",
)  # fmt: skip
TOKENS = 8000
_ANSWER_TOKENS = 64  # Many short answers teach more than a few long ones.


def learn(args: Namespace) -> None:
    files = [file for file in documents.files_in(args.files) if realpath(file) != realpath(args.output)]
    tokenizer = models.load_tokenizer(args.model)
    memory = memories.load_or_begin(args.output, tokenizer, args.max_megabytes and args.max_megabytes << 20)
    before = memory._clock
    try:
        if args.files:
            _from_files(memory, files, tokenizer)
        else:
            _from_model(memory, models.load(args.model, args.dtype, args.device), args.tokens, args.seed + before)
    finally:  # What was learnt before a Ctrl-C is kept.
        if memory._clock > before:
            memories.save(memory, args.output)
            say(f"Learnt {memory._clock - before:,} tokens; {args.output} now holds {memory._clock:,}.")
    if memory._clock == before:
        raise UserError("There was no text to learn from. Give text, code or JSON Lines files, or none at all.")


def _from_files(memory: Memory, files: list[Path], tokenizer: Any) -> None:
    binary = unreadable = 0
    with Progress("files", len(files)) as progress:
        for file in files:
            try:
                memory.add(documents.texts_in(file, tokenizer))
            except NotText:
                binary += 1
            except UserError as error:
                unreadable += 1
                say(f"Skipped: {error}", "yellow", stderr=True)
            progress.advance(1)
    skipped = f"skipped {binary} binary" + (f" and {unreadable} unreadable" if unreadable else "")
    say(f"Read {len(files) - binary - unreadable} of {len(files)} files; {skipped}.")


def _from_model(memory: Memory, loaded: models.Loaded, tokens: int, seed: int) -> None:
    torch.manual_seed(seed)
    # A fixed draft size, since each drafted node's guesses are learnt whether it is accepted or not.
    assistant, openings = NGramAssistant(memory=memory, draft_tokens=1), itertools.cycle(_OPENINGS)
    with Progress("tokens", tokens) as progress:
        while progress.done < tokens:
            requests = _invent(loaded, list(itertools.islice(openings, 8)))
            call = loaded.inputs(requests, _ANSWER_TOKENS) | loaded.options(_ANSWER_TOKENS, 0)
            loaded.model.generate(**call, assistant=assistant)
            progress.advance(assistant.stats.tokens)


def _invent(loaded: models.Loaded, openings: list[str]) -> list[str]:
    tokenizer, texts = loaded.tokenizer, openings
    if loaded.model.config.is_encoder_decoder:
        return [f"{opening} {tokenizer.decode(torch.randint(tokenizer.vocab_size // 4, (3,)))}" for opening in openings]
    if tokenizer.chat_template:
        turns = [[{"role": "user", "content": opening}] for opening in openings]
        texts = loaded.templated(turns, continue_final_message=True)
    inputs = loaded.encode(texts, templated=bool(tokenizer.chat_template))
    ids = loaded.model.generate(**inputs, **loaded.options(24, 1.0), assistant=NGramAssistant(draft_tokens=0))
    endings = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return [opening + ending.partition("\n")[0] for opening, ending in zip(openings, endings)]
