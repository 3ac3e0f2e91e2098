"""The figures that /metrics gives, in Prometheus's format."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from anpd.decode.stats import Stats

_COUNTED = {
    "prompt_tokens": "Tokens in the prompts of the answers that have ended",
    "cached_tokens": "Those of them that the prompt cache saved reading",
    "drafted": "Drafted tokens that were checked, in the answers that have ended",
    "accepted": "Those of them that were right",
}
_SECONDS = 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60, 300


class Metrics:
    """Each of the functions gives a number of answers, and is called on the web thread."""

    def __init__(self, running: Callable[[], int], waiting: Callable[[], int]) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        Gauge("anpd_answers_running", "Answers under way", registry=own).set_function(running)
        Gauge("anpd_answers_waiting", "Answers that wait for a place", registry=own).set_function(waiting)
        self.requests = Counter("anpd_requests", "Requests that reached the model", ["outcome"], registry=own)
        self.passes = Counter("anpd_passes", "Passes of the model; a shared one counts once", registry=own)
        self.tokens = Counter("anpd_generated_tokens", "Tokens that were generated", registry=own)
        self.first_token = Histogram(
            "anpd_first_token_seconds", "From a request's arrival to its first token", buckets=_SECONDS, registry=own
        )
        self._counters = {
            field: Counter(f"anpd_{field.removesuffix('_tokens')}_tokens", text, registry=own)
            for field, text in _COUNTED.items()
        }

    def count(self, stats: Stats) -> None:
        for field, counter in self._counters.items():
            counter.inc(getattr(stats, field))
