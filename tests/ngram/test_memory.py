import errno
import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import zoo
from hypothesis import given
from hypothesis import strategies as st
from zoo import assert_same, prompt

from anpd import Context, DraftTree, Memory, NGramAssistant, Verified
from anpd.drafters.ngram import NGramDrafter
from anpd.ngram import memory_file
from anpd.ngram.corpus import Corpus
from anpd.ngram.memory import corpus_of
from anpd.ngram.tree import NgramTable

VERSION_1 = Path(__file__).parents[1] / "data" / "memory-v1.safetensors"  # It must open in every later release.


def drafted(memory, text, budget=8):
    return NgramTable(text, memory=memory).grow(budget, branching=False).tokens[1:].tolist()


def contents(memory):
    return sorted(entry.tobytes() for entry in corpus_of(memory).table.entries if entry["key"])


def noise(count, seed=0):
    return np.random.default_rng(seed).integers(1000, 50_000, count)


def run(memory, seed=0, **options):
    assistant = NGramAssistant(memory=memory, draft_tokens=15)
    ids = zoo.shared().generate(**prompt(seed=seed), max_new_tokens=100, assistant=assistant, **options)
    return ids, assistant.stats


def test_a_prompt_asked_again_after_saving_needs_under_a_third_of_the_passes(tmp_path):
    memory, plain = Memory(), zoo.shared().generate(**prompt(), max_new_tokens=100)
    first, cold = run(memory)
    memory.save(tmp_path / "m")
    again, warm = run(Memory.load(tmp_path / "m"))
    assert_same(first, plain)
    assert_same(again, plain)
    zoo.assert_speculated(cold)
    assert warm.passes < cold.passes / 3
    assert run(memory)[1] == warm


def test_add_takes_ids_text_and_lists_of_them():
    tokenizer, made = zoo.tokenizer(), []
    ids = tokenizer("one two three")["input_ids"]
    for value in (
        ids,
        np.array(ids),
        [ids],
        tokenizer("one two three", return_tensors="pt").input_ids,
        "one two three",
    ):
        made.append(Memory(tokenizer=tokenizer))
        made[-1].add(value)
        made[-1].add([])
        assert drafted(made[-1], ids[:5]) == ids[5:]
    assert all(contents(memory) == contents(made[0]) for memory in made)
    assert contents(pickle.loads(pickle.dumps(made[0]))) == contents(made[0])


def test_the_memorys_tokenizer_serves_a_prediction():
    assistant = NGramAssistant(prediction="one", memory=Memory(tokenizer=zoo.tokenizer()))
    assert zoo.shared().generate(**prompt(), max_new_tokens=3, assistant=assistant).shape == (1, 27)


@pytest.mark.parametrize(
    ("act", "error", "words"),
    [
        (lambda: Memory().add("text"), ValueError, "Pass tokenizer= to Memory"),
        (lambda: Memory().add([1, -2]), ValueError, "-2, which is not a token id"),
        (lambda: Memory().add([1.5]), TypeError, "float is neither"),
        (lambda: Memory(max_bytes=10), ValueError, "max_bytes is 10"),
        (lambda: Memory(max_bytes="1GB"), TypeError, "whole number"),
        (lambda: NGramAssistant(memory="file"), TypeError, r"Memory.load\(path\)"),
    ],
)
def test_bad_input(act, error, words):
    with pytest.raises(error, match=words):
        act()


def test_what_the_text_says_outranks_what_memory_says():
    memory, lead = Memory(), list(range(10, 22))
    for _ in range(3):
        memory.add([*lead, 50, 51])
    assert drafted(memory, [1, *lead], 1) == [50]
    assert drafted(memory, [1, *lead, 60, 61, 2, *lead], 1) == [60]


def test_retracted_tokens_and_the_guesses_for_them_are_not_learnt():
    def learnt(passes, retracted):
        memory, last = Memory(), 3
        drafter = NGramDrafter(memory=memory)
        drafter.start(Context(prompt=np.array([1, 2, 3]), source=np.zeros(0, int)))
        for token in range(10, 10 + 10 * passes, 10):
            guesses = {"top_ids": np.array([[token]]), "top_chances": np.float32([[0.9]])}
            drafter.observe(Verified(tokens=np.array([token]), tree=DraftTree.chain(last), path=[0], **guesses))
            last = token
        drafter.retract(retracted)
        drafter.finish()
        return contents(memory)

    assert learnt(9, 4) == learnt(5, 0) != learnt(9, 0)


def test_a_row_that_ends_early_teaches_only_what_it_emitted(monkeypatch):
    model, inputs, learnt = zoo.shared(), zoo.prompt((24, 24)), []
    free = model.generate(**inputs, max_new_tokens=40)[:, 24:].tolist()
    end = next(token for token in free[0][3:] if token not in free[1][:30])
    monkeypatch.setattr(Corpus, "learn", lambda _, text, guesses: learnt.append(text.tolist()))
    assistant = NGramAssistant(draft_tokens=20, memory=Memory(), prediction=[free[0], None])
    model.generate(**inputs, max_new_tokens=40, eos_token_id=end, assistant=assistant)
    assert learnt[0][24:] == free[0][: free[0].index(end) + 1]
    zoo.assert_speculated(assistant.stats)


def test_after_compile_all_nothing_is_left_to_compile(tmp_path):
    script = """
import sys
from anpd import jit, ngram
ngram.compile_all()
jit._compile = None
from anpd.ngram.shared_file import SharedFile
from pathlib import Path
import numpy as np
files = [SharedFile(Path(sys.argv[1]), None) for _ in range(2)]
for file in files:
    file.memory.add(range(5000))
    table = ngram.NgramTable(range(3000), [1], [2], file.memory)
    table.extend([5])
    table.recycle(table.grow(1, False, [6]), 0, np.zeros((2, 8), int), np.ones((2, 8)), [6])
    table.followers([1, 2])
    table.remember(1)
    file.save()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "m"], check=True)


def test_a_full_memory_forgets_what_is_least_useful_and_keeps_learning():
    memory, useful, once, latest = Memory(max_bytes=1 << 20), noise(30, 1), noise(30, 2), noise(30, 3)
    memory.add(once)
    for _ in range(32):
        memory.add(useful)
    memory.add(noise(5000))  # several times what fits
    memory.add(latest)
    assert sum(array.nbytes for array in corpus_of(memory).table) <= (1 << 20) + 100
    for text, kept in ((useful, True), (once, False), (latest, True)):
        assert (drafted(memory, text[:20]) == text[20:28].tolist()) == kept


def test_growing_and_long_texts_lose_nothing():
    memory, text = Memory(), noise(70_000)
    memory.add(text)
    assert all(drafted(memory, text[at - 20 : at]) == text[at : at + 8].tolist() for at in (20, 32_765, 69_990))


def test_threads_share_a_memory(tmp_path):
    memory = Memory()

    def work(seed):
        memory.add(noise(3000, seed))
        memory.save(tmp_path / "m")
        return run(memory, seed)[0]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(8)))
    for seed, ids in enumerate(results):
        assert_same(ids, zoo.shared().generate(**prompt(seed=seed), max_new_tokens=100))
        assert drafted(memory, noise(3000, seed)[:20]) == noise(3000, seed)[20:28].tolist()
    assert os.listdir(tmp_path) == ["m"] and contents(Memory.load(tmp_path / "m"))


@given(st.lists(st.lists(st.integers(0, 12), max_size=150), max_size=4), st.sampled_from([4096, 50_000, 1 << 28]))
def test_what_is_saved_is_what_is_loaded(tmp_path, texts, max_bytes):
    memory = Memory(max_bytes=max_bytes)
    for text in texts:
        memory.add(text)
    memory.save(tmp_path / "m")
    loaded = Memory.load(tmp_path / "m")
    assert contents(loaded) == contents(memory) and corpus_of(loaded).max_bytes == max_bytes


def test_a_version_1_file_opens_whole():
    memory = Memory.load(VERSION_1, tokenizer=zoo.tokenizer())
    assert len(contents(memory)) == len(safetensors.numpy.load_file(VERSION_1)["key"])
    assert drafted(memory, [2, 3, 4, 5]) == list(range(6, 14))  # counts
    assert drafted(memory, [40, 41], 1) == [42]  # a recycled guess


def test_another_vocabulary_is_refused(tmp_path):
    other, padded = zoo.tokenizer(reverse=True), zoo.tokenizer()
    padded.add_special_tokens({"pad_token": "<other pad>"})
    with pytest.raises(ValueError, match="another vocabulary"):
        Memory.load(VERSION_1, tokenizer=other)
    with pytest.raises(ValueError, match="another vocabulary"):
        run(Memory.load(VERSION_1), tokenizer=other)
    assert run(Memory.load(VERSION_1), tokenizer=padded)[1].tokens == 100


def rewritten(change):
    """The version-1 file with a change, and a checksum that fits it."""
    data = VERSION_1.read_bytes()
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
    tensors = {name: array.copy() for name, array in safetensors.numpy.load(data).items()}
    change(tensors, metadata)
    return safetensors.numpy.save(tensors, metadata | {"checksum": memory_file._checksum(tensors, metadata)})


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: b"", "is empty"),
        *((lambda n=n: VERSION_1.read_bytes()[:n], "cut short") for n in (5, 20, 700, -1)),
        (lambda: VERSION_1.read_bytes()[:-1] + b"\x7f", "checksum"),
        (lambda: b"just some text, long enough", "not an anpd memory"),
        (lambda: pickle.dumps({"key": 1}), "not an anpd memory"),
        (lambda: safetensors.numpy.save({"weight": np.ones(3)}), "not an anpd memory"),
        (lambda: rewritten(lambda _, m: m.update(version="2")), "newer format version 2"),
        (lambda: rewritten(lambda _, m: m.update(tokens="-1")), "tokens is not a whole number"),
        (lambda: rewritten(lambda t, _: t.pop("ids")), "wrong names, types or shapes"),
        (
            lambda: rewritten(lambda t, _: t.update(ids=t["ids"][:, :4].copy())),
            "wrong names, types or shapes",
        ),
        (lambda: rewritten(lambda t, _: t["ids"].fill(-5)), "impossible token ids"),
        (lambda: rewritten(lambda t, _: t["weights"].fill(np.nan)), "impossible weights"),
        (lambda: rewritten(lambda t, _: t["total"].fill(0)), "impossible totals"),
        (lambda: rewritten(lambda t, _: t["key"].fill(3)), "impossible keys"),
    ],
)
def test_a_file_that_cannot_be_used_names_the_cause(tmp_path, make, words):
    (tmp_path / "m").write_bytes(make())
    with pytest.raises(ValueError, match=words):
        Memory.load(tmp_path / "m")


@given(st.integers(0, 900) | st.integers(0, 20_000), st.integers(0, 40), st.binary(max_size=8))
def test_any_damage_is_refused_or_changes_nothing(tmp_path, at, removed, inserted):
    data = VERSION_1.read_bytes()
    at %= len(data)
    (tmp_path / "m").write_bytes(data[:at] + inserted + data[at + (len(inserted) if removed % 2 else removed) :])
    try:
        memory = Memory.load(tmp_path / "m")
    except ValueError as error:
        assert str(tmp_path) in str(error)
    else:
        assert contents(memory) == contents(Memory.load(VERSION_1))


@given(
    st.sampled_from(["key", "total", "worth", "ids", "weights"]),
    st.integers(0, 40),
    st.binary(min_size=4, max_size=16),
)
def test_a_forged_file_is_refused_or_harmless(tmp_path, name, at, forged):
    def forge(tensors, _):
        tensors[name].reshape(-1).view(np.uint8)[4 * at :][: len(forged)] = list(forged)

    (tmp_path / "m").write_bytes(rewritten(forge))
    try:
        memory = Memory.load(tmp_path / "m")
    except ValueError as error:
        assert "impossible" in str(error)
    else:
        memory.add(range(30))
        assert np.isfinite(NgramTable([2, 3, 4], memory=memory).grow(20).chances).all()


def test_a_full_disk_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "m").write_bytes(VERSION_1.read_bytes())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        Memory().save(tmp_path / "m")
    assert os.listdir(tmp_path) == ["m"] and (tmp_path / "m").read_bytes() == VERSION_1.read_bytes()


def test_a_kill_leaves_the_old_file_whole(tmp_path):
    (tmp_path / "m").write_bytes(VERSION_1.read_bytes())
    script = "import os, sys, anpd; os.fsync = lambda _: os._exit(9); anpd.Memory().save(sys.argv[1])"
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "m"]).returncode == 9
    assert (tmp_path / "m").read_bytes() == VERSION_1.read_bytes()


def test_saving_keeps_a_link_and_its_targets_permissions(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to(tmp_path / "real")
    Memory.load(VERSION_1).save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").stat().st_mode & 0o777 == 0o600
    assert contents(Memory.load(tmp_path / "real")) == contents(Memory.load(VERSION_1))
