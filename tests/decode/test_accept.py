"""The acceptance logic, with no model in it."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anpd import DraftTree
from anpd.decode.accept import admit, walk

WORDS = 3  # few, so that drafts are often right


@st.composite
def trees(draw, lowest=0):
    size = draw(st.integers(0, 14))
    tokens = draw(st.lists(st.integers(lowest, WORDS - 1), min_size=size, max_size=size))
    parents = [draw(st.integers(max(0, node - 3), node)) for node in range(size)]
    chances = draw(st.lists(st.floats(0, 1, width=32), min_size=size, max_size=size))
    return DraftTree([0, *tokens], [-1, *parents], [1, *chances])


def lineage(tree, node):
    return [0] if node == 0 else [*lineage(tree, tree.parents[node]), node]


def spelled(tree, node):
    return tree.tokens[lineage(tree, node)[1:]].tolist()


def target(model, row, text):
    """Any function from a text to a distribution."""
    source = random.Random(repr((model, row, text)))
    return [source.random() for _ in range(WORDS)]


def choose(weights, sampler):
    return sampler.choices(range(WORDS), weights)[0] if sampler else weights.index(max(weights))


def decode_plainly(model, rows, length, sampler):
    texts = [[] for _ in range(rows)]
    for _ in range(length):
        for row, text in enumerate(texts):
            text.append(choose(target(model, row, text), sampler))
    return texts


def decode_with_drafts(model, drafts, length, sampler):
    texts, passes = [[] for _ in drafts[0]], 0

    def pick(nodes):
        for row, node in enumerate(nodes):
            texts[row].append(choose(scored[row][node], sampler))
        return None if len(texts[0]) == length else [text[-1] for text in texts]

    while len(texts[0]) < length:
        batch, before = drafts[passes % len(drafts)], len(texts[0])
        scored = [
            [target(model, row, texts[row] + spelled(tree, node)) for node in range(len(tree))]
            for row, tree in enumerate(batch)
        ]
        paths = [[] for _ in batch]
        walk(batch, pick, paths)
        passes += 1
        for tree, path, text in zip(batch, paths, texts):  # The cache would keep exactly what was said.
            assert path == lineage(tree, path[-1])
            assert spelled(tree, path[-1]) == text[before:-1]
    return texts, passes


batches = st.integers(1, 3).flatmap(
    lambda rows: st.lists(st.lists(trees(), min_size=rows, max_size=rows), min_size=1, max_size=4)
)


@given(st.integers(), batches, st.integers(1, 25))
def test_any_trees_give_the_tokens_of_greedy_decoding(model, drafts, length):
    assert decode_with_drafts(model, drafts, length, None)[0] == decode_plainly(model, len(drafts[0]), length, None)


@given(st.integers(), batches, st.integers(1, 25), st.integers())
def test_any_trees_give_the_tokens_and_random_state_of_seeded_sampling(model, drafts, length, seed):
    ours, theirs = random.Random(seed), random.Random(seed)
    assert decode_with_drafts(model, drafts, length, ours)[0] == decode_plainly(model, len(drafts[0]), length, theirs)
    assert ours.getstate() == theirs.getstate()


@given(st.integers())
def test_a_tree_with_every_continuation_is_followed_to_its_leaves(model):
    nodes = range(1, 1 + WORDS + WORDS**2)
    full = DraftTree([0, *(n % WORDS for n in nodes)], [-1, *((n - 1) // WORDS for n in nodes)], [1] * 13)
    assert decode_with_drafts(model, [[full]], 12, None)[1] == 4
    assert decode_with_drafts(model, [[DraftTree.chain(0)]], 12, None)[1] == 12


@given(trees(lowest=-1), st.integers(1, 16), st.integers(0, 6), st.booleans())
def test_what_is_admitted_is_part_of_the_draft_and_within_every_limit(tree, nodes, depth, branching):
    admitted = admit(tree, nodes, depth, lambda token: token >= 0, branching)
    legal = [path for n in range(len(tree)) if len(path := spelled(tree, n)) <= depth and -1 not in path]
    kept = [spelled(admitted, node) for node in range(len(admitted))]
    if branching:
        assert kept == legal[:nodes]
    else:
        assert all(path in legal for path in kept) and len(kept) <= nodes
        assert admitted.parents.tolist() == list(range(-1, len(admitted) - 1))


@given(trees())
def test_a_node_sees_itself_and_its_ancestors(tree):
    seen = [np.flatnonzero(row).tolist() for row in tree.visibility()]
    assert seen == [lineage(tree, node) for node in range(len(tree))]
    assert tree.depths == [len(line) - 1 for line in seen]


@given(trees())
def test_no_path_is_worth_more_than_the_best_chain(tree):
    worth = max(tree.chances[lineage(tree, node)].sum() for node in range(len(tree)))
    assert tree.best_chain().chances.sum() == pytest.approx(worth, rel=1e-5)


@pytest.mark.parametrize(
    ("tokens", "parents", "word"),
    [
        ([], [], "root"),
        ([1, 2], [-1], "one length"),
        ([1, 2], [-1, 1], "earlier"),
        ([1, 2], [0, 0], "-1 for the root"),
    ],
)
def test_a_malformed_tree_is_refused(tokens, parents, word):
    with pytest.raises(ValueError, match=word):
        DraftTree(tokens, parents, [1] * len(tokens))
