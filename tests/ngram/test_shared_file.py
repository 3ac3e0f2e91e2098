"""Several writers share one memory file, and none overwrites what another has saved."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from commands import knows, tokens_in

from anpd import Memory
from anpd.ngram.shared_file import CannotSave, SharedFile


def test_writers_that_save_at_once_and_often_count_everything_once(tmp_path):
    def work(writer):
        file = SharedFile(tmp_path / "memory", None)
        for start in range(300 * writer, 300 * writer + 300, 100):
            file.memory.add(range(start, start + 100))
            file.save()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert tokens_in(tmp_path / "memory") == 1200
    assert all(knows(Memory.load(tmp_path / "memory"), start) for start in range(0, 1200, 100))


def test_a_file_that_is_no_memory_any_more_is_left_alone_and_a_later_save_loses_nothing(tmp_path):
    path = tmp_path / "memory"
    file = SharedFile(path, None)
    file.memory.add(range(100))
    path.write_text("someone's notes")
    with pytest.raises(CannotSave, match="not an anpd memory"):
        file.save()
    assert path.read_text() == "someone's notes"
    path.unlink()
    file.save()
    assert knows(Memory.load(path), 0)
