import numpy as np
import polars as pl
import pytest
from sklearn import metrics

import rtbsim as rtb
from rtbsim import report, studies
from rtbsim.studies import accuracy


def create_test_set(seed):
    rng = np.random.default_rng(seed)
    ctr = rng.beta(2, 5, 2_000)
    weight = rng.integers(1, 4, 2_000)
    test = pl.DataFrame({"click": rng.random(2_000) < ctr, "weight": weight, "hidden": ctr})
    noisy_pctr = ctr * rng.uniform(0.2, 1, 2_000)
    return test, {"truth": ctr, "Naive": noisy_pctr, "flat": np.full(2_000, 0.02)}


def compute_scores(seed):
    test, predictions = create_test_set(seed)
    return accuracy.slice_scores(test, predictions, accuracy.outermost(test["hidden"], 50))


def test_exploration_wins_are_weighted_by_their_inverse_propensity():
    """Two equally large segments, of which one is explored four times as often."""
    test = pl.DataFrame({"click": [0.1] * 4 + [0.3], "propensity": [0.4] * 4 + [0.1]})
    predictions = {"Naive": np.full(5, 0.2)}
    result = accuracy.slice_scores(test, predictions, {100: np.full(5, True)})
    assert result["calibration"][0] == pytest.approx(1)


def test_slices_are_cumulative_from_the_tails_or_the_bottom():
    values = np.random.default_rng(0).permutation(100)
    outer = accuracy.outermost(values)
    low = accuracy.lowest(values, 5)
    assert sorted(values[outer[10]]) == [0, 1, 2, 3, 4, 95, 96, 97, 98, 99]
    assert sorted(values[low[5]]) == [0, 1, 2, 3, 4]
    for slices in (outer, low):
        assert all(mask.sum() == quantile for quantile, mask in slices.items())


def test_relative_scores_follow_the_papers_formulas():
    test, predictions = create_test_set(0)
    mask = accuracy.outermost(test["hidden"], 50)[50]
    click, weight = (test[name].to_numpy()[mask] for name in ("click", "weight"))
    (loss, naive_loss), (auc, naive_auc) = (
        [
            metric(click, predictions[name][mask], sample_weight=weight)
            for name in ("truth", "Naive")
        ]
        for metric in (metrics.log_loss, metrics.roc_auc_score)
    )
    row = compute_scores(0).filter(model="truth", quantile=50).row(0, named=True)
    assert row["relative_log_loss"] == pytest.approx((naive_loss - loss) / naive_loss * 100)
    assert row["relative_auc"] == pytest.approx(((auc - 0.5) / (naive_auc - 0.5) - 1) * 100)
    assert row["calibration"] == pytest.approx(
        weight @ predictions["truth"][mask] / (weight @ click)
    )


def test_scores_need_the_baseline():
    test, predictions = create_test_set(0)
    with pytest.raises(rtb.InputError, match="Naive"):
        accuracy.slice_scores(test, {"truth": predictions["truth"]}, {})


def test_the_page_names_the_significantly_better_and_worse_models():
    result = accuracy.Accuracy.replicate("t", "share", compute_scores, studies.Runner(1), 0, 4)
    page = report.page(result)
    assert page.answer[0].endswith("Better than Naive: truth. Worse: flat.")
    assert page.tables["All rows"]["model"].to_list() == ["truth", "Naive", "flat"]
    assert len(page.figures["By quantile: AUC"](None).lines) == 3
