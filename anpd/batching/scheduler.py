"""Decide which answers begin, which prompt is read next, and which answers share a pass."""

import contextlib
import dataclasses
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from anpd import errors
from anpd.batching import task as tasks
from anpd.batching.room import AHEAD, Room
from anpd.batching.task import Task
from anpd.decode.sharing import Sharing
from anpd.decode.turn import Turn, Turns
from anpd.defaults import PARALLEL
from anpd.model import modes
from anpd.model.ranks import is_distributed
from anpd.model.replay.capturing import Uncapturable
from anpd.model.replay.shared import SharingKey
from anpd.model.verify.shared import sharing_key

_READ = 256  # About this many tokens of prompts are read between two passes of the answers.
_DECODING_SHARE = 1 / 3  # After a chunk of a long prompt, the answers get this share of the time that it took.


@dataclasses.dataclass(eq=False)
class _Group:
    """The tasks of one client."""

    tasks: Iterator[Task]
    is_gone: Callable[[], bool]
    next: Task | None = None  # It has been taken from `tasks`, and waits for memory.


@dataclasses.dataclass(eq=False)
class _Answer:
    task: Task
    group: _Group
    turns: Turns
    unread: int  # The prompt's tokens that are left. Until it begins, any that the prompt cache knows count too.
    turn: Turn | None = None  # its next pass, once the prompt is read


class Scheduler:
    """Runs up to `parallel` answers on a model that does not change meanwhile. One thread must make all calls."""

    def __init__(self, model: Any, parallel: int = PARALLEL, room: Room | None = None) -> None:
        if parallel < 1:
            raise ValueError(f"At most {parallel} requests may run at once. Give a number of 1 or more.")
        self._model, self._room = model, room or Room(model.device)
        self.parallel, self.passes = parallel, 0
        self.why_apart: str | None = None  # why answers have lately not shared their passes
        self._groups: list[_Group] = []  # those that may have more tasks, in the order of their arrival
        self._answers: list[_Answer] = []  # in the order of their beginning
        self._sharings: dict[SharingKey, Sharing] = {}
        self._digests: dict[str, Any] = {}
        self._owed = 0.0  # the seconds of decoding that are due before a long prompt goes on
        self._overtaken = 0  # the tokens of later prompts that were read since the oldest prompt's last chunk
        if is_distributed():  # The ranks' clocks and memories would give them different schedules.
            self.parallel, self.why_apart = 1, "the model is spread over several processes"

    @property
    def is_busy(self) -> bool:
        return bool(self._groups or self._answers)

    @property
    def running(self) -> int:
        return len(self._answers)

    def add(self, tasks: Iterator[Task], is_gone: Callable[[], bool] = lambda: False) -> None:
        """Queue one client's tasks, which are taken only as they begin. All are dropped once it `is_gone`."""
        self._groups.append(_Group(tasks, is_gone))

    @torch.no_grad()
    def advance(self) -> None:
        """Do a little of the work: read some prompts, and make one pass for each answer."""
        with modes.restored():
            self._drop_gone()
            self._admit()
            self._read_prompts()
            self._decode()
        if not self.is_busy:
            self.close()

    def run(self, tasks: Iterator[Task]) -> None:
        """Answer one client's tasks, and return when all work is done."""
        self.add(tasks)
        while self.is_busy:
            self.advance()

    @torch.no_grad()
    def close(self) -> None:
        """Drop all work, and wipe its text from the plans. The scheduler can be used again."""
        self._groups.clear()
        while self._answers:
            self._end(self._answers[-1], None)
        while self._sharings:
            self._sharings.popitem()[1].close()

    def _drop_gone(self) -> None:
        self._groups = [group for group in self._groups if not group.is_gone()]
        for answer in [answer for answer in self._answers if answer.group.is_gone()]:
            self._end(answer, None)

    def _admit(self) -> None:
        """The client with the fewest answers under way goes first, so that a large request does not hold up others."""
        while self._groups:
            running = Counter(answer.group for answer in self._answers)
            group = min(self._groups, key=lambda group: (running[group], group.next is None))
            # A client's first answer begins even if the places are filled by fewer clients' many answers.
            if (len(self._answers) if running[group] else len(running)) >= self.parallel:
                return
            if (task := group.next or next(group.tasks, None)) is None:
                self._groups.remove(group)
                continue
            turns = tasks.decode(self._model, task, self._digests, self._run_one_at_a_time)
            answer = _Answer(task, group, turns, len(task.prompt))
            if not self._room.reserve(answer, len(task.prompt) + min(task.most_tokens, AHEAD)):
                group.next = task
                return
            group.next = None
            self._answers.append(answer)

    def _run_one_at_a_time(self, reason: str) -> None:
        self.parallel, self.why_apart = 1, reason

    def _read_prompts(self) -> None:
        read = 0
        while read < _READ and (answer := self._next_to_read()):
            before, began = answer.unread, time.perf_counter()
            is_oldest = answer is next(other for other in self._answers if other.turn is None)
            self._resume(answer)
            read, self.passes = read + before - answer.unread, self.passes + 1
            self._overtaken = 0 if is_oldest else self._overtaken + before - answer.unread
            if answer.unread:
                self._owed = _DECODING_SHARE * (time.perf_counter() - began)
                return

    def _next_to_read(self) -> _Answer | None:
        """Prompts are read in their order, so a later one finds a shared prefix cached. A far shorter one overtakes."""
        if not (reading := [answer for answer in self._answers if answer.turn is None]):
            return None
        oldest, shortest = reading[0], min(reading, key=lambda answer: answer.unread)
        chosen = shortest if 2 * shortest.unread <= oldest.unread and self._overtaken < 2 * _READ else oldest
        must_wait = self._owed > 0 and chosen.unread > _READ and any(map(self._may_decode, self._answers))
        return None if must_wait else chosen

    def _decode(self) -> None:
        began, together = time.perf_counter(), defaultdict[SharingKey, list[_Answer]](list)
        for answer in list(filter(self._may_decode, self._answers)):
            assert answer.turn is not None
            if isinstance(key := sharing_key(answer.turn.verifier), str):
                if answer.turn.is_lasting and self.parallel > 1:
                    self.why_apart = key
                self._take_turn(answer)
            else:
                together[key].append(answer)
        for key, answers in together.items():
            if len(answers) == 1 or not self._share(key, answers):
                for answer in answers:
                    self._take_turn(answer)
        self._owed -= time.perf_counter() - began

    def _may_decode(self, answer: _Answer) -> bool:
        """An answer that has outgrown its share of the memory pauses until it can have more."""
        if answer.turn is None:
            return False
        length, most = answer.turn.pacing.length, len(answer.task.prompt) + answer.task.most_tokens
        return self._room.holds(answer, length) or self._room.reserve(answer, min(length + AHEAD, most))

    def _share(self, key: SharingKey, answers: list[_Answer]) -> bool:
        """Make one pass for all the answers. If that fails, each takes its own turn, which shows any one at fault."""
        turns = [answer.turn for answer in answers if answer.turn]
        if key not in self._sharings:
            self._sharings[key] = Sharing(key, turns[0].call)
        try:
            failures = self._sharings[key].step(turns)
        except Uncapturable as error:
            self.why_apart = key.pool.obstacles[key.plans] = str(error)
            return False
        except Exception as error:
            self.why_apart = f"a shared pass failed ({errors.summary(error)})"
            return False
        self.passes += 1
        for place, answer in enumerate(answers):
            if place in failures:
                self._end(answer, failures[place])
            else:
                self._resume(answer)
        return True

    def _take_turn(self, answer: _Answer) -> None:
        assert answer.turn is not None
        self.passes += 1
        try:
            answer.turn.take()
        except BaseException as error:
            errors.raise_unless_fault(error)
            return self._end(answer, error)
        self._resume(answer)

    def _resume(self, answer: _Answer) -> None:
        """Run an answer's own code up to its next pass or chunk."""
        answer.turn, answer.unread = None, 0
        try:
            turn = next(answer.turns)
        except StopIteration as end:
            return self._end(answer, end.value)
        except BaseException as error:
            errors.raise_unless_fault(error)
            return self._end(answer, error)
        if isinstance(turn, int):
            answer.unread = turn
            return
        answer.turn = turn
        if not self._room.is_measured:  # Until now this has been the only answer.
            self._room.measure(turn.call.cache)
            if turn.call.keeps_state_in_the_model(turn.verifier.mode):
                self._run_one_at_a_time("the model keeps a text's state in its own modules")

    def _end(self, answer: _Answer, result: list[int] | BaseException | None) -> None:
        """A `result` of None cancels the answer."""
        self._answers.remove(answer)
        self._room.release(answer)
        answer.turn = None
        with contextlib.suppress(Exception):  # An answer that is cut short has no use for a second error.
            answer.turns.close()
        if result is not None:
            answer.task.end(result)
