"""With NUMBA_DISABLE_JIT=1 everything runs in Python, and gives what the compiled code gives."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import zoo

from anpd import Memory, NGramAssistant
from anpd.ngram.chain import REACH, Chains
from anpd.ngram.memory import corpus_of
from anpd.ngram.tree import NgramTable

SAVED = Path(__file__).parent.parent / "data" / "memory-v1.safetensors"


def drafts_and_counts():
    text = random.Random(0).choices([*range(12), 150_000, 2**31 - 1], k=300)
    memory = Memory.load(SAVED)
    memory.add(text[:100])
    table = NgramTable(text, prediction=text[50:80], memory=memory)
    table.extend(text[50:60])
    table.remember()
    # The positions in this text exceed the 16 bits of a chain's links.
    long = np.resize(np.array(text, np.int32), (1, REACH + 100))
    return {
        "tree": table.grow(8).tokens.tolist(),
        "chain": Chains(1, 2 * REACH, 5, 0.0, memory=memory).draft(long, [long.size]),
        "memory": corpus_of(memory).snapshot().entries.tobytes().hex(),
    }


def test_python_gives_plain_tokens_and_the_same_drafts_and_says_why_it_is_slow():
    env = os.environ | {"NUMBA_DISABLE_JIT": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, __file__], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "RuntimeWarning" not in done.stderr, done.stderr
    found, slowed_by = json.loads(done.stdout)
    assert found == drafts_and_counts()
    assert "NUMBA_DISABLE_JIT" in slowed_by and "n-grams" in slowed_by


if __name__ == "__main__":
    model, inputs, assistant = zoo.build(), zoo.prompt((24, 20)), NGramAssistant(memory=Memory(), draft_tokens=4)
    plain = model.generate(**inputs, max_new_tokens=30)
    assert model.generate(**inputs, max_new_tokens=30, assistant=assistant).equal(plain)
    assert assistant.stats.accepted
    print(json.dumps([drafts_and_counts(), assistant.stats.slowed_by[0]]))
