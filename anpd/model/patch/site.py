"""What a fusion is shown when it is asked whether it can replace a module's forward or a function."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn

from anpd.kernels.selection import Kernels
from anpd.model import compat
from anpd.model.code import LIBRARIES, Code
from anpd.model.patch import formats, quantization
from anpd.model.replay.fingerprint import Fingerprinter
from anpd.model.runner import ModelRunner

# Our version of some code takes that code's arguments. It returns None to leave a call to the model's own code.
Fused = Callable[..., Any]
WeightsOf = Callable[[Tensor, Kernels], Any]  # This finds a weight's format, as `formats.weights_of` does.

# Where only torch uses matrix units, it takes a prefill of more positions than this. The output layer is never asked
# for more positions, so the first token's bits do not depend on how many logits a drafter wants.
LONG_PREFILL = 96


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


class Context:
    """What the fusions of one patched model share, and what they found in it."""

    def __init__(self, model: Any, kernels: Kernels, weights_of: WeightsOf = formats.weights_of) -> None:
        self.kernels, self.weights = kernels, lambda weight: weights_of(weight, kernels)
        self.code_of: Callable[[type], Code] = functools.cache(Code.of)
        self.fingerprinter = Fingerprinter()
        self.enabled = True  # While this is False, every fusion leaves its calls to the model's own code.
        self.prefilling = False
        self.unread: set[str] = set()  # the types of weight that no kernel reads
        self.fused: set[str] = set()  # the fusions that trees depend on: the operations of `StateLayer`, and OFFSETS
        self.counts_positions = not compat.takes_position_ids(model)
        self.has_experts = False
        self.has_transposed = False  # whether a layer other than the experts stores its weights [inputs, outputs]
        self.on_kernels = self.in_torch = 0  # how many matrices our kernels multiply by, and how many they do not
        self._matches, self._is_library = ModelRunner.of(model).matches, dict[int, bool]()

    def runs_library_code(self, module: nn.Module) -> bool:
        if id(module) not in self._is_library:
            self._is_library[id(module)] = self.code_of(type(module)).packages_for(module) <= LIBRARIES
        return self._is_library[id(module)]

    def rounds_activations(self, module: nn.Module) -> bool:
        """Whether the module quantises its activations. Of layers that are set up alike, only the first is tried."""
        if (declared := quantization.is_declared(module)) or (setup := quantization.setup_to_try(module)) is None:
            return declared
        code = self.code_of(type(module))
        trial = functools.partial(quantization.is_observed, module, code.packages_for(module), self.kernels.dtype)
        return bool(self.remembered(trial, subject=code.identity, settings=setup))

    @property
    def torch_prefills(self) -> bool:
        return self.kernels.torch_prefills(self.has_transposed)

    def leaves_to_torch(self, positions: int) -> bool:
        return self.prefilling and positions > LONG_PREFILL and self.torch_prefills

    def remembered(self, recognise: Callable[[], Any], *, subject: Hashable, settings: Hashable = None) -> Any:
        """The result of `recognise`, which is kept for later calls. It must depend only on the two keywords."""
        key = _MatchKey(subject, settings, self.kernels.dtype)
        if key not in self._matches:
            self._matches[key] = recognise()
        return self._matches[key]


class _MatchKey(NamedTuple):
    subject: Hashable  # the code that was examined
    settings: Hashable
    dtype: Any


class Site(NamedTuple):
    """A place where a fusion might go."""

    context: Context
    module: Any  # the user's module. For a function, this is one of the modules whose forward calls it.
    copy: Any  # that module's copy in the patched model
    theirs: Callable[..., Any]  # the code that would be replaced

    @property
    def code(self) -> Code:
        return self.context.code_of(type(self.module))

    @property
    def attributes(self) -> Hashable:
        """A summary of the module's settings, without its weights."""
        return self.context.fingerprinter.of_attributes(self.module, tensors=False)
