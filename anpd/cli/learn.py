"""`anpd learn`: fill a memory from files, or from the model's answers to requests that it invents."""

from argparse import Namespace
from os.path import realpath
from pathlib import Path
from typing import Any

import torch

from anpd.assistants import NGramAssistant
from anpd.cli import documents, folders, memories, self_talk
from anpd.cli.terminal import Progress, say
from anpd.errors import UserError
from anpd.frontend import models
from anpd.ngram.memory import Memory, corpus_of

_ANSWER_TOKENS = 64  # Many short answers teach more than a few long ones.


def learn(args: Namespace) -> None:
    files = [path for path in folders.files_in(args.files) if realpath(path) != realpath(args.output)]
    source = models.source_of(args.model, args.bits, args.gguf_file)
    tokenizer = models.load_tokenizer(source)
    file = memories.open_to_update(args.output, tokenizer, args.max_megabytes and args.max_megabytes << 20)
    corpus = corpus_of(file.memory)
    try:
        with memories.saving(file):
            if args.files:
                _from_files(file.memory, files, tokenizer)
            else:
                loaded = models.load(source, args.dtype, args.device, tokenizer)
                _from_model(file.memory, loaded, args.tokens, args.seed + corpus.tokens)
    finally:
        if file.learnt and file.is_saved:
            say(f"Learnt {file.learnt:,} tokens; {args.output} now holds {corpus.tokens:,}.")
            if corpus.is_full:
                say(
                    f"The memory is full at {corpus.max_bytes / 2**20:.0f} MiB, and has forgotten some of what it "
                    "learnt earliest. Run the command again with a larger --max-megabytes, or learn less text.",
                    "yellow",
                    stderr=True,
                )
    if not file.learnt:
        raise UserError("There was no text to learn from. Give text, code or JSON Lines files, or none at all.")


def _from_files(memory: Memory, files: list[Path], tokenizer: Any) -> None:
    with Progress("files", len(files)) as progress:
        for texts in documents.read_all(files, tokenizer):
            memory.add(texts)
            progress.advance(1)


def _from_model(memory: Memory, loaded: models.Loaded, tokens: int, seed: int) -> None:
    torch.manual_seed(seed)
    # Always draft one token, even where "auto" would not: the memory learns the model's guesses at each drafted node,
    # whether or not the node is accepted.
    assistant = NGramAssistant(memory=memory, draft_tokens=1)
    with Progress("tokens", tokens) as progress:
        for call in self_talk.requests(loaded, 8, _ANSWER_TOKENS):
            loaded.model.generate(**call, assistant=assistant)
            progress.advance(assistant.stats.tokens)
            if progress.done >= tokens:
                return
