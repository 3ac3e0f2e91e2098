import random
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anpd import Context, DraftTree, Verified
from anpd.drafters.ngram import PaperDrafter
from anpd.ngram.entries import FOLLOWERS
from anpd.ngram.places import ORDER
from anpd.ngram.table import NgramTable

texts = st.lists(st.integers(0, 3), max_size=60) | st.lists(st.integers(0, 14), max_size=200)


def count_with_dicts(text):
    counts = defaultdict(Counter)
    for end, token in enumerate(text):
        for order in range(min(ORDER, end) + 1):
            counts[tuple(text[end - order : end])][token] += 1
    return counts


def assert_agrees(table, text):
    for context, expected in count_with_dicts(text).items():
        followers, total = table.followers(context)
        assert total == expected.total()
        assert all(expected[token] == times for token, times in followers.items())
        assert list(followers.values()) == sorted(expected.values(), reverse=True)[:FOLLOWERS]


@given(prompt=texts, answer=texts, step=st.integers(1, 9))
def test_the_table_agrees_with_a_dictionary_however_the_text_is_split(prompt, answer, step):
    table = NgramTable(prompt)
    for at in range(0, len(answer), step):
        table.extend(answer[at : at + step])
        table.grow(step)
    assert_agrees(table, prompt + answer)
    assert table.followers([99]) == ({}, 0)


def test_the_table_agrees_with_a_dictionary_after_growing_many_times():
    text = (np.random.default_rng(0).zipf(1.3, 12_000) % 200_000).tolist()
    table = NgramTable(text[:3000])
    table.extend(text[3000:])
    assert_agrees(table, text)


@given(text=texts.filter(len), budget=st.integers(0, 40), branching=st.booleans())
def test_a_draft_is_best_first_and_its_chances_add_up(text, budget, branching):
    table = NgramTable(text)
    tree = table.grow(budget, branching)
    assert min(budget, 9) < len(tree) <= budget + 1 and tree.tokens[0] == text[-1]
    assert set(tree.tokens.tolist()) <= set(text)
    assert sorted(tree.chances.tolist(), reverse=True) == tree.chances.tolist()
    assert len(set(zip(tree.parents.tolist(), tree.tokens.tolist()))) == len(tree)
    for node in range(len(tree)):
        assert tree.chances[tree.parents == node].sum() <= tree.chances[node] * 1.0001
    assert branching or tree.depths == list(range(len(tree)))
    assert table.grow(budget // 2, branching).tokens.tolist() == tree.tokens[: budget // 2 + 1].tolist()


def passes_to_say(table, answer, budget=15):
    table.extend(answer[:1])
    at, passes = 1, 1
    while at < len(answer):
        tree, node, end = table.grow(budget), 0, at
        while end < len(answer) - 1 and (node := tree.child(node, answer[end])):
            end += 1
        table.extend(answer[at : end + 1])
        at, passes = end + 1, passes + 1
    return passes


def test_a_long_match_gets_one_deep_chain():
    passage = list(range(100, 200))
    table = NgramTable([*passage, 7])
    table.extend(passage[:40])
    assert table.grow(15).tokens.tolist() == passage[39:55]


def test_the_longest_match_beats_the_commonest_follower():
    text = [*[5, 1, 2, 3, 4, 8, 30] * 2, 20, 21, 22, 23, 24, 25, 26, 1, 2, 3, 4, 9, 31]
    table = NgramTable(text)
    table.extend([20, 21, 22, 23, 24, 25, 26, 1, 2, 3, 4])
    assert table.grow(1).tokens[1] == 9


def test_guesses_at_a_rejected_node_are_drafted_later():
    table = NgramTable([1, 2, 3])
    checked = DraftTree([3, 50], [-1, 0], [1, 0.5])
    table.extend([4])
    table.recycle(checked, 1, np.array([[4, 50], [60, 61]]), np.float32([[0.6, 0.3], [0.9, 0.05]]))
    table.extend([50])
    assert table.grow(1).tokens.tolist() == [50, 60]
    with pytest.raises(ValueError, match="do not fit"):
        table.recycle(checked, 1, np.zeros((3, 2), int), np.zeros((3, 2), np.float32))


def test_chances_fall_when_guesses_fail():
    table, noise = NgramTable(), random.Random(0)
    table.extend([noise.randrange(2000) for _ in range(400)])
    fresh = NgramTable([1, 2, 3, 1, 2])
    table.extend([1, 2, 3, 1, 2])
    assert table.grow(1).chances[1] < fresh.grow(1).chances[1] / 2


@pytest.mark.parametrize("edit", ["none", "replace", "insert", "delete", "move"])
def test_a_prediction_finds_its_place_again(edit):
    """Every line is like the others but for its last token, so counts alone would get each line wrong."""
    lines = [[*range(10, 20), 100 + n] for n in range(40)]
    changed = {
        "none": lines,
        "replace": [*lines[:9], [*range(10, 20), 999], *lines[10:]],
        "insert": [*lines[:9], [900, 901, 902], *lines[9:]],
        "delete": lines[:9] + lines[25:],
        "move": lines[20:] + lines[:20],
    }[edit]
    prediction, answer = ([token for line in text for token in line] for text in (lines, changed))
    passes = passes_to_say(NgramTable([1, 2], prediction=prediction), answer, 31)
    assert passes <= len(answer) / 32 + (4 if edit == "none" else 9) < passes_to_say(NgramTable([1, 2]), answer, 31)


@given(text=texts.filter(len), budget=st.integers(0, 7))
def test_the_paper_takes_the_commonest_follower_of_the_longest_known_context(text, budget):
    drafter, nothing = PaperDrafter(), np.zeros((1, 0))
    drafter.start(Context(prompt=np.array(text[:-1], int), source=np.zeros(0, int)))
    root = DraftTree.chain(0)
    drafter.observe(Verified(tokens=np.array(text[-1:]), tree=root, path=[0], top_ids=nothing, top_chances=nothing))
    counts, drafted = count_with_dicts(text), drafter.draft(budget).tokens.tolist()[1:]
    for at in range(budget):
        so_far = text + drafted[:at]
        known = [counts[key] for n in (4, 3, 2, 1) if (key := tuple(so_far[-n:])) in counts]
        if not known:
            assert len(drafted) == at
            break
        assert known[0][drafted[at]] == max(known[0].values())
