"""`anpd chat`: a streaming chat that feeds the model only what is new in each turn."""

import re
import sys
from argparse import Namespace

import torch

from anpd.assistants import assistant_for
from anpd.chat.history import Message
from anpd.cli import dialogue, keyboard, memories
from anpd.cli.files import STANDARD_INPUT
from anpd.cli.terminal import say
from anpd.errors import UserError
from anpd.frontend import fit, models
from anpd.model.prefill.prompt_cache import PromptCache
from anpd.ngram.memory import Memory

_HELP = """/new       Forget the conversation.
/help      Show this list.
/exit      End the chat. So does Ctrl-D.
Ctrl-C     Stop an answer, and forget that turn.
Alt-Enter  Begin a new line. Pasted lines are one turn too."""


class Chat:
    """One conversation: its messages so far, and the prompt cache that holds them. `files` begin its first turn."""

    def __init__(self, loaded: models.Loaded, memory: Memory, files: list[str], args: Namespace) -> None:
        self._dialogue, self._files = dialogue.Dialogue(loaded, args), files
        self._turns: list[Message] = []
        # The other half of the free memory is for the KV cache of the turn that is running.
        room = fit.room_on(loaded.model.device)
        self._cache = PromptCache(max(1, room.free / 2**21)) if room else PromptCache()
        settings = {"draft_tokens": args.draft_tokens, "memory": memory, "prompt_cache": self._cache}
        self._assistant = assistant_for(args.draft_bits, **settings)

    def forget(self) -> None:
        self._turns = []
        self._cache.clear()

    def answer(self, message: str) -> None:
        text = "\n\n".join(filter(None, [message] if self._turns else [*self._files, message]))
        turns = [*self._turns, {"role": "user", "content": text}]
        self._turns = [*turns, self._dialogue.answer(turns, self._assistant, cache_implementation=None)]


def chat(args: Namespace) -> None:
    files = dialogue.attached(args)
    source = models.source_of(args.model, args.bits, args.gguf_file)
    tokenizer = models.load_tokenizer(source)
    if not tokenizer.chat_template:
        raise UserError(f"{args.model} has no chat template. Choose an instruct model, or use `anpd generate`.")
    dialogue.check_fits(source, tokenizer, "".join(files))
    file = memories.open_to_update(args.memory, tokenizer) if args.memory else None
    memory = file.memory if file else Memory()
    conversation = Chat(models.load(source, args.dtype, args.device, tokenizer), memory, files, args)
    torch.manual_seed(args.seed)
    is_input_spent = STANDARD_INPUT in args.file
    with memories.saving(file):
        if sys.stdin.isatty() or (is_input_spent and sys.stderr.isatty()):
            _talk(conversation)
        elif is_input_spent:
            conversation.answer("")
        else:  # Each piped line is a turn, and the first error ends the chat.
            for line in sys.stdin:
                if not _obey(conversation, line):
                    break


def _talk(conversation: Chat) -> None:
    say("/help lists the commands, and /exit ends the chat.", "dim", stderr=True)
    read = keyboard.reader()
    while True:
        say("", stderr=True)
        try:
            line = read()
        except EOFError:
            return
        except KeyboardInterrupt:
            say("/exit or Ctrl-D ends the chat.", "dim", stderr=True)
            continue
        try:
            if not _obey(conversation, line):
                return
        except UserError as error:
            say(f"{error} /new starts afresh.", "red", stderr=True)
        except KeyboardInterrupt:
            say("Stopped; that turn is forgotten.", "dim", stderr=True)


def _obey(conversation: Chat, line: str) -> bool:
    """Run a command or answer a message. Return whether the chat goes on."""
    command = line.strip()
    if command == "/new":
        conversation.forget()
    elif command == "/help":
        say(_HELP, stderr=True)
    elif re.fullmatch("/[a-z]+", command):
        if command != "/exit":
            say(f"There is no command {command}. /help lists them.", "yellow", stderr=True)
    elif command:
        conversation.answer(line.strip("\n").rstrip())  # The indent of pasted code is kept.
    return command != "/exit"
