"""`FeatureTable` and `ArrayLog` hold a frame's values without loss."""

import copy
import datetime

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from rtbsim.errors import InputError
from rtbsim.models.array_log import ArrayLog
from rtbsim.models.feature_table import CategoryColumn, FeatureTable, Vocabularies

FEATURES = pl.DataFrame(
    {
        "site": ["b", None, "a", "b", ""],
        "x": [0.1, None, 1e300, -2.0, 0.0],
        "tags": [["t", "u", "t"], None, [], [None, "u"], [None]],
        "count": [1, 2, None, 2**40, 5],
        "flag": [True, False, None, True, True],
        "advertiser": pl.Series(["p", "q", "q", None, "p"], dtype=pl.Categorical),
        "day": [datetime.date(2020, 1, day) for day in (1, 2, 1, 3, 3)],
        "empty": None,
    }
)


@pytest.mark.parametrize("rows", [[0, 1, 2, 3, 4], [4, 1, 1, 0], [1], [2], []], ids=str)
def test_selected_rows_decode_to_the_original_values_and_types(rows):
    indices = np.array(rows, np.int64)
    table = FeatureTable.from_frame(FEATURES.with_columns(click=1))
    assert_frame_equal(table.take(indices).to_frame(), FEATURES[indices])
    assert_frame_equal(FeatureTable.from_frame(FEATURES[indices]).to_frame(), FEATURES[indices])


@pytest.mark.parametrize("is_shared", [False, True])
def test_concatenated_tables_decode_to_the_concatenated_frames(is_shared):
    vocabularies = Vocabularies() if is_shared else None
    frames = [FEATURES[3:], FEATURES[:0], FEATURES]
    table = FeatureTable.concatenate([FeatureTable.from_frame(f, vocabularies) for f in frames])
    assert_frame_equal(copy.deepcopy(table).to_frame(), pl.concat(frames))


def test_a_value_keeps_its_code_as_the_vocabulary_grows():
    vocabularies = Vocabularies()
    tables = [
        FeatureTable.from_frame(pl.DataFrame({"site": list(sites)}), vocabularies)
        for sites in ("cbc", "abc")
    ]
    assert [table.categories["site"].codes.tolist() for table in tables] == [[0, 1, 0], [2, 1, 0]]


def test_an_array_log_selects_roles_features_and_ads_together():
    log = ArrayLog(
        roles={"click": np.array([1, np.nan, 0])},
        features=FeatureTable.from_frame(FEATURES),
        feature_rows=np.array([4, 0, 3]),
        ads=CategoryColumn.from_labels(["first", "second"], np.array([1, 1, 0])),
    )
    expected = FEATURES[[3, 0]].select(
        pl.Series("click", [0.0, None]), pl.all(), ad=pl.Series(["first", "second"])
    )
    assert_frame_equal(log[np.array([2, 1])].to_frame(), expected)
    assert log.columns == expected.columns


def test_a_nested_feature_is_refused():
    with pytest.raises(InputError, match="feature 'device' must hold numbers"):
        FeatureTable.from_frame(pl.DataFrame({"device": [{"os": "a"}]}))


def test_a_log_without_columns_keeps_its_length():
    table = FeatureTable.from_frame(pl.DataFrame({"click": [0, 1]}))
    assert table.to_frame().shape == ArrayLog({}, table).to_frame().shape == (2, 0)
