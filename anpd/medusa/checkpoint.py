"""Read Medusa heads in any of their published layouts, and write them in the smallest layout."""

import functools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from transformers.utils import cached_file

from anpd.atomic import write_atomically
from anpd.medusa.heads import Heads

WEIGHTS, CONFIG = "medusa_lm_head.safetensors", "config.json"
_FILES = (
    WEIGHTS, "medusa_lm_head.pt",
    "model.safetensors.index.json", "model.safetensors", "pytorch_model.bin.index.json", "pytorch_model.bin",
)  # fmt: skip
_PREFIX = "medusa_head."  # begins the heads' keys in the checkpoint of a whole model
_KEY = re.compile(rf"({re.escape(_PREFIX)})?(\d{{1,3}}\.\d{{1,3}}\.(linear\.weight|linear\.bias|weight))")
_CURE = "Give the folder or Hub name of Medusa heads, or make some with `anpd train-heads`."


def load(source: str | os.PathLike[str]) -> Heads:
    """Read the heads from `source`, which is a folder, a weights file or a name on the Hub."""
    name = os.path.expanduser(source)
    is_file = os.path.isfile(name)
    if is_file and not name.endswith((".safetensors", ".pt", ".pth", ".bin", ".index.json")):
        raise ValueError(f"{name} is not a weights file. {_CURE}")
    if not (is_file or os.path.isdir(name) or re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)):
        raise FileNotFoundError(f"There is no folder {name}. {_CURE}")
    find = functools.partial(_find, str(Path(name).parent) if is_file else name)
    path = Path(name) if is_file else next(filter(None, map(find, _FILES)), None)
    if path is None:
        raise ValueError(f"{name} holds neither {WEIGHTS}, {_FILES[1]} nor a whole model. {_CURE}")
    try:
        tensors = {key: tensor for part in _shards(path, find) for key, tensor in _read(part).items()}
    except Exception as error:  # JSON, safetensors and torch's unpickler each raise their own classes.
        raise ValueError(
            f"Cannot read {path}: it is damaged, or holds more than weights ({type(error).__name__}). "
            "Download or train the heads again."
        ) from error
    return _assemble(tensors, name, _base_model(find(CONFIG)))


def save(heads: Heads, folder: Path) -> None:
    """Write heads that have no projections of their own, and so use the model's output layer."""
    tensors = {
        f"{head}.{block}.linear.{name}": tensor.detach().cpu()
        for head, blocks in enumerate(heads.blocks)
        for block, pair in enumerate(blocks)
        for name, tensor in zip(("weight", "bias"), pair)
    }
    config = {
        "base_model_name_or_path": heads.base_model,
        "medusa_num_heads": len(heads),
        "medusa_num_layers": len(heads.blocks[0]),
        "version": "2",
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / WEIGHTS, safetensors.torch.save(tensors))
    write_atomically(folder / CONFIG, json.dumps(config, indent=2).encode() + b"\n")


def _find(place: str, file: str) -> Path | None:
    """The path of `file` in a folder, or in a repository on the Hub. None if there is no such file."""
    try:
        found = cached_file(place, file, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        raise FileNotFoundError(f"There is no folder {place}, and the Hub cannot supply it. {_CURE}") from error
    return Path(found) if found else None


def _shards(path: Path, find: Callable[[str], Path | None]) -> list[Any]:
    """The files to read: `path` itself or, if it is a sharded model's index, only the shards that hold heads."""
    if not path.name.endswith(".index.json"):
        return [path]
    places = json.loads(path.read_bytes())["weight_map"]
    return [find(Path(shard).name) for shard in {shard for key, shard in places.items() if key.startswith(_PREFIX)}]


def _read(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "pt") as file:
            # Clone each tensor, since it maps the file, which may be replaced while the heads are in use.
            return {key[2]: file.get_tensor(key[0]).clone() for key in map(_KEY.fullmatch, file.keys()) if key}
    state = torch.load(path, map_location="cpu", weights_only=True)
    return {key[2]: state[key[0]].detach().contiguous() for key in map(_KEY.fullmatch, state) if key}


def _assemble(tensors: dict[str, Tensor], name: str, base_model: str) -> Heads:
    """Build the heads. Their number and depth come from the tensors' names, since published configs get them wrong."""
    if not tensors:
        raise ValueError(f"{name} holds no Medusa heads. {_CURE}")
    places = [(*map(int, key.split(".")[:2]), ".linear." in key) for key in tensors]
    count = 1 + max(head for head, _, _ in places)
    depth = 1 + max((block for _, block, residual in places if residual), default=-1)
    first = next(iter(tensors.values()))
    size = first.shape[-1] if first.dim() else 0

    def take(key: str, *shape: int) -> Tensor:
        tensor = tensors.get(key)
        if tensor is None or tensor.shape != shape or not tensor.is_floating_point():
            found = "is missing" if tensor is None else f"is {tensor.dtype} {list(tensor.shape)}, not {list(shape)}"
            raise ValueError(f"In the Medusa heads in {name}, {key} {found}. Download or train them again.")
        return tensor

    blocks = [
        [(take(f"{k}.{j}.linear.weight", size, size), take(f"{k}.{j}.linear.bias", size)) for j in range(depth)]
        for k in range(count)
    ]
    rows = [tensor.numel() // max(size, 1) for key, tensor in tensors.items() if ".linear." not in key]
    projections = [take(f"{k}.{depth}.weight", rows[0], size) for k in range(count)] if rows else []
    return Heads(blocks, projections, name, base_model)


def _base_model(config: Path | None) -> str:
    """The base model's name, or "" if the config cannot be read. The name is only used in error messages."""
    try:
        return str(json.loads(config.read_bytes())["base_model_name_or_path"]) if config else ""
    except (OSError, ValueError, KeyError, TypeError):
        return ""
