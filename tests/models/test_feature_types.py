import copy
import datetime

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression

from rtbsim import models
from rtbsim.errors import InputError

MODELS = [
    models.CE(),
    models.CE(online=True),
    models.IV(),
    models.Naive(max_epochs=1),
    models.Classifier(LogisticRegression()),
]
LARGE_ID = 2**60
# Two values of a feature in the first fit, and the same two in a later log.
CONVERTIBLE_VALUES = [
    (["007", "12"], [7, 12]),
    (["7", "1.50"], [7.0, 1.5]),
    ([str(LARGE_ID), str(LARGE_ID + 1)], [LARGE_ID, LARGE_ID + 1]),
    (["True", "False"], [True, False]),
    ([True, False], [1, 0]),
    ([True, False], ["TRUE", "0"]),
    ([7, 12], ["007", "12.0"]),
    ([1.0, 0.0], [True, False]),
]


def create_log(values, seed=0):
    rng = np.random.default_rng(seed)
    codes = rng.integers(2, size=400)
    log = pl.DataFrame({"channel": pl.Series(values).gather(codes), "price": 1.0})
    return log.with_columns(click=rng.random(400) < 0.1 + 0.6 * codes)


@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize(("fitted_values", "later_values"), CONVERTIBLE_VALUES, ids=str)
def test_equal_values_of_another_type_give_the_same_model(model, fitted_values, later_values):
    model = copy.deepcopy(model).fit(create_log(fitted_values))
    same_type = create_log(fitted_values, seed=1)
    other_type = create_log(later_values, seed=1)
    assert np.ptp(model.predict(same_type)) > 0.01
    assert np.array_equal(model.predict(other_type), model.predict(same_type))
    expected = copy.deepcopy(model).fit(same_type).predict(same_type)
    assert np.array_equal(model.fit(other_type).predict(same_type), expected)


@pytest.mark.parametrize("method", ["predict", "fit", "partial_fit"])
@pytest.mark.parametrize(
    ("fitted_values", "later_values", "reason"),
    [
        (["007", "7"], [7, 12], "7 could be '007' or '7'"),
        (["north", "south"], [1, 2], "no fitted category is a number"),
        ([1, 2], ["1", "south"], "'south' is not a number"),
        ([True, False], [1, 2], "2 is not Boolean"),
        ([["a"], ["a", "b"]], ["a", "a,b"], "not convertible"),
        (["a", "b"], [["a"], ["b"]], "not convertible"),
        ([datetime.date(2020, 1, day) for day in (1, 2)], [20200101, 20200102], "not convertible"),
    ],
)
def test_other_type_changes_are_refused(method, fitted_values, later_values, reason):
    model = models.CE().fit(create_log(fitted_values))
    with pytest.raises(InputError, match=f"feature 'channel'.*{reason}.*columns="):
        getattr(model, method)(create_log(later_values))


def test_nulls_and_unseen_numbers_keep_their_meaning():
    model = models.CE().fit(create_log(["01", None]))
    expected = model.predict(pl.DataFrame({"channel": ["01", None, "5"]}))
    assert np.array_equal(model.predict(pl.DataFrame({"channel": [1.0, np.nan, 5.0]})), expected)
    assert model.predict(pl.DataFrame({"channel": [None]})) == expected[1]


def test_a_feature_that_was_all_null_takes_any_type():
    log = create_log([0.5, 2.5])
    model = models.CE().fit(log.with_columns(channel=None)).fit(log)
    assert np.array_equal(model.predict(log), models.CE().fit(log).predict(log))
