"""The processes that share one model by tensor or pipeline parallelism. They must all make the same passes."""

from typing import Any, TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


class Ranks:
    """Every rank must call the same methods in the same order. For a model in one process they cost nothing."""

    def __init__(self, model: Any) -> None:
        mesh = getattr(model, "_device_mesh", None) if is_distributed() else None
        if mesh is None and is_distributed():  # torch's own `parallelize_module` leaves the mesh only on the weights.
            mesh = next((weight.device_mesh for weight in model.parameters() if hasattr(weight, "device_mesh")), None)
        self._groups = [group for group in mesh.get_all_groups() if group.size() > 1] if mesh is not None else []

    @property
    def are_several(self) -> bool:
        return bool(self._groups)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's `value`, in an order on which all ranks agree."""
        values = [value]
        for group in self._groups:
            parts: list[Any] = [None] * group.size()
            dist.all_gather_object(parts, values, group)
            values = [each for part in parts for each in part]
        return values

    def first(self, value: Value) -> Value:
        return self.gather(value)[0]
