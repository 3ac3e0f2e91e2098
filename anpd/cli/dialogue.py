"""What `anpd generate` and `anpd chat` share: `--system`, `--file` and `--no-think`, and printing one reply."""

from argparse import Namespace
from typing import Any

from anpd.assistants import Assistant
from anpd.chat.history import Message
from anpd.chat.reply import Reply
from anpd.chat.template import NO_THINKING, Template
from anpd.cli.files import STANDARD_INPUT, read_text
from anpd.cli.printer import Printer
from anpd.cli.terminal import say
from anpd.errors import UserError, explained
from anpd.frontend import models
from anpd.frontend.text_stream import TextStream
from anpd.loading.source import Source


def attached(args: Namespace) -> list[str]:
    """The text of each `--file`. If there are several, each begins with its file's name."""
    if [*args.file, getattr(args, "prediction", None)].count(STANDARD_INPUT) + (getattr(args, "prompt", "") == "-") > 1:
        raise UserError("Standard input can be read only once. Give - in one place.")
    texts = [read_text(path).rstrip("\n") for path in args.file]
    if empty := [path for path, text in zip(args.file, texts) if not text.strip()]:
        raise UserError(f"--file {empty[0]} is empty. Leave it out, or give another.")
    return texts if len(texts) == 1 else [f"{path}:\n{text}" for path, text in zip(args.file, texts)]


def check_fits(source: Source, tokenizer: Any, text: str) -> None:
    """Refuse a text that is far too long, before the weights are loaded."""
    limit = models.positions_of(models.config_of(source))
    if limit and (count := models.tokens_beyond(tokenizer, text, limit)):
        raise UserError(f"The prompt has over {count} tokens, and the model has {limit} positions. Shorten the prompt.")


class Dialogue:
    def __init__(self, loaded: models.Loaded, args: Namespace) -> None:
        self._loaded, self._args, variables = loaded, args, NO_THINKING if args.no_think else {}
        has_template = bool(loaded.tokenizer.chat_template)
        self._template = Template(loaded.tokenizer, variables, loaded.end_tokens) if has_template else None
        self._system = [{"role": "system", "content": args.system}] if args.system else []

    def answer(self, turns: list[Message], assistant: Assistant, **options: Any) -> Message:
        """Print the reply to `turns`, and return it as the next turn. With no template, the last is continued."""
        loaded, most = self._loaded, self._args.max_new_tokens
        prompt, reply = turns[-1]["content"], Reply(TextStream(loaded.tokenizer))
        if self._template:
            with explained("The model's chat template failed", "Fix the template, or use another model."):
                prompt = self._template.render([*self._system, *turns])
            reply = self._template.reply(prompt)
        inputs = loaded.check_length(loaded.encode([prompt], templated=bool(self._template)), most)
        options |= loaded.options(most, self._args.temperature)
        with Printer(reply) as printer:
            loaded.model.generate(**inputs, **options, assistant=assistant, streamer=printer)
        if len(printer.tokens) == most and printer.tokens[-1] not in loaded.end_tokens:
            is_reasoning = printer.reasoning and not printer.text
            cut, cure = ("reasoning", ", or add --no-think") if is_reasoning else ("answer", "")
            say(f"The {cut} was cut off at the limit of {most} tokens. Raise --max-new-tokens{cure}.", "yellow", True)
        say(str(assistant.stats), "dim", stderr=True)
        return {"role": "assistant", "content": printer.text} | (
            {"reasoning": printer.reasoning} if printer.reasoning else {}
        )
