"""Run the products in each of their forms, whichever this processor would choose."""

import pytest
import torch

from anpd.kernels import extensions, product, selection, simd

# Where the processor lacks AMX, that form runs on its generic twin.
_AMX = not simd.HAS_AMX or extensions.usable(extensions.AMX)
_CASES = [
    ("LANE", torch.float32, True), ("LANE", torch.bfloat16, product.has_bfloat16_dots()),
    ("DOT", torch.bfloat16, True), ("DOT", torch.float16, simd.HAS_FLOAT16), ("AMX", torch.bfloat16, _AMX),
]  # fmt: skip
EVERY = pytest.mark.parametrize(("form", "dtype"), [(form, dtype) for form, dtype, runs in _CASES if runs], ids=str)


def use(monkeypatch, form, dtype):
    selection.Kernels(torch.device("cpu"), dtype)  # The verdicts that later tests share must be the real form's.
    usual = product.form_for
    monkeypatch.setattr(product, "form_for", lambda other: getattr(product, form) if other is dtype else usual(other))
