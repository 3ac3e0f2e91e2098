"""`anpd chat`: a streaming chat that feeds the model only what is new in each turn."""

import contextlib
import sys
from argparse import Namespace

import torch

from anpd.assistants import assistant_for
from anpd.cli import memories
from anpd.cli.generate import Printer
from anpd.cli.terminal import say
from anpd.errors import UserError
from anpd.frontend import models
from anpd.frontend.prompt_cache import PromptCache
from anpd.model.compat import CACHE_NAME, UNLIMITED
from anpd.ngram.memory import Memory


class Chat:
    """One conversation: its messages so far, and the keys and values of its latest turn."""

    def __init__(self, loaded: models.Loaded, memory: Memory, args: Namespace) -> None:
        self._loaded, self._memory, self._args = loaded, memory, args
        self._turns: list[dict[str, str]] = []
        self._cache, self._resumes = PromptCache(UNLIMITED, loaded.model.config), False

    def answer(self, message: str) -> None:
        loaded, args = self._loaded, self._args
        turns = [*self._turns, {"role": "user", "content": message}]
        text = loaded.templated(turns, add_generation_prompt=True)
        inputs = loaded.check_length(loaded.encode([text], templated=True), args.max_new_tokens)
        ids, printer = inputs["input_ids"][0].tolist(), Printer(loaded.tokenizer)
        cache, reused = self._cache.find(None, ids)
        self._cache = PromptCache(UNLIMITED, loaded.model.config)  # Only the latest turn is worth its memory.
        assistant = assistant_for(args.draft_bits, draft_tokens=args.draft_tokens, memory=self._memory)
        options = loaded.options(args.max_new_tokens, args.temperature) | {"return_dict_in_generate": True}
        options |= {CACHE_NAME: cache, "cache_implementation": None}
        try:
            result = loaded.model.generate(**inputs, **options, assistant=assistant, streamer=printer)
        except BaseException:  # `generate` ends the printer's line only when it succeeds.
            printer.end()
            raise
        say(f"{assistant.stats}; {reused} prompt tokens were cached", "dim", stderr=True)
        # Once a call has taken drafts or been replayed, the model is proved to go on from a cache with several tokens.
        self._resumes |= assistant.stats.mode != "plain" or assistant.stats.backend == "replay"
        resumable = self._resumes and not loaded.model.config.is_encoder_decoder
        self._cache.keep(None, result.sequences[0].tolist(), result.get(CACHE_NAME), resumable)
        reply = loaded.tokenizer.decode(result.sequences[0, len(ids) :], skip_special_tokens=True)
        self._turns = [*turns, {"role": "assistant", "content": reply}]


def chat(args: Namespace) -> None:
    tokenizer = models.load_tokenizer(args.model)
    if not tokenizer.chat_template:
        raise UserError(f"{args.model} has no chat template. Choose an instruct model, or use `anpd generate`.")
    file = memories.open_to_update(args.memory, tokenizer) if args.memory else None
    memory = file.memory if file else Memory()
    loaded = models.load(args.model, args.dtype, args.device, tokenizer)
    conversation, interactive = Chat(loaded, memory, args), sys.stdin.isatty()
    torch.manual_seed(args.seed)
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (Importing it gives `input` line editing.)
        say("Ctrl-C stops an answer, /new forgets the conversation, and Ctrl-D ends.", "dim", stderr=True)
    # With piped input, the first error ends the chat.
    recoverable = (KeyboardInterrupt, UserError) if interactive else ()
    with memories.saving(file):
        while True:
            try:
                message = input("\n> " if interactive else "").strip()
            except EOFError:
                return
            try:
                if message == "/new":
                    conversation = Chat(loaded, memory, args)
                elif message:
                    conversation.answer(message)
            except recoverable as error:
                if isinstance(error, UserError):
                    say(f"{error} /new starts afresh.", "red", stderr=True)
                else:
                    say("Stopped; that turn is forgotten.", "dim", stderr=True)
