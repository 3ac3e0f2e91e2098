"""List the files in the folders that a user names, without those that are hidden or that git ignores."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from dulwich.ignore import IgnoreFilterManager
from dulwich.repo import Repo

from anpd.cli.terminal import say
from anpd.errors import UserError, summary


def files_in(paths: Sequence[Path]) -> list[Path]:
    """List the files under `paths`, each once. Each of `paths` is itself read, even if it is hidden or ignored."""
    files: list[Path] = []
    ignored: list[Path] = []
    for path in paths:
        if not path.exists():
            raise UserError(f"There is no file or folder {path}. Check the path.")
        if not path.is_dir():
            files.append(path)
            continue
        entries = list(_walk(path, _rules_for(path)))
        # A folder in which git ignores everything, as it does with the rule `logs/*`, was named to be read.
        if all(is_ignored for _, is_ignored in entries):
            entries = list(_walk(path, None))
        for entry, is_ignored in entries:
            (ignored if is_ignored else files).append(entry)
    found: dict[str, Path] = {}
    for file in files:
        found.setdefault(os.path.realpath(file), file)
    named = {os.path.realpath(path) for path in paths}
    if ignored := [path for path in ignored if os.path.realpath(path) not in named]:
        count = f"{len(ignored)} file(s) or folder(s) that git ignores"
        say(f"Left out {count}, such as {ignored[0]}. Name one to have it read.", "dim", stderr=True)
    return list(found.values())


class _Rules:
    """What git ignores under the folder `top`. If that is not a repository, only its .gitignore files count."""

    def __init__(self, top: Path) -> None:
        self._top = top.resolve()
        self._patterns = IgnoreFilterManager(str(self._top), [], ignorecase=False)
        self._tracked: set[Path] = set()  # These are the files that were added to git, and the folders above them.
        if _is_repository(top):
            try:
                with Repo(self._top) as repository:
                    self._patterns = IgnoreFilterManager.from_repo(repository)
                    self._tracked = {Path(os.fsdecode(name)) for name in repository.open_index()}
            except Exception as error:  # dulwich has its own class of error for each format that it cannot read.
                cause = f"Cannot read the git repository in {top} ({summary(error)})"
                say(f"{cause}, so files that it tracks may count as ignored.", "yellow", stderr=True)
            self._tracked |= {folder for file in self._tracked for folder in file.parents}

    def ignore(self, folder: Path, name: str) -> bool:
        """Whether git ignores `name` in `folder`, which must be a resolved path."""
        path = folder.relative_to(self._top) / name
        return path not in self._tracked and bool(self._patterns.is_ignored(path.as_posix()))


def _rules_for(named: Path) -> _Rules:
    """The rules of the repository that holds a folder. If they ignore the folder itself, only its own rules apply."""
    folder = named.resolve()
    top = next(filter(_is_repository, (folder, *folder.parents)), folder)
    rules = _Rules(top)
    return _Rules(folder) if folder != top and rules.ignore(folder.parent, folder.name) else rules


def _is_repository(folder: Path) -> bool:
    return os.path.exists(folder / ".git")


def _walk(named: Path, rules: _Rules | None) -> Iterator[tuple[Path, bool]]:
    """Yield each file under a folder, and each ignored folder in place of its files, with whether it is ignored."""
    rules_in = {named: rules}
    for place, folders, names in os.walk(named):
        folder = Path(place)
        real, rules = folder.resolve(), rules_in.pop(folder)
        for name in sorted(names):
            if not name.startswith(".") and os.path.isfile(folder / name):
                yield folder / name, rules is not None and rules.ignore(real, name)
        visible = sorted(name for name in folders if not name.startswith("."))
        folders.clear()
        for name in visible:
            if rules is not None and rules.ignore(real, name):
                yield folder / name, True
            else:
                folders.append(name)
                # A repository within another, such as a submodule, follows only its own rules.
                rules_in[folder / name] = _Rules(folder / name) if rules and _is_repository(folder / name) else rules
