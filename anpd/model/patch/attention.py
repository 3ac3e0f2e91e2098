"""Fusions for attention: transformers' sdpa function, a family's own eager function, and the rotary embedding."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from anpd import signals
from anpd.kernels import attention, launch, rowwise
from anpd.model.patch.site import Fused, Site
from anpd.model.patch.trace import Operations, Trace
from anpd.model.replay import capture

_EXTRAS = ("position_bias", "softcap", "s_aux", "head_mask")
_MOST_FOLDED = 64  # With more tokens than this, repeating the mask costs more than repeating the keys.
# An eager function may make only these operations. Others, such as a clamp, could pass a comparison on samples.
_SMOOTH = {"add", "bmm", "cat", "clone", "div", "max", "mul", "sub", "tanh", "_softmax", "_to_copy", "_unsafe_view"}


def sdpa(site: Site) -> Fused:
    context, verdicts = site.context, WeakIdKeyDictionary()  # All layers of a pass share a mask or two.

    def is_causal_chunk(mask: Any, tokens: int, keys: int) -> bool:
        """Whether the mask of a prompt's later chunk hides only later tokens. The kernel is faster without it."""
        if not (context.prefilling and keys > tokens > _MOST_FOLDED and isinstance(mask, Tensor)):
            return False
        if mask not in verdicts:
            fits = mask.dtype is torch.bool and mask.shape == (1, 1, tokens, keys)
            verdicts[mask] = fits and torch.equal(mask, torch.ones_like(mask).tril_(keys - tokens))
        return bool(verdicts[mask])

    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None] | None:
        if args or kwargs.get("dropout") or any(kwargs.get(name) is not None for name in _EXTRAS):
            return None
        if not query.dim() == key.dim() == 4:
            return None
        (_, heads, tokens, _), scale, mask, out = query.shape, _scale(query, kwargs), attention_mask, None
        causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
        if isinstance(scale, int | float) and "attention" in context.kernels and not context.leaves_to_torch(tokens):
            if is_causal_chunk(mask, tokens, key.shape[2]):
                out = attention.attention(query, key, value, None, scale, True, past=key.shape[2] - tokens)
            else:
                out = attention.attention(query, key, value, mask, scale, bool(tokens > 1 and mask is None and causal))
        shared_mask = isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[1:3] == (1, tokens)
        if out is None and tokens <= _MOST_FOLDED and shared_mask and heads > key.shape[1] == value.shape[1]:
            out = attention.folded(query, key, value, mask, scale)
        return None if out is None else (out, None)

    return attend


def _scale(query: Tensor, kwargs: dict[str, Any]) -> Any:
    return query.shape[-1] ** -0.5 if kwargs.get("scaling") is None else kwargs["scaling"]


class EagerAttention:
    """Replaces a family's eager function, which may cap the scores or have sinks, if both agree on samples."""

    def __init__(self, site: Site) -> None:
        self._context, self._theirs, self._code = site.context, site.theirs, site.code
        self._agrees: dict[Hashable, bool] = {}

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None] | None:
        usual = query.dim() == key.dim() == 4 and not (args or kwargs.get("dropout") or kwargs.get("output_attentions"))
        if not usual or self._context.leaves_to_torch(query.shape[2]) or not self._matches(module, query, key, kwargs):
            return None
        out = _eager(query, key, value, attention_mask, kwargs)
        return None if out is None else (out, None)

    def _matches(self, module: Any, query: Tensor, key: Tensor, kwargs: dict[str, Any]) -> bool:
        options: Any = tuple((name, x if isinstance(x, int | float) else type(x)) for name, x in kwargs.items())
        if (id(module), options) not in self._agrees:
            attributes = self._context.fingerprinter.of_attributes(module, tensors=False)
            self._agrees[id(module), options] = self._context.remembered(
                functools.partial(self._compare, module, query.shape[1], key.shape[1], query.shape[3], kwargs),
                subject=self._code.functions,
                settings=(attributes, *module._parameters, options),
            )
        return self._agrees[id(module), options]

    @signals.uninterrupted()  # It switches torch's modes off and on again.
    def _compare(self, module: Any, heads: int, kv_heads: int, size: int, kwargs: dict[str, Any]) -> bool:
        if any(isinstance(x, Tensor) for name, x in kwargs.items() if name not in ("s_aux", "position_ids")):
            return False
        with capture.unrecorded(), launch.recorded_by(None):
            draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
            key, value = draw((2, 1, kv_heads, 5, size), device="cpu")
            # Small scores reveal a sink, and huge scores reveal a cap.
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
    return attention.attention(query, key, value, mask, scale, False, cap, kwargs.get("s_aux"), eager=True)


def rotation(site: Site) -> Fused | None:
    check = functools.partial(_is_rotation, site.theirs, site.context.kernels.dtype)
    return _rotate if site.context.remembered(check, subject=site.code.functions, settings=site.theirs) else None


def _is_rotation(function: Any, dtype: torch.dtype) -> bool:
    shapes = {"q": (1, 3, 2, 10), "k": (1, 3, 2, 10), "cos": (1, 2, 10), "sin": (1, 2, 10)}
    inputs = {name: torch.ones(shape, dtype=dtype, device="cpu") for name, shape in shapes.items()}
    (q, k, cos, sin), trace = inputs.values(), Trace(inputs)
    wanted = trace.of(lambda: [rowwise.rotate_reference(x, cos, sin) for x in (q, k)])
    return wanted is not None and trace.of(lambda: function(q, k, cos, sin)) == wanted


def _rotate(*args: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor] | None:
    if len(args) != 4 or kwargs:
        return None
    query, key = (rowwise.rotate(x, *args[2:]) for x in args[:2])
    return None if query is None or key is None else (query, key)
