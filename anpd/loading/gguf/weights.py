"""Build a model from a GGUF file, one tensor at a time."""

import copy
import math
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from transformers.utils.logging import tqdm

from anpd.errors import LoadError, first_line
from anpd.kernels.launch import KINDS
from anpd.kernels.lowbit import matrix
from anpd.kernels.lowbit.formats import FORMATS
from anpd.loading import quantizer
from anpd.loading.gguf import configs, rope
from anpd.loading.gguf.file import File, Stored
from anpd.loading.gguf.recipes import Recipe, Recipes
from anpd.model.packed import PackedTensor

_FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_OPTIONS = "attn_implementation", "device_map", "trust_remote_code"  # of `from_pretrained`, beside those for the Hub
_ROWS = 1024  # This many rows are expanded at a time.


def is_quantised(file: File) -> bool:
    return any(stored.type not in _FLOATS for stored in file.tensors.values())


def size_of(file: File, dtype: torch.dtype) -> int:
    """The bytes that the file's weights take once they are loaded."""
    stored = file.tensors.values()
    return sum(x.size if x.type.name in FORMATS else math.prod(x.shape) * dtype.itemsize for x in stored)


def dtype_of(file: File) -> torch.dtype:
    """The first of bfloat16, float16 and float32 that keeps the numbers of every matrix that is not quantised."""
    matrices = [x for name, x in file.tensors.items() if x.type in _FLOATS and len(x.shape) > 1 and "conv" not in name]
    halves = [torch.bfloat16] if file.architecture == "gemma3" else [torch.bfloat16, torch.float16]  # It overflows.
    for dtype in filter(KINDS.__contains__, halves):
        others = (_floats(x.mapped(), x.type) for x in matrices if _FLOATS[x.type] is not dtype)
        parts = (part for other in others for part in other.flatten(0, -2).split(_ROWS))
        if all(torch.equal(part.to(dtype).to(part.dtype), part) for part in parts):
            return dtype
    return torch.float32


@torch.inference_mode(False)  # A parameter cannot be made of a packed inference tensor.
def load(file: File, config: Any, bits: int | None, dtype: torch.dtype | None, options: dict[str, Any]) -> Any:
    if other := next((name for name in options if name not in _OPTIONS), None):
        raise LoadError(f"A GGUF file takes no {other}=. Leave it out, and change the model after loading it.")
    if bits and is_quantised(file):
        raise LoadError(f"{file.path} is quantised already, and its numbers are kept. Leave out the bits.")
    try:
        with torch.device("meta"):
            empty = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
    except Exception as error:
        raise file.damaged(f"its settings do not make a model ({first_line(error)})") from error
    loader = _Loader(file, empty, bits, dtype if dtype in KINDS else dtype_of(file))
    pool = ThreadPoolExecutor(min(4, torch.get_num_threads()) if is_quantised(file) else 1)
    try:
        tensors = tqdm(pool.map(loader.tensor, loader.recipes), f"Reading {file.path.name}", len(loader.recipes), False)
        state = dict(zip(loader.recipes, tensors))
    finally:
        pool.shutdown(cancel_futures=True)
    if bits or is_quantised(file):
        options = options | {"quantization_config": quantizer.PackedConfig(None, sorted(loader.expanded))}
    model = type(empty).from_pretrained(None, config=config, state_dict=state, dtype=loader.dtype, **options)
    model.generation_config = configs.generation_config(file, config)
    model.name_or_path = model.config.name_or_path = config.name_or_path
    return model


class _Loader:
    """Checks at once that the file has the model's tensors and no others, and then reads each on request."""

    def __init__(self, file: File, empty: Any, bits: int | None, dtype: torch.dtype) -> None:
        self._file, self._empty, self._bits, self.dtype = file, empty, bits, dtype
        self.expanded: set[str] = set()
        self._shapes = {
            name: tuple((x.mT if quantizer.is_transposed(empty, name) else x).shape)
            for name, x in empty.state_dict().items()
            if not (name == "lm_head.weight" and empty.config.tie_word_embeddings)
        }
        recipes = Recipes(file, empty.config)
        self.recipes = {name: recipes.of(name, shape) for name, shape in self._shapes.items()}
        for name, recipe in self.recipes.items():
            self._check_shape(name, recipe)
        used = {piece.tensor for recipe in self.recipes.values() for piece in recipe.pieces}
        for name in sorted(file.tensors.keys() - used - set(rope.TENSORS)):
            layer = re.match(r"blk\.(\d+)\.", name)
            if not (layer and empty.config.num_hidden_layers <= int(layer[1]) < file.get("block_count")):
                raise file.unsupported(f"the tensor {name!r}")

    def tensor(self, name: str) -> Tensor:
        recipe, shape = self.recipes[name], self._shapes[name]
        first, *others = (self._file.tensors[piece.tensor].type for piece in recipe.pieces)
        is_transposed = quantizer.is_transposed(self._empty, name)
        if first.name in FORMATS and others in ([], [first]) and len(shape) > 1 and not recipe.is_vector:
            packed = self._packed(recipe, first, shape)
            return packed.mT if is_transposed else packed
        dense = self._dense(recipe).reshape(shape)
        dense = dense.mT if is_transposed else dense
        if self._bits and (bits := quantizer.bits_for(self._empty, name, self._bits)):
            return quantizer.rounded(self._empty, name, dense, bits, self.dtype)
        # Transformers casts a vector itself, since a model may keep some in float32.
        return dense.to(torch.float32 if recipe.is_vector else self.dtype, copy=True)

    def _check_shape(self, name: str, recipe: Recipe) -> None:
        wanted = self._shapes[name]
        for piece in recipe.pieces:
            shape = [1, *self._file.tensors[piece.tensor].shape]
            axis = -1 if recipe.is_vector or len(shape) == 1 else -2
            shape[axis] = len(range(shape[axis])[piece.rows]) * len(recipe.pieces)
            if [size for size in shape if size != 1] != [size for size in wanted if size != 1]:
                stored = self._file.tensors[piece.tensor].shape
                raise self._file.damaged(f"{piece.tensor} has the shape {stored}, and its settings ask for {wanted}")

    def _packed(self, recipe: Recipe, type: Type, shape: tuple[int, ...]) -> PackedTensor:
        """Whole rows of blocks can be joined and reordered as they are. For columns, the input is reordered."""
        format = FORMATS[type.name]
        panels = matrix.allocate(format, shape)
        pieces = [np.atleast_2d(self._file.tensors[name].mapped())[..., rows, :] for name, rows in recipe.pieces]
        for index in np.ndindex(shape[:-2]):
            rows = np.concatenate([piece[index] for piece in pieces]) if len(pieces) > 1 else pieces[0][index]
            if not format.has_finite_scales(rows):
                raise self._file.damaged(f"{recipe.pieces[0].tensor} has scales that are not numbers")
            matrix.interleave(format, rows if recipe.rows is None else rows[recipe.rows], panels[index])
        order = None if recipe.columns is None else torch.from_numpy(recipe.columns.argsort())
        return PackedTensor(format, panels, shape, self.dtype, order)

    def _dense(self, recipe: Recipe) -> Tensor:
        axis, name = -1 if recipe.is_vector else -2, recipe.pieces[0].tensor
        pieces = [self._numbers(self._file.tensors[name]) for name, _ in recipe.pieces]
        pieces = [
            x[..., rows] if recipe.is_vector else torch.atleast_2d(x)[..., rows, :]
            for x, (_, rows) in zip(pieces, recipe.pieces)
        ]
        dense = torch.cat(pieces, axis) if len(pieces) > 1 else pieces[0]
        # A download that was cut short may have its full length, and zeros in place of what is missing.
        if recipe.is_vector and (dense.isnan().any() or (name.endswith("norm.weight") and not dense.any())):
            raise self._file.damaged(f"{name} is all zeros, or has values that are not numbers")
        for dim, order in ((axis, recipe.rows), (-1, recipe.columns)):
            dense = dense if order is None else dense.index_select(dim, torch.from_numpy(order))
        return recipe.restore(dense.float()) if recipe.restore else dense

    def _numbers(self, stored: Stored) -> Tensor:
        if stored.type in _FLOATS:
            return _floats(stored.mapped(), stored.type)
        self.expanded.add(stored.type.name)
        rows = stored.mapped().reshape(math.prod(stored.shape[:-1]), -1)
        dense = torch.empty((len(rows), stored.shape[-1]), dtype=self.dtype, device="cpu")
        try:
            for first in range(0, len(rows), _ROWS):
                dense[first : first + _ROWS] = torch.from_numpy(gguf.dequantize(rows[first:][:_ROWS], stored.type))
        except NotImplementedError:
            raise self._file.unsupported(f"tensors of the type {stored.type.name}") from None
        return dense.reshape(stored.shape)


def _floats(rows: np.ndarray, type: Type) -> Tensor:
    return torch.from_numpy(rows).view(_FLOATS[type])
