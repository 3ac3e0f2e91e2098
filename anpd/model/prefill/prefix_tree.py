"""A radix tree of the texts that one model has read. Texts with a common prefix share its keys and values."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

# [tokens, inputs]: each token's id, and then its other inputs, such as its position. Tokens match only if all agree.
Labels = NDArray[np.int64]
Tensors = dict[tuple[int, int], Tensor]  # [heads, tokens, size], by the layer and then 0 for keys or 1 for values

_BLOCK = 256  # A node holds at most this many tokens, so that splitting or dropping one is a small step.
_OVERHEAD = 400  # Python's objects take about this many bytes for each tensor and each node.
_FULL, _WINDOW, _STATE = "full", "window", "state"  # the parts of a node, which are fields of `Run`
_numbers = itertools.count()  # This numbers the nodes, and orders the uses of all trees.


class RecurrentState(NamedTuple):
    """A checkpoint of one row's recurrent layers. Nothing writes to it."""

    layers: dict[int, Any]
    size: int  # bytes
    lasting: bool = True  # If this is False, it is dropped once the same text has a later checkpoint.


class Run(NamedTuple):
    """What a KV cache holds for the tokens of one row from `start` to `end`. A text is a list of runs from token 0."""

    start: int
    end: int
    full: Tensors  # of the layers with full attention
    window: Tensors | None  # of the layers with a sliding window, or None if those have dropped these tokens
    state: RecurrentState | None  # after the last token

    def cut(self, start: int, end: int) -> "Run":
        """The part of this run between two places in the text, as views."""
        start, end = max(start, self.start), min(end, self.end)
        if (start, end) == (self.start, self.end):
            return self
        full, window = (
            tensors and {name: x[:, start - self.start : end - self.start] for name, x in tensors.items()}
            for tensors in (self.full, self.window)
        )
        return Run(start, end, full or {}, window, self.state if end == self.end else None)

    def copy(self) -> "Run":
        return self._replace(full=_cloned(self.full), window=self.window and _cloned(self.window))


def between(runs: Iterable[Run], start: int, end: int) -> list[Run]:
    return [run.cut(start, end) for run in runs if max(start, run.start) < min(end, run.end)]


def common_length(one: Labels, other: Labels) -> int:
    length = min(len(one), len(other))
    return int(np.append((one[:length] == other[:length]).all(1), False).argmin())


class Room(NamedTuple):
    limit: float  # the bytes that all trees may hold together
    make: Callable[[int], None]  # This drops the least recently used parts of all trees until that many bytes are free.


@dataclass(eq=False, slots=True)
class _Node:
    number: int
    edge: tuple[Hashable, bytes]  # the parent's number, or a text's key, and then the label of the first token
    labels: Labels
    run: Run


class PrefixTree:
    """The caller holds a lock. Stored tensors are never written to, so what `find` returns stays valid without it.

    A node's window and state can be dropped without the node. A node is always used later than its children, so the
    least recently used node is a leaf. No node refers to another, so a tree is freed as soon as it is dropped.
    """

    def __init__(self, weights: Hashable) -> None:
        self.weights, self.size = weights, 0
        self._nodes: dict[tuple[Hashable, bytes], _Node] = {}
        self._uses = OrderedDict[tuple[_Node, str], int]()  # when each part was last used, the oldest first

    @property
    def oldest_use(self) -> float:
        return next(iter(self._uses.values()), np.inf)

    def find(self, key: Hashable, labels: Labels, reach: int) -> list[Run]:
        """The longest known prefix of a text. The sliding windows `reach` back over that many tokens."""
        path, length = self._walk(key, labels)
        self._use(path, length, reach)
        return between((node.run for node in path), 0, length)

    def add(self, key: Hashable, labels: Labels, runs: list[Run], reach: int, room: Room) -> bool:
        """Copy in what the tree lacks of a text, as far as that fits. Return whether all of it did."""
        end, state = runs[-1].end, runs[-1].state
        path, known = self._walk(key, labels[:end])
        kept = self._use(path, known, reach)
        if known < end:
            blocks = [run for at in range(known, end, _BLOCK) for run in between(runs, at, at + _BLOCK)]
            new = _fitting(blocks, labels, room.limit - kept)
            # Without the checkpoint at their end, the tokens of a recurrent model would serve no call.
            if not new or (state and new[-1].end < end):
                return False
        elif state and kept + state.size > room.limit:
            return False
        else:
            new = []
        if path and known < path[-1].run.end and (new or state):
            path[-1] = self._split(path[-1], known)
            self._use(path, known, reach)
        needed = sum(_size_of_node(labels[run.start : run.end], run) for run in new)

        # A node that has dropped its window or its checkpoint gets that back.
        missing = list[tuple[_Node, str, Any]]()
        if state and not new and not ((old := path[-1].run.state) and old.lasting >= state.lasting):
            missing.append((path[-1], _STATE, state))
            needed += state.size
        for node in reversed(path):
            if node.run.window is None and runs[-1].start <= node.run.start and end - reach < node.run.end <= end:
                window = runs[-1].cut(node.run.start, node.run.end).window
                if kept + needed + _size(window) <= room.limit:
                    missing.append((node, _WINDOW, window))
                    needed += _size(window)

        room.make(needed)
        for node, part, value in missing:
            self._set(node, part, _cloned(value) if value and part == _WINDOW else value)
        for run in new:
            own = labels[run.start : run.end].copy()
            path.append(_Node(next(_numbers), (path[-1].number if path else key, own[0].tobytes()), own, run.copy()))
            self._insert(path[-1])
        for node in path[:-1] if state else ():
            if node.run.state and not node.run.state.lasting:
                self._set(node, _STATE, None)
        known = new[-1].end if new else known
        self._use(path, known, reach)
        return known == end

    def drop_oldest(self) -> None:
        node, part = next(iter(self._uses))
        if part == _FULL:
            self._remove(node)
        else:
            self._set(node, part, None)

    def _walk(self, key: Hashable, labels: Labels) -> tuple[list[_Node], int]:
        """The nodes along a text, and how many of its tokens they hold. The last node may go on differently."""
        path, length, parent = list[_Node](), 0, key
        while length < len(labels) and (node := self._nodes.get((parent, labels[length].tobytes()))):
            path.append(node)
            length, parent = length + common_length(node.labels, labels[length:]), node.number
            if length < node.run.end:
                break
        return path, length

    def _split(self, node: _Node, at: int) -> _Node:
        """Replace `node` by a new parent, which is returned, and a child that keeps the number and so the children."""
        first, rest = (labels.copy() for labels in np.split(node.labels, [at - node.run.start]))
        parent = _Node(next(_numbers), node.edge, first, node.run.cut(0, at).copy())
        edge, run = (parent.number, rest[0].tobytes()), node.run.cut(at, node.run.end).copy()
        change = _size_of_node(rest, run) - _size_of_node(node.labels, node.run)
        self._insert(parent)
        node.edge, node.labels, node.run, self._nodes[edge], self.size = edge, rest, run, node, self.size + change
        return parent

    def _use(self, path: list[_Node], length: int, reach: int) -> int:
        """Mark as used what a call needs to go on from the path's first `length` tokens, and return its bytes."""
        parts = [(node, _WINDOW) for node in path if node.run.window and node.run.end > length - reach]
        parts += [(node, _STATE) for node in path if node.run.state and node.run.end <= length][-1:]
        parts += [(node, _FULL) for node in reversed(path)]
        size = 0
        for node, part in parts:
            self._uses[node, part] = next(_numbers)
            self._uses.move_to_end((node, part))
            size += _size(getattr(node.run.cut(0, length), part))
        return size + sum(_OVERHEAD + node.labels[: length - node.run.start].nbytes for node in path)

    def _insert(self, node: _Node) -> None:
        parts = [(node, part) for part in (_WINDOW, _STATE) if getattr(node.run, part)]
        self.size += _size_of_node(node.labels, node.run)
        self._uses.update(zip([*parts, (node, _FULL)], _numbers))
        self._nodes[node.edge] = node

    def _remove(self, node: _Node) -> None:
        self.size -= _size_of_node(node.labels, node.run)
        if self._nodes.get(node.edge) is node:
            del self._nodes[node.edge]
        for part in (_FULL, _WINDOW, _STATE):
            self._uses.pop((node, part), None)

    def _set(self, node: _Node, part: str, value: Any) -> None:
        self.size += _size(value) - _size(getattr(node.run, part))
        node.run = node.run._replace(**{part: value})
        self._uses.pop((node, part), None)
        if value:
            self._uses[node, part] = next(_numbers)


def _fitting(runs: list[Run], labels: Labels, room: float) -> list[Run]:
    """As much of the runs as fits in `room` bytes."""

    def size(run: Run) -> int:
        return _size_of_node(labels[run.start : run.end], run)

    for number, run in enumerate(runs):
        if size(run) > room:
            overhead = size(run.cut(0, run.start))
            count = (room - overhead) * (run.end - run.start) // (size(run) - overhead)
            return runs[:number] + between([run], 0, run.start + int(count))
        room -= size(run)
    return runs


def _cloned(tensors: Tensors) -> Tensors:
    return {name: x.clone() for name, x in tensors.items()}


def _size(part: Tensors | RecurrentState | None) -> int:
    return part.size if isinstance(part, RecurrentState) else sum(x.nbytes + _OVERHEAD for x in (part or {}).values())


def _size_of_node(labels: Labels, run: Run) -> int:
    return _OVERHEAD + labels.nbytes + _size(run.full) + _size(run.window) + _size(run.state)
