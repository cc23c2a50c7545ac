"""The compiled parts of traffic, compared with direct numpy computations."""

import numpy as np
import pytest
from scipy.special import expit, logit

import rtbsim as rtb
from rtbsim._core import randomness
from rtbsim.traffic.resampling import WeightedGroups


@pytest.mark.parametrize("log_weight_std", [0, 1, 8])
def test_the_guide_table_selects_the_same_rows_as_a_binary_search(log_weight_std):
    rng = np.random.default_rng(0)
    weight = rng.lognormal(0, log_weight_std, 3000)
    groups = WeightedGroups.from_rows(rng.choice([0, 1, 3], 3000), weight, 5)
    group = rng.integers(5, size=20_000)
    quantile = np.append(rng.random(19_000), np.linspace(0, 1, 1000))
    cumulative = groups.cumulative_weight
    lower = groups.group_bounds[group]
    width = groups.group_bounds[group + 1] - lower
    target = np.where(width > 0, lower + quantile * width, quantile * cumulative[-1])
    expected = groups.order[np.minimum(cumulative.searchsorted(target), 2999)]
    assert np.array_equal(groups.select_rows(group, quantile), expected)


@pytest.mark.parametrize("ad", [None, "red"])
@pytest.mark.parametrize("ctr", [1e-5, 0.01, 0.9])
@pytest.mark.parametrize("shape", ["normal", "two_groups"])
def test_true_ctrs_match_the_logistic_model(ad, ctr, shape):
    traffic = rtb.SyntheticTraffic(features=11, ctr=ctr, hidden=1.5, hidden_shape=shape)
    stream = traffic.open(0, 86_400)
    block = stream.read_block()
    effect = stream.get_ad_effect(ad).astype(float)
    shift = effect[0] + block.features @ effect[1:]
    expected = expit(logit(block.ctr) + shift)
    assert stream.compute_true_ctr(block, ad) == pytest.approx(expected, rel=1e-5)

    intercept, *slopes = traffic.coefficients()
    visible_logit = (intercept + block.features @ slopes + shift)[:50]
    expected = expit(visible_logit[:, None] + 1.5 * randomness.get_quantiles(shape)).mean(axis=1)
    actual = stream.compute_true_ctr(block, ad, hidden=False)[:50]
    assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("hidden", [True, False])
@pytest.mark.parametrize("ctr", [0, 0.01, 1])
def test_a_true_ctr_is_a_probability_and_independent_of_the_span(hidden, ctr):
    stream = rtb.SyntheticTraffic(ctr=ctr).open(0, 86_400)
    block = stream.read_block()
    expected = stream.compute_true_ctr(block, "red", hidden)
    assert 0 <= expected.min() <= expected.max() <= 1
    actual = np.empty(77)
    stream.fill_true_ctr(block, "red", hidden, actual, start=1003)
    assert np.array_equal(actual, expected[1003:1080])
