"""A GGUF file's settings and tensors, over all its parts, with clear errors for a file that is not whole."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from anpd.errors import LoadError, first_line

_LENGTH = struct.Struct("<Q")
_NEEDED: Any = object()


class Stored(NamedTuple):
    """A tensor in a file."""

    type: gguf.GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order
    path: Path
    offset: int
    size: int  # bytes

    def mapped(self) -> np.ndarray:
        """The bytes, [..., bytes of a row]. Their pages leave this process's memory when the array is dropped."""
        return (
            np.memmap(self.path, np.uint8, "c", self.offset, self.size).view(np.ndarray).reshape(*self.shape[:-1], -1)
        )


class _Reader(gguf.GGUFReader):
    """The library's reader makes numpy views for each element of an array, which takes seconds for a vocabulary.

    This one reads an array at once, and gives it as the last part of its field.
    """

    def _get(self, offset: int, dtype: Any, count: Any = 1, override_order: Any = None) -> Any:
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        element, count = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0]), self._get(orig_offs + 4, np.uint64)[0]
        start = end = orig_offs + 12
        if element == gguf.GGUFValueType.STRING:
            self._get(start, np.uint64, count)  # A count that the file cannot hold fails here, before a long walk.
            memory, strings = self.data.data, []
            for _ in range(count):
                start = end + 8
                if start > len(memory) or (end := start + _LENGTH.unpack_from(memory, end)[0]) > len(memory):
                    raise EOFError
                strings.append(str(memory[start:end], "utf-8", "replace"))
            values = np.array(strings, object)
        else:
            values = self._get(start, self.gguf_scalar_to_np[element], count)
            end += values.nbytes
        return end - orig_offs, [values], [0], [gguf.GGUFValueType.ARRAY]


class File:
    def __init__(self, paths: list[Path]) -> None:
        self.path, self.tensors = paths[0], dict[str, Stored]()
        self.settings, *others = map(self._read, paths)
        if (count := self.settings.get("split.count") or 1) != len(paths):
            raise LoadError(
                f"{self.path} belongs to a model of {count} parts. Keep them in one folder under their own names, "
                "which end as in -00001-of-00002.gguf."
            )
        if [other.get("split.no") for other in others] != list(range(1, count)):
            raise self.damaged("its parts are not in order")
        if self.settings.get("split.tensors.count", len(self.tensors)) != len(self.tensors):
            raise self.damaged("its parts do not belong together")
        self.architecture = str(self.settings.get("general.architecture"))

    def get(self, key: str, default: Any = _NEEDED) -> Any:
        """A setting of the architecture, such as "block_count"."""
        if (value := self.settings.get(f"{self.architecture}.{key}", default)) is _NEEDED:
            raise self.damaged(f"it has no setting {self.architecture}.{key}")
        return value

    def damaged(self, cause: str, path: Path | None = None) -> LoadError:
        return LoadError(f"{path or self.path} is damaged: {cause}. Download it again, or convert the model anew.")

    def unsupported(self, what: str) -> LoadError:
        return LoadError(
            f"{self.path} has {what}, which anpd cannot read. Load the original checkpoint with bits=4 or --bits 4."
        )

    def _read(self, path: Path) -> dict[str, Any]:
        """Add a part's tensors, and return its settings."""
        with path.open("rb") as stream:
            if (start := stream.read(40))[:4] != b"GGUF":
                cure = "Give a .gguf file, or the folder that holds a checkpoint's config.json."
                if start.startswith(b"version https://git-lfs"):
                    cure = "It only points to one: run `git lfs pull`."
                raise LoadError(f"{path} is not a GGUF file. {cure}")
        try:
            reader = _Reader(path)
            settings = {name: _value_of(field) for name, field in reader.fields.items()}
        except EOFError:
            raise self.damaged(f"it ends early, after {path.stat().st_size:,} bytes", path) from None
        except (ValueError, KeyError, IndexError, OverflowError) as error:
            if gguf.GGMLQuantizationType.__name__ in str(error):
                raise self.unsupported(f"a tensor of an unknown type ({first_line(error)})") from error
            raise self.damaged(first_line(error), path) from error
        if reader.byte_order != "I":
            raise self.unsupported("the byte order of another kind of processor")
        end = 0
        for tensor in sorted(reader.tensors, key=lambda tensor: tensor.data_offset):
            if tensor.data_offset < end or tensor.name in self.tensors:
                raise self.damaged(f"the tensor {tensor.name!r} overlaps another", path)
            end, shape = tensor.data_offset + tensor.n_bytes, tuple(reversed(tensor.shape.tolist()))
            self.tensors[tensor.name] = Stored(tensor.tensor_type, shape, path, tensor.data_offset, tensor.n_bytes)
        return settings


def _value_of(field: Any) -> Any:
    return field.parts[-1].tolist() if field.types == [gguf.GGUFValueType.ARRAY] else field.contents()
