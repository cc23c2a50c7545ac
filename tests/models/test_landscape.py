import numpy as np
import polars as pl
import pytest
from scipy import stats

from rtbsim.errors import InputError
from rtbsim.models import ConditionalLandscape, Landscape

ROW_COUNT = 40_000
UNIFORMS = np.arange(0.5, 2000) / 2000


def create_bid_log(price, bid, first_price=False):
    won = bid > price
    observed_price = pl.Series(
        np.where(won, bid if first_price else price, np.nan), nan_to_null=True
    )
    return pl.DataFrame(
        {"bid": bid, "won": won, "price": observed_price, "first_price": won & first_price}
    )


@pytest.mark.parametrize("first_price", [False, True])
def test_a_bimodal_distribution_is_recovered_from_censored_rows(first_price):
    rng = np.random.default_rng(0)
    price = rng.lognormal(rng.choice([-1.0, 1.0], ROW_COUNT), 0.4)
    landscape = Landscape.fit(create_bid_log(price, rng.lognormal(0, 1.2, ROW_COUNT), first_price))
    for bid in (0.25, 0.6, 1.0, 2.0, 4.0):
        assert landscape.win_probability(bid) == pytest.approx((price < bid).mean(), abs=0.03)
        assert landscape.expected_cost(bid) == pytest.approx(
            (price * (price < bid)).mean(), abs=0.06
        )


def test_weights_count_and_explored_rows_do_not():
    log = pl.DataFrame(
        {"price": [1.0, 9, 0] * 500, "weight": [3, 1, 5] * 500, "explored": [0, 0, 1] * 500}
    )
    assert Landscape.fit(log).win_probability([0.1, 3, 99]) == pytest.approx([0, 0.75, 1], abs=1e-3)


def test_disclosed_losses_are_exact():
    log = pl.DataFrame({"price": [1.0, 9] * 500, "won": [True, False] * 500, "bid": 2.0})
    assert Landscape.fit(log).expected_cost(99) == pytest.approx(5, rel=0.01)


@pytest.mark.parametrize("price", [0.0, 1e-7, 70.0])
def test_a_constant_price_gives_a_step_in_the_win_probability(price):
    log = pl.DataFrame({"price": [price] * 300})
    landscape = Landscape.fit(log)
    assert landscape.win_probability([0.8 * price, 1.2 * price + 1e-9]) == pytest.approx([0, 1])
    assert landscape.expected_cost(1e9) == pytest.approx(price, rel=0.01)
    assert landscape.sample(0, np.inf, UNIFORMS) == pytest.approx(price, rel=0.1)
    median = ConditionalLandscape.fit(log).sample(log, 0, np.inf, 0.5)
    assert median == pytest.approx(price, rel=0.01, abs=1e-9)


def test_only_losses_put_the_price_above_the_bids():
    log = pl.DataFrame({"bid": np.linspace(1, 2, 500), "won": False})
    landscape = Landscape.fit(log)
    assert landscape.win_probability(1.5) < 0.01
    assert (landscape.sample(2, np.inf, UNIFORMS) > 2).all()
    assert (ConditionalLandscape.fit(log).win_probability(log, 1.5) < 0.01).all()


def test_samples_follow_the_truncated_distribution():
    rng = np.random.default_rng(0)
    price = rng.lognormal(0, 1, ROW_COUNT) * (rng.random(ROW_COUNT) < 0.8)
    landscape = Landscape.fit(pl.DataFrame({"price": price}))
    for low, high in [(0, 1), (0.5, 3), (2, np.inf)]:
        truncated = price[(price >= low) & (price <= high)]
        assert landscape.sample(low, high, UNIFORMS).mean() == pytest.approx(
            truncated.mean(), rel=0.03
        )
    assert (landscape.sample(1e6, 2e6, UNIFORMS) >= 1e6).all()


@pytest.mark.parametrize("first_price", [False, True])
def test_conditional_landscape_recovers_mean_and_spread(first_price):
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROW_COUNT)
    site = rng.integers(0, 3, ROW_COUNT)
    mean = -7 + 0.5 * x + 0.4 * site
    log = create_bid_log(rng.lognormal(mean, 0.7), rng.lognormal(-7, 1, ROW_COUNT), first_price)
    log = log.with_columns(x=x, site=site.astype(str))
    landscape = ConditionalLandscape.fit(log)
    assert landscape.spread == pytest.approx(0.7, abs=0.02)
    assert np.abs(landscape.mean(log) - mean).mean() < 0.03

    row = log[[0] * len(UNIFORMS)]
    centre = landscape.mean(row)[0]
    for a, b in [(-np.inf, 0.3), (-1, 2), (12, np.inf)]:
        low, high = np.exp(centre + landscape.spread * np.array([a, b]))
        expected = np.exp(centre + landscape.spread * stats.truncnorm.ppf(UNIFORMS, a, b))
        assert landscape.sample(row, low, high, UNIFORMS) == pytest.approx(expected)
    samples = landscape.sample(row, 0, np.inf, UNIFORMS)
    cost = (samples * (samples < 1e-3)).mean()
    assert landscape.expected_cost(row, 1e-3) == pytest.approx(cost, rel=0.005)


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"click": [1]}, "nothing about prices"), ({"price": [1.0, -1.0]}, "row 1 has -1")],
)
def test_unusable_logs_are_refused(columns, message):
    with pytest.raises(InputError, match=message):
        Landscape.fit(pl.DataFrame(columns))
