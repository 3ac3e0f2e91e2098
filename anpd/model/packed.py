"""A tensor of low-bit weights that stands where a model had a dense one, as `anpd.load_model` makes them.

The model keeps its own classes. Products and look-ups run on our kernels, any other reading expands the tensor for
that moment, and writing is refused. The dtype is that of the activations, so a cast leaves the weights as they are.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree

from anpd.kernels import launch, selection
from anpd.kernels.lowbit.formats import Format
from anpd.kernels.lowbit.matrix import LowBit
from anpd.kernels.simd import LANES
from anpd.warn import warn_once

METHOD = "anpd"  # the `quant_method` in the config of a model that has such weights
SMALLEST = 32  # A matrix with fewer rows or columns, such as a router or a LoRA, costs little and is not rounded.
OUTPUT_BITS = 6  # The output layer's errors go straight into the logits, so it is rounded to at least this many bits.
ONLY_CPU = "anpd's quantised models run only on the CPU"
_READ_ONLY = (
    "The model's weights are packed in few bits, and cannot be changed. Keep an adapter unmerged, or make the change "
    "to the original model, save that, and load it with anpd.load_model(folder, bits=...)."
)
_IN_PLACE = re.compile(r"(?!requires_grad).*[^_]_|__(setitem|iadd|isub|imul|idiv|itruediv|ipow)__")  # names of methods
_aten = torch.ops.aten


def is_packed(model: Any) -> bool:
    return getattr(getattr(model.config, "quantization_config", None), "quant_method", None) == METHOD


def why_expanded(model: Any) -> str | None:
    """A cause for `slowed_by`, if the model's file had types that no kernel of ours reads."""
    if not (is_packed(model) and (types := model.config.quantization_config.expanded)):
        return None
    return f"some {', '.join(types)} tensors were expanded, as no kernel reads them as they are stored; choose Q4_K_M"


class PackedTensor(Tensor):
    """A matrix [outputs, inputs] or a stack of them. If it `is_transposed`, its last two dimensions are swapped."""

    format: Format
    panels: Tensor  # uint8, [bytes] or [matrices, bytes]
    order: Tensor | None  # as in `LowBit`
    is_transposed: bool

    def __new__(cls, format: Format, panels: Tensor, shape: Any, dtype: torch.dtype, *_: Any) -> "PackedTensor":
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))

    def __init__(
        self, format: Format, panels: Tensor, shape: Any, dtype: torch.dtype, order: Tensor | None = None,
        is_transposed: bool = False,
    ) -> None:  # fmt: skip
        self.format, self.panels, self.order, self.is_transposed = format, panels, order, is_transposed
        self._sizes = tuple(shape)  # Reading `shape` would go through `__torch_function__`, which is slow.

    @property
    def matrix(self) -> LowBit:
        """The stored matrix, or the first of a stack."""
        return LowBit(self.format, self.panels, self._sizes[-2:][:: -1 if self.is_transposed else 1], self.order)

    @property
    def mT(self) -> "PackedTensor":  # type: ignore[override]
        shape = *self._sizes[:-2], *self._sizes[:-3:-1]
        return PackedTensor(self.format, self.panels, shape, self.dtype, self.order, not self.is_transposed)

    def __getitem__(self, index: Any) -> Tensor:
        is_one = type(index) is int or (isinstance(index, Tensor) and not index.dim() and index.dtype is torch.int64)
        if len(self._sizes) == 2 or not is_one:
            return super().__getitem__(index)
        return PackedTensor(
            self.format, self.panels[index], self._sizes[1:], self.dtype, self.order, self.is_transposed
        )

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weights as an ordinary tensor."""
        dtype = dtype or self.dtype
        if len(self._sizes) == 3:
            return torch.stack([self[index].dequantize(dtype) for index in range(self._sizes[0])])  # type: ignore[call-arg]
        matrix, ids = self.matrix, torch.arange(self.matrix.shape[0], device="cpu")
        dense = matrix.rows(ids, dtype) if self._has_kernel(dtype) else matrix.dequantized().to(dtype)
        return dense.T if self.is_transposed else dense

    def _has_kernel(self, dtype: torch.dtype) -> bool:
        if cause := selection.why_unusable(self.format.name, dtype):
            warn_once(f"packed weights are expanded for every product, as {cause}")
        return cause is None

    def _as(self, dtype: torch.dtype) -> "PackedTensor":
        with torch.inference_mode(self.is_inference()):  # torch demands that a view be of its base's sort.
            return PackedTensor(self.format, self.panels, self._sizes, dtype, self.order, self.is_transposed)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor({self.format.name}, shape={self._sizes}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        arguments = self.format, self.panels, self._sizes, self.dtype, self.order, self.is_transposed
        return _unpickled, (LANES, isinstance(self, torch.nn.Parameter), *arguments)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = ["panels"] if self.order is None else ["panels", "order"]
        return names, (self.format, self.dtype, self.is_transposed)

    @classmethod
    def __tensor_unflatten__(cls, tensors: dict[str, Tensor], rest: Any, shape: Any, _: Any) -> "PackedTensor":
        return cls(rest[0], tensors["panels"], shape, rest[1], tensors.get("order"), rest[2])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            ours = _FUNCTIONS.get(func)
            result = ours(*args, **kwargs or {}) if ours else None
            return func(*args, **kwargs or {}) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in (_aten.detach.default, _aten.alias.default, _aten.clone.default):
            return args[0]._as(args[0].dtype)
        if func is _aten._to_copy.default:
            return _cast(args[0], kwargs.get("dtype"), kwargs.get("device"))
        if func is _aten.equal.default and all(type(x) is cls for x in args) and args[0].format is args[1].format:
            return args[0].shape == args[1].shape and torch.equal(args[0].panels, args[1].panels)
        given = dict(zip((argument.name for argument in func._schema.arguments), args)) | kwargs
        for argument in func._schema.arguments:
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written and any(isinstance(x, cls) for x in _pytree.tree_leaves(given.get(argument.name))):
                raise RuntimeError(_READ_ONLY)
        args, kwargs = _pytree.tree_map_only(cls, cls.dequantize, (args, kwargs))
        result = func(*args, **kwargs)
        return _pytree.tree_map_only(Tensor, _View.of, result) if func.is_view else result


class _View(Tensor):
    """Expanded weights that stand for a view of packed ones. A change to them would be lost, so it is refused."""

    @classmethod
    def of(cls, tensor: Tensor) -> Tensor:
        return Tensor._make_subclass(cls, tensor)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and type(args[0]) is cls and _IN_PLACE.fullmatch(func.__name__):
            raise RuntimeError(_READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def _unpickled(lanes: int, is_parameter: bool, *arguments: Any) -> Tensor:
    if lanes != LANES:
        raise ValueError("These weights were packed for another kind of processor. Load them with anpd.load_model.")
    tensor = PackedTensor(*arguments)
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


def _cast(weight: PackedTensor, dtype: torch.dtype | None, device: torch.device | None) -> Tensor:
    if device is not None and device.type != "cpu":
        raise ValueError(
            f'{ONLY_CPU}, and not on {device}. Give a pipeline device="cpu", or load the original with from_pretrained.'
        )
    dtype = dtype or weight.dtype
    return weight._as(dtype) if dtype.is_floating_point else weight.dequantize().to(dtype)


class _Product(torch.autograd.Function):
    """Lets gradients pass through the layer, to an adapter before it."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: PackedTensor, bias: Tensor | None) -> Tensor | None:
        context.weight = weight
        return weight.matrix.linear(x, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if context.needs_input_grad[2] else None
        return gradient @ context.weight.dequantize(gradient.dtype), None, of_bias


def _check_is_frozen(weight: Any) -> None:
    if type(weight) is PackedTensor and weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            "Packed weights cannot be trained. Train adapters alone, with no packed layer in peft's modules_to_save, "
            "or call model.requires_grad_(False)."
        )


def _linear(input: Any, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    _check_is_frozen(weight)
    if type(weight) is not PackedTensor or weight.is_transposed or weight.dim() != 2 or type(input) is PackedTensor:
        return None
    is_usual = input.numel() and input.shape[-1:] == weight.shape[1:] and launch.readable(input, input.dtype)
    if not (is_usual and (bias is None or bias.shape == weight.shape[:1]) and weight._has_kernel(input.dtype)):
        return None
    bias = bias if bias is None or bias.dtype is input.dtype else bias.to(input.dtype)
    return _Product.apply(input, weight, bias) if torch.is_grad_enabled() else weight.matrix.linear(input, bias)


def _matmul(x: Any, matrix: Any, **options: Any) -> Tensor | None:
    return None if options or type(matrix) is not PackedTensor else _linear(x, matrix.mT)


def _addmm(bias: Any, x: Any, matrix: Any, **options: Any) -> Tensor | None:
    return None if options or type(matrix) is not PackedTensor else _linear(x, matrix.mT, bias)


def _embedding(input: Tensor, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any) -> Any:
    _check_is_frozen(weight)
    if max_norm is not None or weight.is_transposed or weight.dim() != 2 or not weight._has_kernel(weight.dtype):
        return None
    if input.dtype not in (torch.int32, torch.int64) or not input.is_cpu or not input.numel():
        return None
    # A captured pass cannot read its ids, and has only those that the verifier let through.
    if launch.local.recorder is None and not 0 <= input.min() <= input.max() < len(weight):
        raise IndexError(f"A token id is out of range: the model embeds only {len(weight)}. Use its own tokenizer.")
    return weight.matrix.rows(input.long(), weight.dtype)


def _set_data(weight: Tensor, data: Tensor) -> None:
    if type(weight) is PackedTensor and getattr(data, "panels", None) is not weight.panels:
        raise RuntimeError(_READ_ONLY)


def _refuse(weight: Tensor, *_: Any) -> None:
    if type(weight) is PackedTensor:
        raise RuntimeError(_READ_ONLY)


def _refuse_storage(weight: Tensor) -> None:
    raise RuntimeError(
        "Packed weights cannot be saved as safetensors. Give peft's save_pretrained save_embedding_layers=False, "
        "or save weight.dequantize()."
    )


def _share_memory(weight: PackedTensor) -> Tensor:
    weight.panels.share_memory_()
    return weight


# Each of these returns None to leave a call to torch.
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    torch.addmm: _addmm,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((Tensor.t, Tensor.T.__get__), lambda weight: weight.mT if weight.dim() == 2 else None),  # type: ignore[attr-defined]
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.__setitem__: _refuse,
    Tensor.storage: _refuse_storage,
    Tensor.share_memory_: _share_memory,
}
