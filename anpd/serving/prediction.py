"""OpenAI's predicted outputs: the request's field, and the two counts in the answer's usage."""

from collections.abc import Sequence
from typing import Any

from anpd.serving.checks import is_text

_FORM = 'Give {"type": "content", "content": X}, where X is a string or a list of {"type": "text", "text": "..."}.'


def predicted_text(field: Any) -> str:
    if not isinstance(field, dict) or field.get("type") != "content":
        raise ValueError(f'prediction is not an object of type "content". {_FORM}')
    content: Any = field.get("content")
    if not is_text(content, types=("text",)):
        raise ValueError(f"The prediction's content is not text. {_FORM}")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def counts(prediction: Sequence[int], answer: Sequence[int]) -> dict[str, int]:
    """Count the prediction's accepted and rejected tokens. The accepted ones are the longest common subsequence.

    The counts depend only on the two texts, so they tell a client nothing about the memory or the machine.
    """
    places: dict[int, int] = {}
    for place, token in enumerate(answer):
        places[token] = places.get(token, 0) | 1 << place
    # `row` is one row of the usual table for the longest common subsequence, with a bit for each position of the
    # answer. A 0 marks each position at which the subsequence's length goes up by one.
    row = every = (1 << len(answer)) - 1
    for token in prediction:
        if hits := row & places.get(token, 0):
            row = ((row + hits) | (row - hits)) & every
    accepted = len(answer) - row.bit_count()
    return {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": len(prediction) - accepted}
