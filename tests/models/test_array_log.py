"""The built-in models give the same result for an `ArrayLog` as for a frame."""

import copy
import functools

import numpy as np
import polars as pl
import pytest

from rtbsim import models
from rtbsim.columns import ROLES
from rtbsim.models.array_log import ArrayLog
from rtbsim.models.feature_table import CategoryColumn, FeatureTable, Vocabularies
from rtbsim.models.protocol import fit_model, get_model_capabilities
from tests.models.closed_loop import AuctionWorld

ADS = ["b", "a", "unused"]


def draw_log(has_categories, slots=(1.0,)):
    log = AuctionWorld(ctr=0.05, correlation=0.8, slots=slots).draw_log(0, 12_000)[0]
    if not has_categories:
        return log
    rng = np.random.default_rng(0)
    tag_lists = pl.Series([["t", "u", "t"], ["v"], [], None, ["u", None]])
    return log.with_columns(
        site=pl.Series(rng.zipf(1.5, log.height) % 50).cast(pl.String),
        advertiser=pl.Series(rng.choice(["p", "q"], log.height)),
        tags=tag_lists.gather(rng.integers(5, size=log.height)),
        ad=pl.Series(rng.choice(ADS[:2], log.height)),
    )


def convert_to_array_log(log):
    """Return `log` as rows of a larger, shuffled table whose vocabularies hold other values too."""
    features = log.drop("ad", strict=False)
    order = np.random.default_rng(1).permutation(log.height)
    unused = features.tail(100).with_columns(pl.col(pl.String) + "-unused")
    table = FeatureTable.from_frame(pl.concat([features[order], unused]), Vocabularies())
    roles = {name: log[name].to_numpy() for name in log.columns if name in ROLES}
    ads = None
    if "ad" in log:
        ads = CategoryColumn.from_labels(ADS, (log["ad"] == "a").cast(pl.Int32).to_numpy())
    return ArrayLog(roles, table, np.argsort(order), ads)


@pytest.mark.parametrize("has_categories", [False, True])
@pytest.mark.parametrize(
    "model",
    [models.CE(), models.SE(), models.EU(), models.RR(), models.IV(), models.EU(online=True)],
    ids=["CE", "SE", "EU", "RR", "IV", "online"],
)
def test_fits_and_predictions_are_identical(model, has_categories):
    frame = draw_log(has_categories)
    arrays = convert_to_array_log(frame)
    frame_model = copy.deepcopy(model)
    array_model = copy.deepcopy(model)
    assert get_model_capabilities(model).accepts_array_log
    for indices in (np.arange(9000), np.arange(1000, 12_000)):
        frame_model.fit(frame[indices])
        array_model.fit(arrays[indices])
        assert np.array_equal(array_model.theta, frame_model.theta)
        assert np.array_equal(array_model.predict(arrays), frame_model.predict(frame))


@pytest.mark.parametrize("has_categories", [False, True])
@pytest.mark.parametrize("slots", [(1.0,), (1.0, 0.6)])
def test_a_prepared_bid_ctr_equals_bid_ctr(has_categories, slots):
    frame = draw_log(has_categories, slots)
    model = models.IV().fit(frame)
    assert model.kappa
    compute_bid_ctr = get_model_capabilities(model).prepare_bid_ctr(convert_to_array_log(frame))
    for click_value, start in [(0.7, 0), (3.0, 1001)]:
        expected = model.bid_ctr(frame.with_columns(click_value=click_value))[start:]
        assert np.array_equal(compute_bid_ctr(click_value, start), expected)


def test_a_model_that_reads_no_prices_needs_only_the_wins():
    log = draw_log(has_categories=False, slots=(1.0, 0.6))
    wins = log.filter("won").drop("bid", "price", "click_value", "first_price", "jitter")
    for model in (models.CE(), models.SE()):
        assert not get_model_capabilities(model).reads_prices
        assert np.array_equal(copy.deepcopy(model).fit(wins).theta, model.fit(log).theta)
    for model in (models.EU(), models.IV(), models.CE(online=True), models.Linear(max)):
        assert get_model_capabilities(model).reads_prices


class OverridesFit(models.CE):
    @functools.wraps(models.CE.fit)
    def fit(self, log):
        return super().fit(log.clone())


class OverridesPredict(models.CE):
    def predict(self, log):
        return super().predict(log.clone())


class Wrapper:
    def __init__(self):
        self.model = models.CE()

    def __getattr__(self, name):
        return getattr(self.model, name)

    def fit(self, log):
        self.model.fit(log.clone())


@pytest.mark.parametrize("model_class", [OverridesFit, OverridesPredict, Wrapper])
def test_a_users_class_is_fitted_on_a_frame_with_the_same_result(model_class):
    frame = draw_log(has_categories=True)
    arrays = convert_to_array_log(frame)
    assert not get_model_capabilities(model_class()).accepts_array_log
    expected = models.CE().fit(arrays).predict(arrays)
    assert np.array_equal(fit_model(model_class(), arrays).predict(frame), expected)


def test_features_of_another_type_are_converted():
    log = draw_log(has_categories=True)
    model = models.CE().fit(log)
    numeric_sites = convert_to_array_log(log.with_columns(pl.col("site").cast(pl.Int64)))
    assert np.array_equal(model.predict(numeric_sites), model.predict(log))
