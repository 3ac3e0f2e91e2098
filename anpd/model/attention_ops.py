"""Attention on our kernel, in place of transformers' sdpa function and of a family's own eager one."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from anpd.kernels import attention, launch
from anpd.kernels.selection import Kernels
from anpd.model import capture
from anpd.model.code import Code
from anpd.model.fingerprint import Fingerprinter
from anpd.model.trace import Operations

_EXTRAS = ("position_bias", "softcap", "s_aux", "head_mask")
_MOST_FOLDED = 64  # tokens; for more, repeating the mask costs more than repeating the keys
# All that an eager function may do. Samples would miss a clamp that they do not reach.
_SMOOTH = {"add", "bmm", "cat", "clone", "div", "max", "mul", "sub", "tanh", "_softmax", "_to_copy", "_unsafe_view"}


class Context(Protocol):
    """What `Ops` lends to the functions that it puts in."""

    kernels: Kernels
    on_trees: set[Any]

    @property
    def code_of(self) -> Callable[[type], Code]: ...

    def leaves_to_torch(self, positions: int) -> bool: ...

    def remembered(self, key: Hashable, recognise: Callable[[], Any]) -> Any: ...


def sdpa(
    ops: Context, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    mask, out = attention_mask, None
    usual = not (args or kwargs.get("dropout") or any(kwargs.get(name) is not None for name in _EXTRAS))
    if usual and query.dim() == key.dim() == 4:
        (_, heads, tokens, _), scale = query.shape, _scale(query, kwargs)
        causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
        if isinstance(scale, int | float) and "attention" in ops.kernels and not ops.leaves_to_torch(tokens):
            out = attention.attention(query, key, value, mask, scale, bool(tokens > 1 and mask is None and causal))
        shared_mask = isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[1:3] == (1, tokens)
        if out is None and tokens <= _MOST_FOLDED and shared_mask and heads > key.shape[1] == value.shape[1]:
            out = attention.folded(query, key, value, mask, scale)
    if out is None:
        return sdpa_attention_forward(module, query, key, value, mask, *args, **kwargs)
    return out, None


def _scale(query: Tensor, kwargs: dict[str, Any]) -> Any:
    return query.shape[-1] ** -0.5 if kwargs.get("scaling") is None else kwargs["scaling"]


class Eager:
    """Each family has its own function, some with a cap on the scores or with sinks. Ours runs where they agree."""

    def __init__(self, ops: Context, theirs: Callable[..., Any], code: Code) -> None:
        self._ops, self._theirs, self._code = ops, theirs, code
        self._agrees: dict[Hashable, bool] = {}

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> Any:
        usual = query.dim() == key.dim() == 4 and not (args or kwargs.get("dropout") or kwargs.get("output_attentions"))
        if usual and not self._ops.leaves_to_torch(query.shape[2]) and self._matches(module, query, key, kwargs):
            out = _eager(query, key, value, attention_mask, kwargs)
            if out is not None:
                return out, None
        return self._theirs(module, query, key, value, attention_mask, *args, **kwargs)

    def _matches(self, module: Any, query: Tensor, key: Tensor, kwargs: dict[str, Any]) -> bool:
        settings: Any = tuple((name, x if isinstance(x, int | float) else type(x)) for name, x in kwargs.items())
        if (id(module), settings) not in self._agrees:
            attributes: Any = Fingerprinter().of_attributes(module, tensors=False), tuple(module._parameters)
            compare = functools.partial(self._compare, module, query.shape[1], key.shape[1], query.shape[3], kwargs)
            self._agrees[id(module), settings] = self._ops.remembered(
                (self._code.functions, attributes, settings), compare
            )
        return self._agrees[id(module), settings]

    def _compare(self, module: Any, heads: int, kv_heads: int, size: int, kwargs: dict[str, Any]) -> bool:
        if any(isinstance(x, Tensor) for name, x in kwargs.items() if name not in ("s_aux", "position_ids")):
            return False
        with capture.unrecorded(), launch.recorded_by(None):
            draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
            key, value = draw((2, 1, kv_heads, 5, size), device="cpu")
            # Mild scores show a sink, and huge ones a cap.
            query = draw((1, heads, 3, size), device="cpu") * key.new_tensor([[0.1], [1], [100]])
            mask = draw((1, 1, 3, 5), device="cpu")
            ours = _eager(query, key, value, mask, kwargs)
        with torch.utils._python_dispatch._disable_current_modes(), torch.inference_mode(False), torch.no_grad():
            try:
                with Operations() as made:
                    theirs = self._theirs(module, query.clone(), key.clone(), value.clone(), mask.clone(), **kwargs)[0]
            except (RuntimeError, TypeError, IndexError):
                return False
            same = ours is not None and ours.shape == theirs.shape and torch.allclose(ours, theirs.float(), 1e-3, 1e-3)
        return same and made.names <= _SMOOTH


def _eager(query: Tensor, key: Tensor, value: Tensor, mask: Any, kwargs: dict[str, Any]) -> Tensor | None:
    scale, cap = _scale(query, kwargs), kwargs.get("softcap") or 0
    if not (isinstance(scale, int | float) and isinstance(cap, int | float)):
        return None
    if not (mask is None or (isinstance(mask, Tensor) and mask.is_floating_point())):
        return None
    return attention.attention(query, key, value, mask, scale, False, cap, kwargs.get("s_aux"))
