from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anpd import Context, DraftTree, Verified
from anpd.drafters.ngram import PaperDrafter
from anpd.ngram.counts import FOLLOWERS
from anpd.ngram.evidence import ORDER
from anpd.ngram.guesses import GUESSES
from anpd.ngram.tree import NgramTable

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


def same(tree, other):
    return all(np.array_equal(getattr(tree, name), getattr(other, name)) for name in ("tokens", "parents", "chances"))


@given(text=texts.filter(len), after=texts, budget=st.integers(0, 20))
def test_provisional_tokens_move_the_root_and_leave_no_trace(text, after, budget):
    table = NgramTable(text)
    before = table.grow(budget)
    assert table.grow(budget, after=after).tokens[0] == (text + after)[-1]
    assert same(table.grow(budget), before)
    assert_agrees(table, text)


def test_copying_goes_on_through_provisional_tokens():
    """Every line is like the others but for its last token, so the last few tokens would not tell the place."""
    lines = [token for n in range(20) for token in (*range(10, 50), 100 + n)]
    table = NgramTable([1, 2], prediction=lines)
    table.extend(lines[:30])
    assert table.grow(15, after=lines[30:120]).tokens.tolist() == lines[119:135]


@pytest.mark.parametrize("after", [[], [7], [5, 6, 7, 8]])
def test_guesses_after_provisional_tokens_are_kept_as_if_those_were_text(after):
    tree, guesses = DraftTree([[3, *after][-1], 50], [-1, 0], [1, 0.5]), np.array([[50, 51], [60, 61]])
    chances = np.float32([[0.6, 0.3], [0.9, 0.05]])
    early, late = NgramTable([1, 2, 3]), NgramTable([1, 2, 3])
    early.recycle(tree, 0, guesses, chances, after)
    assert early.grow(2, False, after).tokens.tolist()[1:] == [50, 60]
    late.extend(after)
    late.recycle(tree, 0, guesses, chances)
    early.extend(after)
    early.weights[:] = late.weights
    assert same(early.grow(8), late.grow(8))


def test_a_passage_is_found_however_long_ago_it_was_seen():
    table = NgramTable([*range(100, 140), *np.random.default_rng(0).integers(1000, 9000, 40_000)])
    table.extend(range(100, 120))
    table.extend(np.random.default_rng(1).integers(1000, 9000, 30_000))  # The index is built anew on the way.
    table.extend(range(108, 130))
    draft = table.grow(8)
    assert draft.tokens.tolist()[:6] == list(range(129, 135)) and draft.chances[1] > 0.3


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


def guess(table, tokens, parents, ids, chances=None):
    """Show `table` the guesses `ids` at the nodes of a tree whose root is the table's last token."""
    ids = np.array(ids)
    top = np.broadcast_to(np.float32(chances or 0.5 * 0.8 ** np.arange(ids.shape[1]) / 3), ids.shape)
    table.recycle(DraftTree(tokens, parents, [1] + [0.01] * (len(tokens) - 1)), 0, ids, top)


def children(table, budget=63):
    tree = table.grow(budget)
    return tree.tokens[tree.parents == 0].tolist()


def test_a_wide_tree_holds_every_guess_that_was_made_at_its_root():
    table = NgramTable([1, 2, 3])
    guess(table, [3], [-1], [range(100, 100 + GUESSES)])
    assert set(children(table, 255)) >= set(range(100, 100 + GUESSES))


def test_a_new_token_is_followed_by_what_followed_its_siblings():
    table = NgramTable([1, 2, 3])
    guess(table, [3, 50, 51], [-1, 0, 0], [[50, 51], [70, 71], [70, 72]], [0.6, 0.3])
    table.extend([52])
    assert children(table)[0] == 70


def test_guesses_on_a_path_that_the_model_liked_outweigh_those_on_a_path_that_it_did_not():
    for liked, expected in ((50, 70), (51, 80)):
        table = NgramTable([1, 2, 3])
        guess(table, [3, 50, 51, 9, 9], [-1, 0, 0, 1, 2], [[liked], [9], [9], [70], [80]], [0.9])
        table.extend([4, 5, 9])
        assert children(table)[0] == expected


def test_guesses_survive_when_their_table_grows():
    table, noise = NgramTable([1, 2, 3]), np.random.default_rng(0)
    guess(table, [3], [-1], [[777]], [0.9])
    for _ in range(50):
        tokens = noise.integers(1000, 90_000, 64)
        table.extend(tokens[:1])
        guess(table, tokens, [-1] + [0] * 63, noise.integers(1000, 90_000, (64, GUESSES)))
    table.extend([1, 2, 3])
    assert 777 in children(table, 15)


def test_chances_fall_when_guesses_fail():
    """In this text, a pair of tokens is never followed by the same token twice."""
    text = [token for pair in range(100, 300, 2) for last in (0, 1) for token in (pair, pair + 1, 1000 + pair + last)]
    taught, untaught = NgramTable(), NgramTable()
    taught.extend([*text, 1, 2, 3, 1, 2])
    untaught.extend([*text, 1, 2, 3, 1, 2], learns=False)
    trees = [table.grow(63) for table in (taught, untaught)]
    after, before = (tree.chances[tree.child(0, 3)] for tree in trees)
    assert after < before / 2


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
