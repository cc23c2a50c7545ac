"""Bulk targeting against polars, and sparse scoring against the reference simulator."""

import operator
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import simpy

import rtbsim as rtb
from rtbsim import models, strategies
from rtbsim.exchange.engine import Engine
from rtbsim.simulation.bidder.predicates import parse_range_test, split_conjunction
from rtbsim.simulation.bidder.targeting import TargetingEvaluator
from rtbsim.simulation.user_code import UserCodeInvoker
from rtbsim.traffic import Traffic
from tests.market.markets import ChecksumPacer, ScheduledChange, bid_on_every_auction_field
from tests.market.test_equivalence import assert_equals_reference

BOUNDS = [
    0.1,
    np.float64(0.1),
    np.float32(0.1),
    0,
    -0.0,
    1,
    2**24 + 1,
    1e-50,
    1e300,
    np.inf,
    np.nan,
]
LITERALS = [*BOUNDS, pl.lit(0.1, pl.Float64), pl.lit(None)]
COMPARISONS = [operator.gt, operator.ge, operator.lt, operator.le, operator.eq, operator.ne]


def create_frame(float_dtype):
    """Return every bound and its neighbours in both precisions, NaN and null."""
    values = [None, -np.inf]
    with np.errstate(over="ignore"):
        for dtype in (np.float32, np.float64):
            bounds = np.array(BOUNDS).astype(dtype)
            for target in (bounds, dtype(-np.inf), dtype(np.inf)):
                values += np.nextafter(bounds, target).tolist()
    return pl.DataFrame({"x": pl.Series(values, dtype=pl.Float64).cast(float_dtype)}).with_columns(
        time=pl.int_range(pl.len()).cast(pl.Float64),
        count=pl.int_range(pl.len()) % 3,
        city=pl.when(pl.col("x") > 0).then(pl.lit("a")).when(pl.col("x") < 0).then(pl.lit("b")),
    )


def list_expressions():
    x = pl.col("x")
    expressions = [
        compare(term, literal)
        for term in (x, -x, x * np.int64(-1), pl.col("count"))
        for compare in COMPARISONS
        for literal in LITERALS
    ]
    expressions += [
        x.is_between(lower, upper, closed)
        for lower in LITERALS
        for upper in (0.1, np.float64(1), -1)
        for closed in ("both", "left", "right", "none")
    ]
    others = [
        pl.col("city").is_in(["a"]),
        pl.col("city").is_in(["b"]),
        pl.col("city") != "a",
        ~(x > 0),
        (x > 0.5) | (pl.col("count") == 1),
        x > pl.col("time"),
        pl.col("time") > pl.col("time").mean(),
        pl.col("time").max().over("count") > 60,
        pl.col("time").max() > 1,
        pl.lit(0.5) < x,
        pl.lit(True),
        (x > 0).alias("x"),
        x.map_batches(lambda values: values > 0, pl.Boolean),
    ]
    expressions += others
    return expressions + [other & (x <= 1) & (pl.col("time") >= 3) for other in others]


class FrameBlock(SimpleNamespace):
    def __len__(self):
        return self.frame.height


@pytest.mark.filterwarnings("ignore:Comparisons with None")
def test_masks_equal_polars_when_the_schema_changes(monkeypatch):
    # The evaluation of one expression at a time must not hide an error in the bulk path.
    monkeypatch.delattr("rtbsim.simulation.bidder.targeting.evaluate_targeting")
    engine = Engine(rtb.Exchange().rules, Traffic(), 0)
    evaluator = TargetingEvaluator(engine)
    expressions = list_expressions()
    for index, expression in enumerate(expressions):
        engine.bidder_states[engine.add_bidder(str(index))]["active"] = True
        evaluator.add_bidder(index, expression, UserCodeInvoker(simpy.Environment(), str(index)))
    for float_dtype in (pl.Float32, pl.Float64):
        frame = create_frame(float_dtype)
        engine.load_block(FrameBlock(frame=frame))
        evaluator.update_masks()
        for index, expression in enumerate(expressions):
            expected = frame.with_columns(result=expression)["result"].fill_null(False)
            assert engine.get_targeted_requests(index).tolist() == expected.to_list(), expression


def test_ranges_joined_by_and_are_compiled():
    expression = pl.col("x").is_between(-1, 0.5) & (pl.col("y") * 2 >= 1) & (pl.col("y") < 3)
    tests = [
        parse_range_test(each, lambda _: pl.Float64()) for each in split_conjunction(expression)
    ]
    expected = {(-1, 0.5), (1, np.inf), (-np.inf, np.nextafter(3, 0))}
    assert {(test.lower, test.upper) for test in tests} == expected


@pytest.mark.parametrize("billing", ["impression", "click"])
def test_narrow_targeting_equals_reference(billing):
    traffic = rtb.SyntheticTraffic(2500, 2, 0.2, rtb.Outside(0.05), users=rtb.Users(40))
    rng = np.random.default_rng(0)
    bidders = []
    for index in range(16):
        bidders.append(
            rtb.Bidder(
                f"b{index}",
                models.Logistic(rng.normal(-0.5, 0.5, 3)) if index % 3 else models.Oracle(),
                ad=[None, "a"][index % 2],
                budget=[3, rtb.Budget(per_period=1, period="5h"), None][index % 3],
                pacer=ChecksumPacer(30_000, index % 8 == 0) if index % 4 == 0 else None,
                cap=rtb.FrequencyCap(2) if index % 5 == 0 else None,
                start=[0, 20_000][index % 7 == 0],
                targeting=pl.col("x1") > rng.uniform(0.9, 1.6),
            )
        )
    quality = models.Logistic([-1, 0.2, 0.2]) if billing == "click" else None
    exchange = rtb.Exchange(
        [1, 0.5], 0.02, quality=quality, billing=billing, click_reserve=0.2 * bool(quality)
    )
    changes = [ScheduledChange(50_000, "remove", "b2", None), ScheduledChange(6e4, "rate", None, 2)]
    market = rtb.Market(traffic, bidders, exchange, processes=changes, allow_unused=True)
    assert_equals_reference(market, 0)


def test_per_auction_rule_reads_narrow_targeting():
    strategy = strategies.PerAuction(bid_on_every_auction_field)
    bidder = rtb.Bidder("a", models.Constant(0.1), strategy=strategy, targeting=pl.col("x1") > 1)
    market = rtb.Market(rtb.SyntheticTraffic(500, 2), [bidder], allow_unused=True)
    assert_equals_reference(market, 0)


@pytest.mark.parametrize(
    ("targeting", "problem"),
    [
        (pl.col("missing") > 0, "missing"),
        (pl.col("x0") + 1, "Float32"),
        (pl.col("x0").cast(pl.Int8) & pl.col("x1").cast(pl.Int8), "Int8"),
    ],
)
def test_invalid_targeting_names_its_bidder(targeting, problem):
    settings = {"model": models.Constant(0.1)}
    with pytest.raises(rtb.InputError, match=f"(?s)'invalid'.*targeting.*{problem}"):
        valid = rtb.Bidder("valid", targeting=pl.col("x0") > 0, **settings)
        invalid = rtb.Bidder("invalid", targeting=targeting, **settings)
        rtb.Market(rtb.SyntheticTraffic(100), [valid, invalid]).run()
