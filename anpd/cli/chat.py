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
from anpd.frontend import fit, models
from anpd.model.prefill.prompt_cache import PromptCache
from anpd.ngram.memory import Memory


class Chat:
    """One conversation: its messages so far, and the prompt cache that holds them."""

    def __init__(self, loaded: models.Loaded, memory: Memory, args: Namespace) -> None:
        self._loaded, self._args = loaded, args
        self._turns: list[dict[str, str]] = []
        # The other half of the free memory is for the KV cache of the turn that is running.
        room = fit.room_on(loaded.model.device)
        self._cache = PromptCache(max(1, room.free / 2**21)) if room else PromptCache()
        settings = {"draft_tokens": args.draft_tokens, "memory": memory, "prompt_cache": self._cache}
        self._assistant = assistant_for(args.draft_bits, **settings)

    def forget(self) -> None:
        self._turns = []
        self._cache.clear()

    def answer(self, message: str) -> None:
        loaded, args = self._loaded, self._args
        turns = [*self._turns, {"role": "user", "content": message}]
        text = loaded.templated(turns, add_generation_prompt=True)
        inputs = loaded.check_length(loaded.encode([text], templated=True), args.max_new_tokens)
        options = loaded.options(args.max_new_tokens, args.temperature) | {"cache_implementation": None}
        with Printer(loaded.tokenizer) as printer:
            ids = loaded.model.generate(**inputs, **options, assistant=self._assistant, streamer=printer)
        say(str(self._assistant.stats), "dim", stderr=True)
        reply = loaded.tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        self._turns = [*turns, {"role": "assistant", "content": reply}]


def chat(args: Namespace) -> None:
    source = models.source_of(args.model, args.bits, args.gguf_file)
    tokenizer = models.load_tokenizer(source)
    if not tokenizer.chat_template:
        raise UserError(f"{args.model} has no chat template. Choose an instruct model, or use `anpd generate`.")
    file = memories.open_to_update(args.memory, tokenizer) if args.memory else None
    memory = file.memory if file else Memory()
    loaded = models.load(source, args.dtype, args.device, tokenizer)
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
                    conversation.forget()
                elif message:
                    conversation.answer(message)
            except recoverable as error:
                if isinstance(error, UserError):
                    say(f"{error} /new starts afresh.", "red", stderr=True)
                else:
                    say("Stopped; that turn is forgotten.", "dim", stderr=True)
