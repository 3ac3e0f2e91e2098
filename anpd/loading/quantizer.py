"""Our quantiser for transformers, through which `from_pretrained` rounds each tensor as soon as it has read it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from anpd.kernels.launch import KINDS
from anpd.kernels.lowbit import rounding
from anpd.kernels.lowbit.formats import ROUNDED
from anpd.model.packed import METHOD, OUTPUT_BITS, SMALLEST, PackedTensor

_ROUTERS = "gate", "router"  # A small error in these layers would choose another expert.


@register_quantization_config(METHOD)
class PackedConfig(QuantizationConfigMixin):
    """`bits` is None if the weights come packed. `expanded` names the types of a file that had to be expanded."""

    def __init__(self, bits: int | None = None, expanded: Sequence[str] = (), **_: Any) -> None:
        self.quant_method, self.bits, self.expanded = METHOD, bits, list(expanded)


def bits_for(model: Any, name: str, bits: int) -> int | None:
    """The bits to which a parameter is rounded in a model of `bits`, or None if it stays as it is."""
    path, _, own = name.rpartition(".")
    module = model.get_submodule(path)
    weight = module._parameters.get(own)
    if weight is None or weight.dim() < 2 or min(weight.shape[-2:]) < SMALLEST:
        return None
    if weight.dim() == 3:
        return bits if "is_transposed" in vars(module) and own in ("gate_up_proj", "up_proj", "down_proj") else None
    if own != "weight" or path.rpartition(".")[2] in _ROUTERS:
        return None
    tokens = getattr(model.get_input_embeddings(), "num_embeddings", None)
    if module is model.get_output_embeddings() or (isinstance(module, nn.Embedding) and len(weight) == tokens):
        return max(bits, OUTPUT_BITS)
    return bits if isinstance(module, nn.Linear | Conv1D) else None


def is_transposed(model: Any, name: str) -> bool:
    """Whether a parameter is stored [..., inputs, outputs]."""
    path, _, own = name.rpartition(".")
    module = model.get_submodule(path)
    return not own.endswith("bias") and (isinstance(module, Conv1D) or getattr(module, "is_transposed", False))


def rounded(model: Any, name: str, weight: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """A parameter in few bits. One with a weight that no scale reaches, or that is not a number, stays as it is."""
    least, most = weight.aminmax()
    if not -rounding.LARGEST < least <= most < rounding.LARGEST:
        return weight.to(dtype)
    flipped = is_transposed(model, name)
    panels = rounding.packed(weight.mT if flipped else weight, bits)
    return PackedTensor(ROUNDED[bits], panels, weight.shape, dtype, None, flipped)


class _Round(ConversionOps):
    def __init__(self, bits: int) -> None:
        self._bits = bits

    def convert(self, input_dict: dict[str, Any], model: Any = None, **_: Any) -> dict[str, Tensor]:
        results = {}
        for name, value in input_dict.items():
            results[name] = weight = value[0] if isinstance(value, list) else value
            if bits := bits_for(model, name, self._bits):
                wanted = model.get_parameter(name)
                if weight.shape != wanted.shape:  # transformers leaves this check to the quantiser.
                    raise ValueError(f"{name} is {tuple(weight.shape)}, but the config says {tuple(wanted.shape)}.")
                results[name] = rounded(model, name, weight, bits, wanted.dtype)
        return results


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    requires_calibration, is_trainable = False, True  # Adapters can be trained.

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype in KINDS else torch.float32

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        bits = self.quantization_config.bits
        return bits is not None and bits_for(model, param_name, bits) is not None

    def get_quantize_ops(self) -> _Round:
        return _Round(self.quantization_config.bits)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if any(weight.dim() == 3 and type(weight) is PackedTensor for weight in model.parameters()):
            model.set_experts_implementation("eager")  # The others would expand all experts in every pass.
        model.is_quantized = False  # transformers would otherwise refuse `float()` and `half()`, which do no harm.
        return model.requires_grad_(False)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True  # transformers' own refusal names no cure, so the next method refuses.

    def get_state_dict_and_metadata(self, model: Any, *_: Any, **__: Any) -> tuple[None, dict[str, str]]:
        if not getattr(model, "_hf_peft_config_loaded", False):  # With an adapter, only the adapter is saved.
            raise ValueError(
                "A model from anpd.load_model cannot be saved, as its weights are packed for this processor. "
                "Keep the file or checkpoint that it came from, and load that again."
            )
        return None, {}
