"""The kernels, compiled for other processors in child processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from anpd.kernels import simd


def run_elsewhere(script, tmp_path, features, overrides):
    """With other constants in `simd`, and LLVM told that the processor has only `features`."""
    prelude = f"""
import importlib.machinery as m, re, sys
load = m.SourceFileLoader.get_code
def get_code(self, name):
    if name != "anpd.kernels.simd":
        return load(self, name)
    text = self.get_source(name)
    for constant, value in {overrides!r}.items():
        text = re.sub(f"(?m)^{{constant}} = .*", f"{{constant}} = {{value}}", text)
    return compile(text, self.path, "exec")
m.SourceFileLoader.get_code = get_code
from anpd.kernels import simd
assert all(getattr(simd, constant) == value for constant, value in {overrides!r}.items())
"""
    settings = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-P", "-c", prelude + script]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


AVX2 = "+avx,+avx2,+fma,+f16c"
needs_avx2 = pytest.mark.skipif("+avx2" not in simd.FEATURES, reason="needs AVX2")


# Runs every kernel's check, and every shape of tile for each dtype, and prints a hash of all the results.
EVERY_TILE = """
import hashlib, torch
from anpd.kernels import attention, checks, lanes, launch, linear, product
from anpd.kernels.lowbit import formats, rounding
torch.manual_seed(0)
torch.set_num_threads(1)
digest = hashlib.sha256()
# Without byte vectors a format is slow to compile, so only one with a table is tried then, beside our own.
skipped = {"rounding", *(() if simd.HAS_BYTE_VECTORS else formats.FORMATS.keys() - {"IQ4_NL"})}
for dtype in launch.KINDS:
    draw = lambda *shape: torch.randn(shape).to(dtype)
    pairs = [pair for name, check in checks.CHECKS.items() if name not in skipped for pair in check(draw)]
    dense, keys = linear.Dense(draw(24, 64) / 8), draw(1, 1, 61, 32)
    for vectors in range(1, 8):
        x, queries = draw(vectors * lanes.TOKENS, 64), draw(1, 1, vectors * simd.LANES, 32)
        for weights in (dense, *(rounding.rounded(dense.matrix, bits) for bits in formats.BITS)):
            pairs.append((weights.linear(x[1:]), x[1:].double() @ weights.dequantized().double().T))
        exact = attention.reference(queries.double(), keys.double(), keys.double(), None, 0.2, False)
        pairs.append((attention.attention(queries, keys, keys, None, 0.2, False), exact))
    if dtype is torch.bfloat16 and simd.LANES == 16:  # Processors with AMX have this width.
        usual, product.form_for = product.form_for, lambda _: product.AMX
        pairs, product.form_for = pairs + checks.CHECKS["linear"](draw), usual
    for ours, theirs in pairs:
        assert (ours - theirs).abs().max() <= 0.05 * theirs.abs().max()
        digest.update(ours.double().contiguous().numpy())
print(digest.hexdigest())
"""


@needs_avx2
@pytest.mark.parametrize(("lanes", "bfloat16_dots"), [(4, False), (8, False), (16, not simd.BFLOAT16_DOTS)])
def test_every_vector_width_gives_the_same_bits_from_the_cache(lanes, bfloat16_dots, tmp_path):
    """LLVM splits or narrows generic vectors, so AVX2 can run the code meant for NEON and AVX-512."""
    if (lanes, bfloat16_dots) == (simd.LANES, simd.BFLOAT16_DOTS):
        pytest.skip("the other tests run this processor's width")
    overrides = {"LANES": lanes, "REGISTERS": 16 if lanes == 8 else 32, "BFLOAT16_DOTS": bfloat16_dots}
    compiled, loaded = (run_elsewhere(EVERY_TILE, tmp_path, AVX2, overrides) for _ in range(2))
    assert "is compiling" in compiled.stderr and "is compiling" not in loaded.stderr
    assert loaded.stdout == compiled.stdout
    arguments = ["-qx", "-n0", "-p", "no:cacheprovider", str(Path(__file__).with_name("test_kernels.py"))]
    if lanes == 8:
        arguments += [str(Path(__file__).with_name("test_lowbit.py")), "-k", "not a_product_is_exact"]
    run_elsewhere(f"import pytest; sys.exit(pytest.main({arguments!r}))", tmp_path, AVX2, overrides)


@needs_avx2
@pytest.mark.parametrize("features", ["+avx512f,+avx512bw,+avx512vl,+avx512bf16,+avx512vnni", "+avxvnni"])
def test_the_special_instructions_compile_whatever_this_processor_has(features, tmp_path):
    if {*features.split(",")} <= simd.FEATURES and ("512" in features) == (simd.LANES == 16):
        pytest.skip("the other tests run these")
    script = """
from anpd.kernels import product
from anpd.kernels.lowbit import formats, panels
assert panels.INSTRUCTIONS == "vnni" and simd.HAS_BFLOAT16 == (simd.LANES == 16)
assert "vpdpbusd" in panels.multiplier(formats.FORMATS["Q4_K"])._library.get_asm_str()
assert simd.LANES == 8 or "vdpbf16ps" in product.LANE.kernel._compiled._library.get_asm_str()
"""
    run_elsewhere(script, tmp_path, f"{AVX2},{features}", {})


@needs_avx2
@pytest.mark.skipif(sys.platform != "linux", reason="AMX is used only on Linux")
def test_the_real_amx_instructions_compile_and_kill_only_the_trial_if_the_processor_lacks_them(tmp_path):
    """The child believes that it has the permission, as it would on a virtual machine that advertises too much."""
    if simd.HAS_AMX:
        pytest.skip("the other tests run these")
    child = tmp_path / "child"
    child.write_text(f"""#!{sys.executable}
from anpd.kernels import extensions, trial
extensions.why_refused = lambda name: None
trial.main("AMX")
""")
    child.chmod(0o700)
    script = f"""
import torch
from anpd.kernels import extensions, product, selection
code = product.AMX.kernel._compiled._library.get_asm_str()
assert all(name in code for name in ("ldtilecfg", "tileloadd", "tdpbf16ps", "tilestored", "tilerelease"))
assert "refuses the permission" in extensions.why_refused("AMX")
extensions.why_refused, sys.executable = lambda name: None, {str(child)!r}
assert selection.agrees("linear", torch.bfloat16) and product.form_for(torch.bfloat16) is product.DOT
assert "died of SIGILL" in extensions.why_unused("AMX"), extensions.faults
"""
    run_elsewhere(script, tmp_path, f"{AVX2},+amx-tile,+amx-bf16", {})
