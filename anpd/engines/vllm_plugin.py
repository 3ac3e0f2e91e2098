"""The plugin that every vLLM process loads when it starts, whether or not it will use anpd.

This module must not import anpd: that would take time, and vLLM 0.31 cannot start on a CPU without Triton once numba is
loaded. It is therefore installed outside the package, as `_anpd_vllm_plugin`.
"""

import contextlib
import importlib.metadata


def register() -> None:
    with contextlib.suppress(ImportError):  # The registry is experimental. If it moves, vLLM must still start.
        release = tuple(int(part) for part in importlib.metadata.version("vllm").split(".")[:2] if part.isdigit())
        if release >= (0, 35):
            from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

            register_speculative_method("anpd", "anpd.engines.vllm_config.Config")
