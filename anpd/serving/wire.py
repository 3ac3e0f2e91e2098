"""Strict JSON, in and out. Every reply and event is encoded here."""

import json
import re
import sys
from typing import Any

from starlette.responses import Response

MOST_NESTING = 256  # Deeper values could exhaust Python's stack wherever they are copied or encoded.
_RETRY_SECONDS = 5
_SURROGATE = re.compile("[\ud800-\udfff]")


def check(name: str, value: Any) -> None:
    """Raise ValueError if the request's field `name` holds what Python's parser takes and a reply could not repeat."""
    if is_deeper_than(value, MOST_NESTING):
        raise ValueError(f"{name} is nested more than {MOST_NESTING} levels deep. Flatten it.")
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise ValueError(f"{name} holds NaN, or a number too large for 64 bits. Send finite numbers.") from None
    if lone := _SURROGATE.search(text):
        raise ValueError(f"{name} is malformed: it holds a lone surrogate, {lone[0]!a}. Send whole characters.")


def is_deeper_than(value: Any, levels: int) -> bool:
    level = [value]
    for _ in range(levels + 1):
        containers = (item for item in level if isinstance(item, list | dict))
        level = [part for item in containers for part in (item.values() if isinstance(item, dict) else item)]
    return bool(level)


def dumps(value: Any) -> str:
    """JSON that every parser takes. NaN becomes null, an infinity the largest number, and a lone surrogate U+FFFD."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        finite = {"NaN": None, "Infinity": sys.float_info.max, "-Infinity": -sys.float_info.max}
        text = json.dumps(json.loads(json.dumps(value), parse_constant=finite.get), ensure_ascii=False)
    # Some clients split a stream wherever Unicode sees the end of a line, so those characters are escaped.
    text = re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)
    return _SURROGATE.sub("\ufffd", text)


def reply(value: Any, status: int = 200) -> Response:
    return Response(dumps(value), status, media_type="application/json")


def error(status: int, message: str, code: str | None = None) -> dict[str, Any]:
    """An error in OpenAI's form. Programs tell some errors apart by their `code`."""
    category = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": category, "param": None, "code": code}}


def refusal(status: int, message: str, code: str | None = None) -> Response:
    response = reply(error(status, message, code), status)
    if status == 429:
        response.headers["Retry-After"] = str(_RETRY_SECONDS)
    return response
