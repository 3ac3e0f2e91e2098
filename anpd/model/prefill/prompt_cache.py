"""The prompt cache: a prefix tree for each model, within one limit on their size."""

import copy
import hashlib
import weakref
from collections.abc import Hashable
from numbers import Real
from typing import Any

from anpd.defaults import PROMPT_CACHE_MEGABYTES
from anpd.locks import new_lock
from anpd.model.prefill.prefix_tree import Labels, PrefixTree, Room, Run
from anpd.signals import uninterrupted

# These go in `stats.slowed_by`.
UNUSED = "the prompt cache is not used, as {}"
TOO_LONG = "the prompt cache is too small to keep all of this text; give it more megabytes"


class PromptCache:
    """Keeps what models have read and written, so that a later call reads only what follows the prefix that it shares.

    One cache can serve many assistants, models and threads. It holds at most `megabytes`, on the models' devices, and
    drops the least recently used text first. A copy or a pickle of it is empty.
    """

    def __init__(self, megabytes: float = PROMPT_CACHE_MEGABYTES) -> None:
        is_number = isinstance(megabytes, Real) and not isinstance(megabytes, bool)
        if not (is_number and megabytes > 0):
            error = ValueError if is_number else TypeError
            raise error(f"megabytes is {megabytes!r}. Give a number above 0, such as {PROMPT_CACHE_MEGABYTES}.")
        self._megabytes, self._lock = megabytes, new_lock()
        self._trees = weakref.WeakKeyDictionary[Any, PrefixTree]()  # A model's tree is freed with the model.
        self._client = b""
        self._keeps = True

    @property
    def megabytes(self) -> float:
        return self._megabytes

    @property
    def used_megabytes(self) -> float:
        with self._lock:
            return sum(tree.size for tree in self._trees.values()) / 2**20

    def clear(self) -> None:
        """Forget all text. A call that is running adds no more."""
        with self._lock:
            self._trees.clear()

    def __repr__(self) -> str:
        return f"PromptCache(megabytes={self._megabytes!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return PromptCache, (self._megabytes,)


def view_of(cache: PromptCache, client: str | None, keeps: bool) -> PromptCache:
    """The part of `cache` that belongs to one of a server's clients. Unless it `keeps`, calls only read from it."""
    view = copy.copy(cache)
    # The name is hashed, because a long one would take memory that the cache's size does not count.
    vars(view).update(vars(cache), _client=hashlib.sha256(ascii(client).encode()).digest(), _keeps=keeps)
    return view


class Entries:
    """The texts in a cache that one call may use and add to. `key` is all but the weights that they depend on."""

    def __init__(self, cache: PromptCache, model: Any, weights: Hashable, key: Hashable) -> None:
        self._cache, self._model, self._key = cache, model, (cache._client, key)
        self.keeps = cache._keeps
        self.overflowed = False  # This becomes True if a text is too long to keep.
        with cache._lock:
            tree = cache._trees.get(model)
            if tree is None or tree.weights != weights:  # What the model read with other weights is dropped.
                tree = cache._trees[model] = PrefixTree(weights)
        self._tree = weakref.ref(tree)

    def find(self, labels: Labels, reach: int) -> list[Run]:
        with uninterrupted(), self._cache._lock:
            return tree.find(self._key, labels, reach) if (tree := self._current()) else []

    def keep(self, labels: Labels, runs: list[Run], reach: int) -> None:
        with uninterrupted(), self._cache._lock:
            if runs and (tree := self._current()):
                room = Room(self._cache.megabytes * 2**20, self._make_room)
                self.overflowed |= not tree.add(self._key, labels, runs, reach, room)

    def _current(self) -> PrefixTree | None:
        """The call's tree, unless the cache has been cleared since the call began."""
        tree = self._tree()
        return tree if tree is self._cache._trees.get(self._model) else None

    def _make_room(self, needed: int) -> None:
        trees, limit = list(self._cache._trees.values()), self._cache.megabytes * 2**20
        while needed + sum(tree.size for tree in trees) > limit:
            min(trees, key=lambda tree: tree.oldest_use).drop_oldest()
