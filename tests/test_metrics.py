"""The ratio metrics, against values computed by hand."""

import numpy as np
import polars as pl
import pytest

from rtbsim import metrics

TOTALS = {"bids": 800, "impressions": 200, "clicks": 10, "conversions": 2, "spend": 4, "profit": -1}
EXPECTED = {"roi": -0.25, "ctr": 0.05, "ecpc": 0.4, "cpm": 20, "win_rate": 0.25, "cpa": 2}


@pytest.mark.parametrize("name", metrics.RATIO_METRICS)
def test_ratio_is_correct_and_undefined_for_a_zero_denominator(name):
    totals = {column: np.array([total, 0]) for column, total in TOTALS.items()}
    np.testing.assert_array_equal(metrics.compute_ratio(name, totals), [EXPECTED[name], np.nan])
    frame = pl.DataFrame(totals).select(metrics.build_ratio_expression(name))
    assert frame[name].to_list() == [EXPECTED[name], None]
