import numpy as np
import polars as pl
import pytest
from scipy import stats

from rtbsim import InputError, studies
from rtbsim.studies import intervals


def create_rows(values):
    group_count, replication_count = values.shape
    return pl.DataFrame(
        {
            "group": np.repeat(np.arange(group_count), replication_count),
            "replication": np.tile(np.arange(replication_count), group_count),
            "x": values.ravel(),
        }
    )


def test_intervals_and_paired_tests_agree_with_scipy():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(3, 8)) + 10 * rng.normal(size=8)
    rows = (
        create_rows(values)
        .sample(fraction=1, shuffle=True, seed=0)
        .sort("group", maintain_order=True)
    )
    first = studies.summarise(rows, "group", "x").row(0, named=True)
    expected = stats.ttest_1samp(values[0], 0).confidence_interval()
    assert (first["low"], first["high"]) == pytest.approx(tuple(expected))
    difference = studies.differences(rows, "group", "x").row(0, named=True)
    test = stats.ttest_rel(values[0], values[1])
    assert (difference["low"], difference["high"]) == pytest.approx(
        tuple(test.confidence_interval(1 - 0.05 / 3))
    )
    assert difference["p_value"] == pytest.approx(min(1, 3 * test.pvalue))


def test_error_rates_for_equal_groups_are_at_most_nominal():
    rng = np.random.default_rng(1)
    trial_count = 200
    false_positive_count = 0
    excluded_count = 0
    for _ in range(trial_count):
        rows = create_rows(rng.normal(size=(5, 6)))
        false_positive_count += studies.differences(rows, "group", "x")["significant"].any()
        excluded_count += not studies.standings(rows, "group", "x")["tied_for_best"][0]
    assert max(false_positive_count, excluded_count) <= stats.binom.ppf(0.999, trial_count, 0.05)


def test_the_chance_of_being_first_between_two_is_the_one_sided_t_probability():
    values = np.random.default_rng(2).normal(size=(2, 5))
    chances = studies.standings(create_rows(values), "group", "x")["chance_first"]
    expected = stats.ttest_rel(*values, alternative="less").pvalue
    assert chances.to_list() == pytest.approx([expected, 1 - expected], abs=0.03)


def test_a_significantly_worse_group_is_not_tied_for_best():
    values = np.random.default_rng(3).normal(size=(2, 8)) + np.array([[0], [9]])
    for highest in (True, False):
        table = studies.standings(create_rows(values), "group", "x", highest=highest)
        assert table["tied_for_best"].to_list() == [not highest, highest]


def test_the_block_bootstrap_covers_dependent_periods():
    noise = np.random.default_rng(4).normal(size=(200, 121))
    bounds = [studies.block_bootstrap(series) for series in noise[:, 1:] + noise[:, :-1]]
    assert 0.88 <= np.mean([bound.low <= 0 <= bound.high for bound in bounds]) <= 0.99


def test_too_little_data_gives_no_interval():
    assert studies.interval([3.0]) == (3.0, None, None)
    assert studies.block_bootstrap(np.zeros(50)) == (0.0, None, None)


def test_seeds_extend_and_do_not_overlap_between_studies():
    assert intervals.replication_seeds(0, 50)[:5] == intervals.replication_seeds(0, 5)
    assert not set(intervals.replication_seeds(0, 50)) & set(intervals.replication_seeds(1, 50))
    with pytest.raises(InputError, match="replications"):
        intervals.replication_seeds(0, 0)
