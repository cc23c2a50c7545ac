"""Per-request price distributions, and the profit of the losses that use them."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit, ndtr

import rtbsim as rtb
from rtbsim import models
from rtbsim.errors import InputError
from rtbsim.models.encoding import Encoder
from rtbsim.models.price_model import MAX_UPDATE_COUNT, fit_conditional_model
from rtbsim.models.training_data import select_training_rows
from rtbsim.studies.model_benchmark.worlds import create_world
from tests.models.test_landscape import create_bid_log

ROW_COUNT = 30_000


@dataclass
class TwoInventories:
    """Two equally frequent types of inventory, with a mean CTR of 1% and a click value of 1.

    cheap_price: the median price of the first type, over the mean CTR.
    price_ratio: the median price of the second type, over that of the first.
    shares_slopes: if True, a logistic model represents the CTR.
    """

    seed: int
    cheap_price: float = 0.1
    price_ratio: float = 12.0
    shares_slopes: bool = False
    LOG_PRICE_STD = 0.7

    def draw_requests(self, row_count, stream):
        """Return an uncensored log, the true CTRs and the mean log prices."""
        slopes = np.random.default_rng(self.seed).normal(size=(2, 8))
        slopes /= np.linalg.norm(slopes, axis=1, keepdims=True)
        rng = np.random.default_rng([self.seed, stream])
        x = rng.standard_normal((row_count, 8), dtype=np.float32)
        is_expensive = rng.random(row_count) < 0.5
        signal = np.where(is_expensive & (not self.shares_slopes), x @ slopes[1], x @ slopes[0])
        ctr = expit(np.log(0.01) - 0.5 + signal)
        mean = np.log(0.01 * self.cheap_price * self.price_ratio**is_expensive)
        log = pl.DataFrame(x).with_columns(
            is_expensive=is_expensive,
            click_value=1.0,
            price=rng.lognormal(mean, self.LOG_PRICE_STD),
            click=rng.random(row_count) < ctr,
        )
        return log, ctr, mean

    def compute_profit_share(self, model):
        """Return the expected profit of `model` on new rows, over that of bidding the true CTR."""
        log, ctr, mean = self.draw_requests(20_000, stream=2)
        std = self.LOG_PRICE_STD
        z_scores = (np.log([model.predict(log), ctr]) - mean) / std
        profit = ctr * ndtr(z_scores) - np.exp(mean + std**2 / 2) * ndtr(z_scores - std)
        return profit[0].sum() / profit[1].sum()


def compute_profit_shares(factories, row_count, seeds, **settings):
    """Return each model's mean share of the best profit, after a fit on `row_count` rows."""
    shares = []
    for seed in seeds:
        world = TwoInventories(seed, **settings)
        log = world.draw_requests(row_count, stream=1)[0]
        shares.append([world.compute_profit_share(create().fit(log)) for create in factories])
    return np.mean(shares, axis=0)


def test_conditional_losses_reach_97_percent_of_the_best_profit():
    factories = [models.CE, partial(models.EU, landscape="marginal"), models.EU, models.RR]
    ce, marginal, eu, rr = compute_profit_shares(factories, 250_000, range(1000, 1002))
    print(f"CE {ce:.3f}, marginal EU {marginal:.3f}, EU {eu:.3f}, RR {rr:.3f}")
    assert min(eu, rr) >= 0.97
    assert max(ce, marginal) < eu - 0.05


def test_max_noise_keeps_the_gain_on_a_few_hundred_clicks():
    factories = [models.CE, models.EU, partial(models.EU, max_noise=None)]
    ce, default, pure = compute_profit_shares(factories, 20_000, range(4))
    assert default - ce > 0.9 * (pure - ce) > 0.03


def test_max_noise_limits_the_loss_where_cross_entropy_is_unbiased():
    factories = [models.CE, models.RR, partial(models.RR, max_noise=None)]
    ce, default, pure = compute_profit_shares(factories, 20_000, range(4), shares_slopes=True)
    assert default > max(ce - 0.01, pure)


@pytest.mark.parametrize("model_class", [models.EU, models.RR])
def test_prices_that_ignore_the_features_cost_no_profit(model_class):
    factories = [model_class, partial(model_class, landscape="marginal")]
    conditional, marginal = compute_profit_shares(
        factories, 60_000, range(3), cheap_price=1, price_ratio=1, shares_slopes=True
    )
    assert conditional == pytest.approx(marginal, abs=0.002)


@pytest.mark.parametrize("is_online", [False, True])
def test_per_row_updates_use_the_conditional_landscape(is_online):
    world = TwoInventories(0)
    log = world.draw_requests(100_000, stream=1)[0].with_row_index("request")
    shares = []
    for landscape in ("conditional", "marginal"):
        model = models.EU(landscape=landscape, online=is_online).fit(log[:10_000])
        model = model.fit(log) if is_online else model.partial_fit(log[10_000:])
        shares.append(world.compute_profit_share(model))
    assert shares[0] > shares[1] + 0.03


def test_a_users_loss_receives_the_conditional_landscape():
    def compute_negative_profit(pctr, rows):
        bid = rows.click_value * pctr
        gain = rows.click_value * rows.click * rows.landscape.win_probability(bid)
        return rows.landscape.expected_cost(bid) - gain

    log = TwoInventories(0).draw_requests(20_000, stream=1)[0]
    custom, built_in, marginal = (
        models.Linear(loss, landscape=landscape, penalty=10).fit(log).theta
        for loss, landscape in [
            (compute_negative_profit, "conditional"),
            ("EU", "conditional"),
            (compute_negative_profit, "marginal"),
        ]
    )
    assert custom == pytest.approx(built_in, abs=0.03)
    assert custom != pytest.approx(marginal, abs=0.1)


@pytest.mark.parametrize("is_censored", [False, True])
@pytest.mark.parametrize("model_class", [models.CE, models.EU])
def test_a_budget_is_met_where_prices_follow_the_ctr(model_class, is_censored):
    rng = np.random.default_rng(0)
    x = rng.normal(size=60_000)
    ctr = expit(x - 3)
    price = 0.04 * rng.lognormal(0.8 * x, 0.6)
    log = create_bid_log(price, np.full(len(x), 0.06) if is_censored else 2 * price)
    log = log.with_columns(
        x=x, click_value=1.0, click=pl.when("won").then(rng.random(len(x)) < ctr)
    )
    budget = price.sum() / 8
    errors = []
    for landscape in ("conditional", "marginal"):
        model = model_class(budget=budget, landscape=landscape).fit(log)
        errors.append(abs(price[model.bid_scale * model.predict(log) > price].sum() / budget - 1))
    assert errors[0] < 0.08 < errors[1]


def test_a_bimodal_residual_and_zero_prices_are_recovered_from_censored_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROW_COUNT)
    modes = np.array([-0.8, 0.8])
    price = rng.lognormal(0.7 * x + rng.choice(modes, ROW_COUNT), 0.3)
    price *= rng.random(ROW_COUNT) < 0.98
    log = create_bid_log(price, rng.lognormal(1, 1, ROW_COUNT))
    impressions, rows = select_training_rows(
        log.with_columns(x=x, click=1), landscape="conditional"
    )
    scale = np.exp(0.7 * impressions["x"].to_numpy())
    for offset in (-1.4, -0.8, 0.0, 0.8, 1.4):
        expected = 0.02 + 0.98 * ndtr((offset - modes) / 0.3).mean()
        actual = rows.landscape.win_probability(scale * np.exp(offset))
        assert np.abs(actual - expected).mean() < 0.05
    assert rows.landscape.free == pytest.approx(0.02, abs=0.01)
    densities = [(rows.landscape.pdf(z * scale) * z * scale).mean() for z in np.exp([-0.8, 0, 0.8])]
    assert densities[1] < 0.5 * min(densities[0], densities[2])
    median = rows.landscape.sample(scale, np.inf, 0.5)
    assert np.median(np.log(median / scale)) == pytest.approx(0.8, abs=0.1)


def test_a_batch_keeps_the_landscape_of_its_rows():
    log = TwoInventories(0).draw_requests(2000, stream=1)[0]
    _, rows = select_training_rows(log, landscape="conditional")
    expected = rows.landscape.expected_cost(0.01)
    for index in (slice(5, 900, 3), np.arange(2000)[::-7], log["is_expensive"].to_numpy()):
        batch = rows[index][10:50]
        assert np.array_equal(batch.landscape.expected_cost(0.01), expected[index][10:50])


def test_bids_that_do_not_identify_the_regression_give_the_marginal_landscape():
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROW_COUNT)
    log = create_bid_log(rng.lognormal(size=ROW_COUNT), np.exp(x), first_price=True)
    _, rows = select_training_rows(log.with_columns(x=x, click=1), landscape="conditional")
    assert rows.price_scale is None
    assert rows.landscape.win_probability(1.0) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("price", [0.0, 0.05, None])
def test_a_constant_or_never_observed_price_gives_the_marginal_fit(price):
    log = TwoInventories(0).draw_requests(5000, stream=1)[0]
    log = log.with_columns(price=pl.lit(price, pl.Float64), bid=0.06)
    expected = models.EU(landscape="marginal").fit(log).fit(log).predict(log)
    assert models.EU().fit(log).fit(log).predict(log) == pytest.approx(expected, rel=0.05)


def test_updates_rescale_the_categories_until_they_are_out_of_date():
    rng = np.random.default_rng(0)

    def update_model(model, effects):
        site = rng.integers(0, len(effects), 5000)
        log = pl.DataFrame({"site": site.astype(str), "price": rng.lognormal(effects[site], 0.5)})
        model = fit_conditional_model(log, Encoder.fit(log), model, uses_all_rows=False)
        return model, stats.linregress(effects[site], np.log(model.compute_scales(log)))

    effects = rng.normal(size=20)
    model = None
    for index in range(MAX_UPDATE_COUNT + 2):
        model, fit = update_model(model, 1.03**index * effects + index)
        assert model.update_count == index % (MAX_UPDATE_COUNT + 1)
        assert fit.slope == pytest.approx(1, abs=0.2) and fit.rvalue > 0.99
    model, fit = update_model(model, rng.normal(size=20))
    assert model.update_count == 0
    assert fit.rvalue > 0.99


@pytest.mark.parametrize("landscape", ["joint", None, 1])
def test_an_unknown_landscape_is_refused(landscape):
    with pytest.raises(InputError, match=f"landscape must be .* not {landscape!r}"):
        models.EU(landscape=landscape)


def run_two_inventories(model, seed, price_factor):
    """Return the expected profit after the first day, in the suite's world at scaled prices."""
    market = create_world("two inventories", seed, model)
    outside = market.traffic.outside
    traffic = replace(
        market.traffic, outside=replace(outside, median=price_factor * outside.median)
    )
    result = rtb.Market(traffic, market.bidders, duration="4d", report_every="1d").run(seed)
    return result.timeline["expected_profit"][1:].sum()


@pytest.mark.slow
@pytest.mark.parametrize("price_factor", [1, 1 / 4, 1 / 8])
def test_eu_in_closed_loop(price_factor):
    """`-s` prints the figures. At the higher prices a learner rarely wins the expensive type."""
    best, ce, eu = (
        np.array([run_two_inventories(create(), seed, price_factor) for seed in range(1000, 1005)])
        for create in (partial(models.Oracle, hidden=False), models.CE, models.EU)
    )
    gains = eu / ce - 1
    margin = stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains)
    print(
        f"prices x {price_factor:g}: CE {np.mean(ce / best):.3f} and EU {np.mean(eu / best):.3f} "
        f"of the best profit; EU over CE {gains.mean():+.1%} ± {margin:.1%}"
    )
    assert gains.mean() > (margin if price_factor == 1 / 8 else -0.01)
