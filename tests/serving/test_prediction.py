"""The count of a prediction's accepted tokens."""

from hypothesis import given
from hypothesis import strategies as st

from anpd.serving import prediction


@given(guess=st.lists(st.integers(0, 3), max_size=80), answer=st.lists(st.integers(0, 3), max_size=80))
def test_accepted_tokens_are_the_longest_common_subsequence(guess, answer):
    row = [0] * (len(answer) + 1)
    for token in guess:
        above, row = row, [0]
        for place, other in enumerate(answer):
            row.append(above[place] + 1 if token == other else max(above[place + 1], row[-1]))
    assert list(prediction.counts(guess, answer).values()) == [row[-1], len(guess) - row[-1]]
