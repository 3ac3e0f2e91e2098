"""The drafter behind the engines' adapters: what it drafts, and that texts are kept apart."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anpd.ngram import chain
from anpd.ngram.chain import CHECKED, REACH, Chains

ROWS, WIDTH, LONGEST_TEXT = 4, 4, 400


def alone(text, max_length=LONGEST_TEXT, width=WIDTH, least_chance=0.0, **options):
    """What a drafter that has never seen anything else makes of `text`."""
    return Chains(1, max_length, width, least_chance, **options).draft(np.array([text]), [len(text)])[0]


def together(drafter, texts, width=LONGEST_TEXT):
    buffer = np.full((len(texts), width), 99, np.int32)
    for row, text in enumerate(texts):
        buffer[row, : len(text)] = text
    before = buffer.copy()
    drafts = drafter.draft(buffer, [len(text) for text in texts])
    assert np.array_equal(buffer, before)
    return drafts


def noise(length, seed, low=100):
    return np.random.default_rng(seed).integers(low, low + 10_000, length).tolist()


@pytest.mark.parametrize("reach", [REACH, 64])
@settings(max_examples=100)
@given(random=st.randoms(use_true_random=True))
def test_a_draft_depends_on_nothing_but_its_own_text(reach, random):
    def words(count):
        return random.choices(range(4), k=count)  # four ids, so that contexts repeat

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chain, "REACH", reach)
        drafter, past, texts = Chains(ROWS, LONGEST_TEXT, WIDTH, 0.0), [words(random.randint(1, 120))], [[]] * ROWS
        for _ in range(10):
            for row, text in enumerate(texts):
                other = random.choice(past[-8:])  # the same prompt again, or a request that was set aside
                cut = random.randrange(len(other))
                near = [*other[:cut], (other[cut] + 1) % 4, *other[cut + 1 :]]
                texts[row] = random.choice([text, text, other, other[:cut], near]) + words(random.choice([0, 1, 5, 20]))
                past += [texts[row]] if texts[row] else []
            if random.random() < 0.3:
                random.shuffle(texts)
            live = texts[: random.randint(1, ROWS)]
            assert together(drafter, live) == [alone(text) if text else [] for text in live]


def test_long_texts_that_end_alike_never_get_each_others_tokens():
    ending = [*noise(CHECKED + 50, 0), 1, 2, 3]
    ours, theirs = ([1, 2, 3, *secret, *ending] for secret in ([11, 12, 13, 14], [21, 22, 23, 24]))
    drafter = Chains(2, 2048, WIDTH, 0.0)
    assert together(drafter, [theirs], 2048) == [[21, 22, 23, 24]]
    assert together(drafter, [ours], 2048) == [[11, 12, 13, 14]]


@pytest.mark.parametrize("how", ["moved", "rechecked", "after a pause"])
def test_a_long_text_is_compared_whole_unless_it_stayed_in_its_row(how):
    ending = [*noise(CHECKED + 50, 0), 1, 2, 3]
    ours, theirs = [1, 2, 3, 11, 12, 13, 14, *ending], [*range(20, 27), *ending]
    drafter = Chains(2, 2048, WIDTH, 0.0)
    together(drafter, [theirs], 2048)
    if how == "rechecked":
        drafter.recheck(0)
    elif how == "after a pause":
        together(drafter, [[]], 2048)
    assert together(drafter, [[], ours] if how == "moved" else [ours], 2048)[-1] == [11, 12, 13, 14]


def test_an_index_follows_its_text_through_moves_and_pauses():
    drafter, texts, slots = Chains(3, 4096, WIDTH, 0.0), [noise(3000, seed) for seed in range(3)], {}
    for step, order in enumerate([(0, 1, 2), (2, 0, 1), (1, 2), (2, 1), (1, 0, 2)]):
        together(drafter, [texts[which][: 2000 + step] for which in order], 4096)
        for row, which in enumerate(order):
            assert drafter._slot_of[row] == slots.setdefault(which, drafter._slot_of[row])
            heads = drafter._heads[slots[which]]
            assert step == 0 or (heads == -7).any(), "the index was built again"
            heads[heads == 0] = -7  # as good as empty, and lost if the index is cleared


@pytest.mark.parametrize(("distance", "found"), [(REACH - 100, True), (REACH + 100, False)])
def test_a_passage_is_found_as_far_back_as_the_index_reaches(distance, found):
    text = [*noise(500, 1), *range(20), *noise(distance, 2), *range(12)]
    assert alone(text, 2 * REACH) == ([12, 13, 14, 15] if found else [])


def test_the_longest_match_wins_over_the_latest():
    assert alone([*range(20), *noise(30, 0), 10, 11, 77, 78, *noise(30, 1), *range(12)]) == [12, 13, 14, 15]


def test_copying_resumes_after_a_replaced_token():
    assert alone([*range(40), *noise(30, 0), *range(20), 777]) == [21, 22, 23, 24]


def test_a_loop_is_drafted_past_the_end_of_the_text():
    assert alone([5, 6, 7] * 10, width=8) == [5, 6, 7, 5, 6, 7, 5, 6]


def test_a_weak_match_is_cut_shorter_than_a_strong_one():
    weak, strong = (alone([*range(80), *range(matched)], width=16, least_chance=0.1) for matched in (1, 40))
    assert len(weak) < 4 < len(strong)


def test_a_draft_stops_at_the_length_limit_and_at_ids_that_the_model_lacks():
    text = [*range(20), *range(10)]
    assert [alone(text, max_length) for max_length in (30, 32)] == [[], [10, 11]]
    assert alone(text, vocabulary_size=13) == [10, 11, 12]
    assert alone([*range(11), -1, 12, *range(10)]) == [10]


@pytest.mark.parametrize(("shape", "lengths"), [((3, 8), [1, 1, 1]), ((1, 8), [1, 1]), ((2, 8), [9]), ((8,), [1])])
def test_texts_that_do_not_fit_are_refused(shape, lengths):
    with pytest.raises(ValueError, match="do not fit"):
        Chains(2, 8, 2, 0.0).draft(np.zeros(shape, np.int32), lengths)
