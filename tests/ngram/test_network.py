import numpy as np
import pytest
import torch

from anpd.ngram.corpus import ORDERS
from anpd.ngram.counts import FOLLOWERS
from anpd.ngram.evidence import ALIKE, ORDER, TREE_SOURCES
from anpd.ngram.guesses import GUESSES, KEYS, REMEMBERED
from anpd.ngram.network import BIAS, EVERY, UNITS
from anpd.ngram.scorer import CANDIDATES, EVIDENCE, PRIORS
from anpd.ngram.tree import NgramTable


def table_with_evidence():
    noise = np.random.default_rng(0)
    table = NgramTable(noise.integers(0, 30, 300))
    for _ in range(20):
        tree = table.grow(15)
        top = -np.sort(-noise.dirichlet(np.ones(GUESSES), len(tree)))
        table.recycle(tree, 0, np.array([noise.permutation(40)[:GUESSES] for _ in tree.tokens]), top)
        table.extend(noise.integers(0, 30, 1), learns=False)
    return table


def log_chances_by_torch(table, weights):
    """The root's candidates, as a dictionary from each token to its log chance."""
    table.grow(1)
    evidence, candidates = table.evidence[0], table.candidates[0]
    vectors = [torch.zeros(UNITS) for _ in range(EVERY + 1)]
    for at in range(evidence["count"]):
        constant, slope = weights[evidence["feature"][at]]
        vectors[evidence["candidate"][at]] += constant + slope * float(evidence["value"][at])
    hidden = torch.stack(vectors[: candidates["count"]]) + vectors[EVERY]
    scores = hidden[:, 0] + hidden[:, 1:].relu() @ weights[0, 0, 1:]
    return dict(zip(candidates["ids"].tolist(), torch.cat((scores, torch.zeros(1))).log_softmax(0)[:-1]))


def test_the_chances_are_those_of_the_same_network_in_torch():
    table = table_with_evidence()
    expected, tree = log_chances_by_torch(table, torch.tensor(table.weights)), table.grow(63)
    below_root = tree.parents == 0
    assert below_root.sum() > 3
    wanted = [expected[token].exp().item() for token in tree.tokens[below_root].tolist()]
    assert tree.chances[below_root].tolist() == pytest.approx(wanted, rel=1e-3)


def test_learning_follows_the_gradient_of_the_log_chance():
    table = table_with_evidence()
    weights = torch.tensor(table.weights, requires_grad=True)
    token, log_chance = min(log_chances_by_torch(table, weights).items(), key=lambda item: item[1].item())
    log_chance.backward()
    table.extend([token])
    step, gradient = table.weights - weights.detach().numpy(), weights.grad.numpy()
    step[BIAS, 0, 0] = gradient[BIAS, 0, 0] = 0  # The bias has a rate of its own.
    assert np.vdot(step, gradient) > 0.99 * np.linalg.norm(step) * np.linalg.norm(gradient) > 0


def test_the_starting_weights_have_a_row_for_each_feature():
    assert PRIORS["tree"].shape == (sum(TREE_SOURCES.values()), 2, UNITS)


def test_the_buffers_hold_a_node_whose_sources_all_propose_different_tokens():
    short, long = ORDER + 1 + len(ORDERS) + REMEMBERED, KEYS + 1 + ALIKE
    proposals = short * FOLLOWERS + long * GUESSES + 5  # The cursor makes up to five.
    assert proposals <= CANDIDATES["ids"].shape[0] < EVIDENCE["lookup"].shape[0]
    about_the_node = TREE_SOURCES["node"] + 2 * (short + long) + 1
    assert (1 + TREE_SOURCES["use"]) * proposals + about_the_node <= EVIDENCE["value"].shape[0]
