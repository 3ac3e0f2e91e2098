"""The paths that generate text, for the server and for a batch file alike."""

from typing import Any

from anpd import errors
from anpd.serving import completions, responses, wire
from anpd.serving.job import Delta
from anpd.serving.planner import Planner, TooLong
from anpd.serving.worker import log

Endpoint = completions.Chat | completions.Completion | responses.Response
CHAT, COMPLETIONS, RESPONSES = PATHS = "/v1/chat/completions", "/v1/completions", "/v1/responses"


class Failure(Exception):
    """A request has no answer. `status` is the HTTP status that says why, and `code` is OpenAI's name for the cause."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @property
    def body(self) -> dict[str, Any]:
        return wire.error(self.status, str(self), self.code)

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """The failure for an error that came while an answer was generated."""
        return cls(400, str(error)) if isinstance(error, ValueError) else cls.unforeseen(error)

    @classmethod
    def unforeseen(cls, error: BaseException) -> "Failure":
        log(f"a request failed with {type(error).__name__}")
        return cls(500, f"Generating failed: {errors.summary(error)}")


def plan(path: str, body: dict[str, Any], planner: Planner, name: str, history: responses.History) -> Endpoint:
    """Check a request, and make its job. Raise `Failure` if it is refused."""
    try:
        if path == RESPONSES:
            return responses.Response(body, planner, name, history)
        return (completions.Chat if path == CHAT else completions.Completion)(body, planner, name)
    except ValueError as error:
        raise Failure(400, str(error), "context_length_exceeded" if isinstance(error, TooLong) else None) from error
    except ChildProcessError as error:
        raise Failure.unforeseen(error) from error
    except BaseException as error:  # A chat template may raise any error.
        errors.raise_unless_fault(error)
        cause = errors.summary(error)
        raise Failure(400, f"The request is malformed ({cause}). Compare it with OpenAI's API.") from error


def whole(endpoint: Endpoint, deltas: list[Delta]) -> dict[str, Any]:
    """The answer of a request that is not streamed."""
    for delta in deltas:
        # The endpoint collects the answer as a side effect. Its events are only needed for a stream.
        list(endpoint.add(delta))
    return endpoint.whole()
