"""The config of the method "anpd", for vLLM 0.35's registry.

Every vLLM process imports this module. The speculator is in another module, which only the workers import.
"""

from typing import Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig


class Config(SpeculatorConfig):
    speculator_class = "anpd.engines.vllm_speculator.Speculator"

    @classmethod
    def configure(cls, spec: Any) -> None:
        if spec.num_speculative_tokens is None:
            raise ValueError('The method "anpd" needs a draft length. Add "num_speculative_tokens": 5.')
        super().configure(spec)
