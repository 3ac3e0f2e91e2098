"""`import anpd` is quick, and still teaches `generate` the argument."""

import subprocess
import sys

import pytest

import anpd
from anpd import defaults
from anpd.kernels.lowbit import formats

TAUGHT = """
from transformers import GPT2Config, GPT2LMHeadModel, WhisperForConditionalGeneration
import torch
model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8))
model.generate(torch.tensor([[1]]), max_new_tokens=2, assistant=None)
assert WhisperForConditionalGeneration.generate.anpd_wrapper
"""


def run(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_help_imports_nothing_slow():
    code = "import sys; from anpd.cli.main import main; main([]); print({'torch', 'transformers'} & set(sys.modules))"
    assert run(code).endswith("set()\n")


MEANWHILE = """
import sys, threading, time
(other := threading.Thread(target=__import__, args=["transformers.generation.utils"])).start()
while "transformers.generation.utils" not in sys.modules:
    time.sleep(0.001)
import anpd
other.join()
"""


@pytest.mark.parametrize(
    "first", ["import anpd", "from transformers import GenerationMixin; import anpd", MEANWHILE], ids=range(3)
)
def test_generate_is_taught_whichever_is_imported_first(first):
    run(first + TAUGHT)


def test_the_hook_can_be_imported_in_the_middle_of_any_import_of_transformers():
    code = "import sys, transformers; known = set(sys.modules); import anpd.hook; print(*set(sys.modules) - known)"
    assert not [name for name in run(code).split() if name.startswith("transformers")]


def test_every_public_name_is_there():
    assert all(getattr(anpd, name).__name__ == name and name in dir(anpd) for name in anpd.__all__)
    assert not hasattr(anpd, "NoAssistant")


def test_the_commands_offer_the_sizes_that_the_kernels_round_to():
    assert defaults.BITS == formats.BITS
