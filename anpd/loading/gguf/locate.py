"""Find the parts of the GGUF file that a path or a repository stands for."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub

from anpd.errors import LoadError, NotFound, first_line

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_SHOWN = 12  # An error lists at most this many files.


def is_gguf(name: str, gguf_file: str | None) -> bool:
    """Whether a source stands for a file and not for a checkpoint. A file need not end in .gguf, as Ollama's do not."""
    path = Path(name)
    if os.path.isdir(name):  # Unlike Path's tests, those of os.path do not raise on a name that is too long.
        return bool(gguf_file) or (not (path / "config.json").exists() and bool(_models_in(path)))
    return bool(gguf_file) or os.path.exists(name) or name.lower().endswith(".gguf")


def parts(name: str, gguf_file: str | None, hub: dict[str, Any]) -> list[Path]:
    """The file's parts in their order, which are downloaded if need be. Any one of them names them all."""
    path = Path(name)
    if path.is_dir():
        path /= hub.get("subfolder") or ""
        if not gguf_file and len(found := _models_in(path)) > 1:
            raise LoadError(_choose(name, found))
        path /= gguf_file or found[0]
    elif gguf_file and path.exists():
        raise LoadError(f"{name} is a file, so gguf_file has nothing to choose from. Leave it out.")
    elif gguf_file and not name.startswith((".", "/")):
        return [_download(name, part, hub) for part in _all_parts(gguf_file)]
    paths = [path.with_name(part) for part in _all_parts(path.name)]
    if not path.is_file():
        raise NotFound(f"There is no file {path}. Check the path. For a repository, give gguf_file.")
    if missing := [part for part in paths if not part.is_file()]:
        raise NotFound(f"{missing[0]} is missing. Put all {len(paths)} parts of the model in one folder.")
    return paths


def raise_if_misnamed(name: str, hub: dict[str, Any]) -> None:
    """After a checkpoint has failed to load, say so if the name is at fault, or there are only GGUF files."""
    if not os.path.exists(name) and name.startswith((".", "/")):
        raise NotFound(f"There is no model at {name}. Give a GGUF file, a checkpoint's folder or a name on the Hub.")
    if not os.path.exists(name) and (tagged := re.fullmatch(r"([\w.-]+/[\w.-]+):\w+", name)):
        raise LoadError(f"{name} has a tag. Give {tagged[1]}, and its file's name with gguf_file= or --gguf-file.")
    files = [] if os.path.exists(name) else _files_in(name, hub)
    if "config.json" not in files and (found := _models(files)):
        raise LoadError(_choose(name, found))


def _download(repository: str, file: str, hub: dict[str, Any]) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, **hub))
    except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as error:
        found = _models(_files_in(repository, hub))
        cure = _choose(repository, found) if found and file not in found else "Check both names, and the connection."
        raise NotFound(f"Cannot download {file} from {repository}: {first_line(error)}. {cure}") from error


def _files_in(repository: str, hub: dict[str, Any]) -> list[str]:
    """A repository's files, or none if they cannot be listed. They only make an error more helpful."""
    with contextlib.suppress(Exception):
        if not hub.get("local_files_only"):
            return huggingface_hub.list_repo_files(repository, revision=hub.get("revision"), token=hub.get("token"))
    return []


def _all_parts(file: str) -> list[str]:
    count = int(found[1]) if (found := _PART.search(file)) else 0
    return [_PART.sub(f"-{part:05}-of-{count:05}.gguf", file) for part in range(1, count + 1)] or [file]


def _models_in(folder: Path) -> list[str]:
    return _models(path.name for path in folder.iterdir())


def _models(files: Iterable[str]) -> list[str]:
    """The first part of each GGUF file, without the projectors that vision models come with."""
    return sorted({_all_parts(file)[0] for file in files if file.lower().endswith(".gguf") and "mmproj" not in file})


def _choose(place: str, files: list[str]) -> str:
    listed = ", ".join(files[:_SHOWN]) + (", and more" if len(files) > _SHOWN else "")
    return f"{place} has GGUF files. Choose one with gguf_file= or --gguf-file: {listed}."
