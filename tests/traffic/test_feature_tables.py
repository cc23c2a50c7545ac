"""Each type of traffic supplies the same features as arrays and as a frame."""

import pickle

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import rtbsim as rtb

ROW_COUNT = 10_000


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    columns = {
        "click": (rng.random(ROW_COUNT) < 0.1).astype(int),
        "price": rng.random(ROW_COUNT),
        "site": [f"site{index // 300}" if index % 7 else None for index in range(ROW_COUNT)],
        "tags": [["a", "b", "c"][: index % 4] for index in range(ROW_COUNT)],
        "x": rng.normal(size=ROW_COUNT),
    }
    return pl.DataFrame(columns)


@pytest.mark.parametrize(
    "create_traffic", [rtb.LogTraffic, rtb.SyntheticTraffic.fit, lambda _: rtb.SyntheticTraffic()]
)
def test_the_feature_table_equals_the_frame(log, create_traffic):
    stream = create_traffic(log).open(0, 86_400)
    blocks = [stream.read_block() for _ in range(2)]
    for block in blocks:
        assert_frame_equal(block.feature_table.to_frame(), block.frame.drop("time"))
    first, second = (block.feature_table for block in blocks)
    assert not first.categories or first.vocabularies is second.vocabularies


def test_fitted_traffic_encodes_its_pool_once_and_builds_no_frame(log, monkeypatch):
    traffic = rtb.SyntheticTraffic.fit(log)
    pickled_size = len(pickle.dumps(traffic.pool))
    first = traffic.open(0, 86_400).read_block().feature_table
    with monkeypatch.context() as patch:
        for method in ("__init__", "__getitem__"):
            patch.setattr(pl.DataFrame, method, lambda *_: pytest.fail("a frame was used"))
        second = traffic.open(1, 86_400).read_block().feature_table
    assert first.vocabularies is second.vocabularies
    assert len(pickle.dumps(traffic.pool)) == pickled_size
