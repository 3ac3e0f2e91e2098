"""The public functions that load a model and its tokenizer.

They import the rest late, so that `import anpd` stays quick and an unsupported transformers cannot break it.
"""

import os
from typing import Any

import torch

from anpd import hook
from anpd.enabled import enable
from anpd.locks import IMPORTING
from anpd.signals import uninterrupted


def load_model(
    source: str | os.PathLike[str],
    bits: int | None = None,
    *,
    gguf_file: str | None = None,
    dtype: torch.dtype | str | None = None,
    **options: Any,
) -> Any:
    """Load a transformers model on the CPU, and enable drafts for it.

    `source` is a GGUF file, a folder or a repository, in which `gguf_file` may name a file. A quantised file's weights
    stay packed. `bits` of 4, 6 or 8 rounds a model that is not quantised. `dtype` is that of the activations.
    `options`, such as `revision`, go to `from_pretrained`.
    """
    hook.check_version()
    with IMPORTING, uninterrupted():
        from anpd.loading.source import Source

    model = Source(source, bits, gguf_file, options).model(dtype)
    enable(model)
    return model


def load_tokenizer(source: str | os.PathLike[str], *, gguf_file: str | None = None, **options: Any) -> Any:
    """The tokenizer, with its chat template, of the model that `load_model` finds at `source`."""
    hook.check_version()
    with IMPORTING, uninterrupted():
        from anpd.loading.source import Source

    return Source(source, None, gguf_file, options).tokenizer()
