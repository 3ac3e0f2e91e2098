"""The forms in which models set their reasoning apart from their answer."""

from dataclasses import dataclass

import regex

REASONING_KEYS = "reasoning_content", "thinking", "reasoning"  # Templates and clients use each of these.
_LONGEST_MARKER = 200  # characters


@dataclass(frozen=True)
class ReasoningForm:
    """The reasoning stands between the texts `opening` and `closing`."""

    opening: str
    closing: str
    sign: str  # A chat template or a vocabulary that holds this marker belongs to this form.
    is_first: bool = True  # whether only the start of a reply can open it; a later `opening` is then part of the answer
    headers: str | None = None  # a pattern for further markers, which belong to neither the reasoning nor the answer
    after: str = ""  # what the model writes after `closing`, whatever comes next
    before_answer: str = ""  # what the model writes just before its answer

    def write(self, reasoning: str) -> str:
        return self.opening + reasoning + self.closing + self.after

    def has_marker(self, spelling: str) -> bool:
        return spelling in self.opening + self.closing + (self.headers or "").replace("\\", "")

    def left_by(self, prompt: str) -> str:
        """The markers that `prompt` has already written of the reply: none, the opening, or both."""
        end = prompt[-_LONGEST_MARKER:].rstrip()
        if end.endswith(self.opening.strip()):
            return self.opening
        return self.write("") if end.endswith(self.closing.strip()) else ""

    def field(self) -> dict[str, str]:
        """The field of a response template that reads the reasoning, without the white space around the markers."""
        opening, closing = regex.escape(self.opening.strip()), regex.escape(self.closing.strip())
        start = r"\A\s*" if self.is_first else ""
        return {
            "open_pattern": rf"{start}{opening}\s*",
            # The indent of the answer's first line is kept.
            "close_pattern": rf"\s{{0,16}}{closing}(?:\s*\n| (?! ))?",
        }


FORMS = (
    ReasoningForm(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|channel|>",
        is_first=False,
        headers=r"<\|end\|>|<\|start\|>assistant|<\|channel\|>\w+(?: ?(?:<\|constrain\|>)? ?\w+)? ?<\|message\|>",
        after="<|start|>assistant",
        before_answer="<|channel|>final<|message|>",
    ),
    ReasoningForm("<|channel>thought\n", "\n<channel|>", "<channel|>", is_first=False),
    ReasoningForm("[THINK]", "[/THINK]", "[/THINK]"),
    ReasoningForm("<think>\n", "\n</think>\n\n", "</think>"),
    ReasoningForm("<seed:think>", "</seed:think>", "</seed:think>"),
)
