"""The random numbers of the coming columns, read ahead from a copy of the generator.

`torch.multinomial` takes the largest chance / noise, and its noise does not depend on the chances. So a row's sampled
token can be known before the other rows have theirs.
"""

import functools
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor


class _Column(NamedTuple):
    before: Tensor  # the generator's state
    noise: Tensor  # [rows, vocabulary]
    after: Tensor


class Noise:
    """Only `spend` changes the real generator, which is the device's own if `generator` is None."""

    def __init__(self, generator: torch.Generator | None, device: torch.device, rows: int) -> None:
        self._real, self._device, self._rows = generator or _default_generator(device), device, rows
        self._columns = deque[_Column]()

    @property
    def is_known(self) -> bool:
        """Whether torch draws in that way on this device. It is torch's habit, and not its promise."""
        return self._real is not None and _draws_by_noise(self._device)

    def after(self, columns: int, vocabulary: int) -> Tensor:
        """The noise that follows so many more columns."""
        assert self._real is not None
        while len(self._columns) <= columns:
            before = self._columns[-1].after if self._columns else self._real.get_state()
            copy = torch.Generator(self._device).set_state(before)
            self._columns.append(_Column(before, _drawn(copy, self._rows, vocabulary), copy.get_state()))
        return self._columns[columns].noise

    def spend(self) -> bool:
        """Take the generator past the next column, as a draw would, unless something else has drawn from it."""
        if self._real is None or not self._is_current():
            return False
        self._real.set_state(self._columns.popleft().after)
        return True

    def follow_a_draw(self) -> None:
        """Drop the column that a real draw has used, or all if the generator has gone another way."""
        if self._columns:
            self._columns.popleft()
        if not self._is_current():
            self._columns.clear()

    def _is_current(self) -> bool:
        return bool(self._columns and self._real and torch.equal(self._columns[0].before, self._real.get_state()))


def _default_generator(device: torch.device) -> torch.Generator | None:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator if device.type == "cpu" else None


def _drawn(generator: torch.Generator, rows: int, vocabulary: int) -> Tensor:
    noise = torch.empty((rows, vocabulary), dtype=torch.float32, device=generator.device)
    return noise.exponential_(generator=generator)


@functools.cache
def _draws_by_noise(device: torch.device) -> bool:
    one, other = (torch.Generator(device).manual_seed(0) for _ in range(2))
    chances = torch.linspace(0, 1, 5 * 3001, dtype=torch.float32, device=device).view(5, -1)
    drawn = torch.multinomial(chances, 1, generator=one)[:, 0]
    foreseen = (chances / _drawn(other, *chances.shape)).argmax(-1)
    return torch.equal(drawn, foreseen) and torch.equal(one.get_state(), other.get_state())
