"""Drafts as dictionaries from each path below the root to its chance, which are easy to build and to join."""

from collections.abc import Sequence

from anpd.draft import DraftTree

Path = tuple[int, ...]  # the tokens from the root down to a node, without the root's own
Paths = dict[Path, float]  # Every path comes after its parent, and is no likelier.


def tree_of(root: int, paths: Paths, budget: int, first: Sequence[int] = ()) -> DraftTree:
    """A tree with `budget` nodes below its root: the chain `first`, and then the likeliest paths."""
    chain = [tuple(first[:depth]) for depth in range(1, len(first) + 1)]
    likeliest = sorted((path for path in paths if paths[path] > 0), key=paths.__getitem__, reverse=True)
    chosen = list(dict.fromkeys(chain + likeliest))[:budget]
    places = {(): 0} | {path: node for node, path in enumerate(chosen, start=1)}
    return DraftTree(
        [root, *(path[-1] for path in chosen)],
        [-1, *(places[path[:-1]] for path in chosen)],
        [1, *(paths.get(path, 0) for path in chosen)],
    )


def paths_of(tree: DraftTree) -> Paths:
    paths: list[Path] = [()]
    for token, parent in zip(tree.tokens.tolist()[1:], tree.parents.tolist()[1:]):
        paths.append((*paths[parent], token))
    found: Paths = {}
    for path, chance in zip(paths[1:], tree.chances.tolist()[1:]):
        found.setdefault(path, chance if chance > 0 else 0.0)  # A user's drafter may repeat a path, or give NaN.
    return found


def steps_of(tree: DraftTree) -> Paths:
    """For each path, the chance that its last token is right if the tokens before it are."""
    paths = paths_of(tree)
    return {path: min(1.0, chance / max(paths.get(path[:-1], 1), 1e-30)) for path, chance in paths.items()}
