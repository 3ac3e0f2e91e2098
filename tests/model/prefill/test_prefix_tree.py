"""The radix tree, on made-up keys and values that spell out the text that they belong to."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from anpd.model.prefill import prefix_tree
from anpd.model.prefill.prefix_tree import PrefixTree, RecurrentState, Room, Run, between, common_length

REACH = 3
texts = st.lists(st.integers(0, 1), min_size=1, max_size=14)  # two ids, so that prefixes are shared


def codes(text):
    """A number for each token that depends on all tokens up to it, [1, tokens, 100]."""
    return torch.tensor([int("".join(map(str, [1, *text[: n + 1]])), 2) for n in range(len(text))])[
        None, :, None
    ].repeat(1, 1, 100)


@given(st.lists(st.tuples(texts, st.sampled_from([None, True, False])), max_size=12), st.sampled_from([6e3, 4e4, 1e9]))
def test_what_is_found_belongs_to_the_text_and_the_tree_keeps_its_limit(additions, limit):
    tree, added = PrefixTree(None), []

    def make_room(needed):
        while tree.size + needed > limit:
            tree.drop_oldest()

    for text, lasting in additions:
        labels, state = np.array(text)[:, None], None if lasting is None else RecurrentState({0: text}, 900, lasting)
        run = Run(0, len(text), {(0, 0): codes(text)}, {(1, 0): -codes(text)}, state)
        fits = tree.add("key", labels, [run], REACH, Room(limit, make_room))
        added.append(labels)
        nodes = tree._nodes.values()
        assert tree.size == sum(prefix_tree._size_of_node(node.labels, node.run) for node in nodes) <= limit
        assert {node.edge[0] for node in nodes} <= {"key", *(node.number for node in nodes)}, "a node lost its parent"
        assert fits or limit < 1e9
        assert not fits or tree.find("key", labels, REACH)[-1].end == len(text)

        other = np.array([*text[:-2], 1, 0, 1])[:, None]
        found, known = tree.find("key", other, REACH), max(common_length(other, earlier) for earlier in added)
        assert sum(run.end - run.start for run in found) == known or limit < 1e9
        for run in between(found, 0, known):
            wanted = codes(other[:, 0].tolist())[:, run.start : run.end]
            assert torch.equal(run.full[0, 0], wanted) and (not run.window or torch.equal(run.window[1, 0], -wanted))
            assert run.state is None or run.state.layers[0] == other[: run.end, 0].tolist()
        assert tree.find("another key", labels, REACH) == []
