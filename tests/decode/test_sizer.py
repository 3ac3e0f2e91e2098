"""The choice of width, on a simulated clock."""

import random
from collections import Counter

import pytest

from anpd import DraftTree
from anpd.decode.sizer import WIDTHS, Sizer, widths_for


def lanes(width):
    return -(-width // 16)


def stock(width):
    return {1: 1, 2: 1.7, 3: 2.1, 4: 2.1, 6: 1.9, 8: 1.6}.get(width, 1.2 + width / 20)


def simulate(cost, chances, truth=None, table=None, seed=0, passes=300):
    """Returns the widths chosen, and the tokens for each unit of cost."""
    noise, sizer = random.Random(seed), Sizer(WIDTHS, table)
    widths, tokens, spent = [], 0.0, 0.0
    for step in range(passes):
        size = sizer.ceiling(100)
        tree = DraftTree([0] * size, [-1] + [0] * (size - 1), [1, *chances[: size - 1]])
        width = sizer.choose([tree], 1, size)
        accepted = sum((truth or chances)[: width - 1])
        drift, hiccup = 1 + step / passes, 3 if noise.random() < 0.03 else 1
        sizer.record(width, cost(width) * drift * hiccup * noise.uniform(0.9, 1.1), accepted)
        widths.append(width)
        tokens, spent = tokens + 1 + accepted, spent + cost(width)
    return widths, tokens / spent


USUAL = [0.45 / rank for rank in range(1, 64)]
COPYING = [0.99**rank for rank in range(1, 64)]
HOPELESS = [0.001] * 63


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("cost", [lanes, stock, float, lambda _: 1], ids=["lanes", "stock", "linear", "flat"])
@pytest.mark.parametrize("chances", [USUAL, COPYING, HOPELESS], ids=["usual", "copying", "hopeless"])
def test_it_comes_close_to_the_best_fixed_width(cost, chances, seed):
    best = max((1 + sum(chances[: width - 1])) / cost(width) for width in WIDTHS)
    table = {}
    simulate(cost, chances, table=table, seed=seed, passes=100)
    assert simulate(cost, chances, table=table, seed=seed)[1] >= 0.9 * best


@pytest.mark.parametrize("seed", range(5))
def test_with_nothing_to_guess_it_is_as_fast_as_plain_from_the_first_call(seed):
    assert simulate(stock, HOPELESS, table={}, seed=seed)[1] >= 0.98


def test_a_drafter_that_boasts_is_found_out():
    widths, rate = simulate(stock, COPYING, truth=HOPELESS, table={})
    assert Counter(widths).most_common(1)[0][0] == 1 and rate >= 0.9


def test_without_a_table_the_clock_has_no_say():
    assert simulate(lanes, USUAL)[0] == simulate(float, USUAL, seed=1)[0]


@pytest.mark.parametrize(
    ("rows", "free", "widths"),
    [
        (1, 2, [4, 6, 8, 12, 16, 20, 24, 32, 48, 64]),
        (1, 8, [8, 16, 24, 32, 48, 64]),
        (1, 16, [16, 32, 48, 64]),
        (2, 16, [8, 16, 24, 32, 48, 64]),
        (4, 16, [1, 4, 8, 12, 16, 20, 24, 32, 48, 64]),
    ],
)
def test_of_widths_that_cost_the_same_only_the_widest_is_offered(rows, free, widths):
    assert widths_for(rows, free, 4) == widths
