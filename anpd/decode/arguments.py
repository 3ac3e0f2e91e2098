"""Convert `generate`'s numeric settings to Python numbers, which the decoding loop needs for counting and indexing.

transformers only compares and adds most settings, so it accepts a float, a numpy number or a tensor. The logits
processors are already built when this runs, so their behaviour cannot change. The caller's objects are copied and never
altered.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import transformers

from anpd.model.compat import UNLIMITED

_Conversions = dict[str, Callable[[Any], float]]


def _number(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)


def _count(value: Any) -> int:
    """Round `value` up, since a limit of 20.5 tokens is reached at 21. Infinity and NaN are never reached."""
    number = _number(value)
    return math.ceil(max(number, -UNLIMITED)) if number < UNLIMITED else UNLIMITED


_EVERY_CALL: _Conversions = dict.fromkeys(("max_length", "max_new_tokens", "num_return_sequences"), _count)
_SAMPLING: _Conversions = {"top_k": _count, "temperature": _number, "top_p": _number, "min_p": _number}


def with_python_numbers(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return `_sample`'s keyword arguments with their numbers converted. Their meaning stays the same."""
    config = kwargs["generation_config"]
    criteria = transformers.StoppingCriteriaList(
        _converted(each, {"max_length": _count}) if type(each) is transformers.MaxLengthCriteria else each
        for each in kwargs["stopping_criteria"]
    )
    config = _converted(config, _EVERY_CALL | _SAMPLING if config.do_sample else _EVERY_CALL)
    return kwargs | {"generation_config": config, "stopping_criteria": criteria, "use_cache": bool(kwargs["use_cache"])}


def _converted(settings: Any, conversions: _Conversions) -> Any:
    settings = copy.copy(settings)
    for name, convert in conversions.items():
        if (value := getattr(settings, name, None)) is not None:
            setattr(settings, name, convert(value))
    return settings
