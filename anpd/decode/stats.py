"""What a call did."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Stats:
    tokens: int = 0  # new tokens, summed over the rows; padding does not count
    passes: int = 0  # passes of the whole model, the prefill included
    drafted: int = 0  # tokens that a pass checked
    accepted: int = 0  # drafted tokens that were right
    mode: str = "plain"  # "tree", "chain" or "plain"
    reason: str | None = "the assistant has not been used yet"  # why the call used no better mode
    backend: str = field(default="eager", compare=False)  # of most passes: "replay", "cuda-graph", "compiled", "eager"
    slowed_by: tuple[str, ...] = field(default=(), compare=False)  # why they were not faster

    @property
    def tokens_per_pass(self) -> float:
        return self.tokens / self.passes if self.passes else 0.0

    def __str__(self) -> str:
        return (
            f"{self.tokens} tokens in {self.passes} passes ({self.tokens_per_pass:.2f} a pass), "
            f"{self.accepted} of {self.drafted} drafted tokens accepted, {self.mode} mode"
            + (f": {self.reason}" if self.reason else "")
            + (f"; slowed: {self.slowed_by[0]}" if self.slowed_by else "")
        )
