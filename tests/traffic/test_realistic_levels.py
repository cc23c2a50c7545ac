"""Measures the levels of `SyntheticTraffic.realistic` on the iPinYou sample."""

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from scipy.optimize import minimize, minimize_scalar
from scipy.sparse.linalg import lsqr
from scipy.special import expit

import rtbsim as rtb

pytestmark = pytest.mark.slow

TRAFFIC = rtb.SyntheticTraffic.realistic(ctr=0.01)
CATEGORIES = {category.name: category for category in TRAFFIC.categories}
FIELD_GROUPS = {
    "slot": ["slotid", "domain", "size", "slotvisibility"],
    "city": ["city", "region"],
    "user_agent": ["useragent"],
    "exchange": ["adexchange"],
    "advertiser": ["advertiser"],
    "tags": ["usertag"],
}
PRICE_EFFECT_SCALE = 0.885
MAX_BOT_PRICE = 5


@pytest.fixture(scope="module")
def rows(data):
    frame = pl.read_csv(data / "ipinyou/nine-campaigns.csv", infer_schema=False)
    return frame.with_columns(
        pl.col("click", "payprice").cast(pl.Int64),
        size=pl.col("slotwidth") + "x" + pl.col("slotheight"),
    ).with_columns(log_price=pl.col("payprice").clip(1).log())


def encode_field(rows, field):
    """Return one indicator for each value of `field`. Tags are crossed with the advertiser."""
    entries = rows.select("advertiser", value=pl.col(field).str.split(",")).with_row_index()
    entries = entries.explode("value")
    keys = entries["value"] + entries["advertiser"] if field == "usertag" else entries["value"]
    codes = keys.rank("dense").to_numpy() - 1
    return sparse.csr_array((np.ones(len(codes)), (entries["index"].to_numpy(), codes)))


def fit_logistic(design, click, penalty):
    """Return the intercept and the slopes."""

    def compute_loss(theta):
        logit = design @ theta[1:] + theta[0]
        error = expit(logit) - click
        loss = np.logaddexp(0, logit).sum() - click @ logit + penalty / 2 * theta[1:] @ theta[1:]
        return loss, np.append(error.sum(), design.T @ error + penalty * theta[1:])

    start = np.zeros(design.shape[1] + 1)
    return minimize(compute_loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 80}).x


@pytest.fixture(scope="module")
def terms(rows):
    """`rows` with each group's held-out terms of the click logit and the log price, and sums."""
    blocks = {
        name: sparse.hstack([encode_field(rows, field) for field in fields], format="csr")
        for name, fields in FIELD_GROUPS.items()
    }
    design = sparse.hstack(list(blocks.values()), format="csr")
    boundaries = np.cumsum([block.shape[1] for block in blocks.values()])[:-1]
    click = rows["click"].to_numpy()
    log_price = rows["log_price"].to_numpy()
    columns = {
        f"{name} {kind}": np.zeros(len(rows)) for name in blocks for kind in ("ctr", "price")
    }
    for fold in range(3):
        is_test = np.arange(len(rows)) % 3 == fold
        is_priced = ~is_test & (click == 0)
        centered = log_price[is_priced] - log_price[click == 0].mean()
        slopes_by_kind = {
            "ctr": fit_logistic(design[~is_test], click[~is_test], penalty=4)[1:],
            "price": lsqr(design[is_priced], centered, damp=1.5, iter_lim=100)[0],
        }
        for kind, slopes in slopes_by_kind.items():
            for name, block_slopes in zip(blocks, np.split(slopes, boundaries), strict=True):
                columns[f"{name} {kind}"][is_test] = blocks[name][is_test] @ block_slopes
    return rows.hstack(pl.DataFrame(columns)).with_columns(
        logit=pl.sum_horizontal("^.* ctr$"), expected_log_price=pl.sum_horizontal("^.* price$")
    )


@pytest.mark.parametrize("name", CATEGORIES)
def test_a_category_has_the_measured_frequencies_and_effects(terms, name):
    nonclicks = terms.filter(click=0)
    counts = nonclicks[FIELD_GROUPS[name][0]].value_counts(sort=True)["count"].to_numpy()
    ranks = np.arange(1.0, len(counts) + 1)
    skew = minimize_scalar(
        lambda exponent: -(counts @ np.log(ranks**-exponent / np.sum(ranks**-exponent))),
        bounds=(0, 3),
    ).x
    category = CATEGORIES[name]
    assert category.count == pytest.approx(len(counts), rel=0.01)
    assert category.skew == pytest.approx(skew, abs=0.02)
    assert category.signal == pytest.approx(nonclicks[f"{name} ctr"].std(), abs=0.01)
    price_signal = PRICE_EFFECT_SCALE * nonclicks[f"{name} price"].std()
    assert category.price_signal == pytest.approx(price_signal, abs=0.01)


def test_the_tags_exchanges_and_users_have_the_measured_levels(terms):
    nonclicks = terms.filter(click=0)
    assert TRAFFIC.signal == pytest.approx(nonclicks["tags ctr"].std(), abs=0.01)
    segment_std = np.std(np.log(TRAFFIC.segments.price_ratio) * np.linspace(-0.5, 0.5, 5))
    for name, actual in {"tags": TRAFFIC.outside.signal, "exchange": segment_std}.items():
        expected = PRICE_EFFECT_SCALE * nonclicks[f"{name} price"].std()
        assert actual == pytest.approx(expected, abs=0.01)
    repeat_count = len(nonclicks) - nonclicks["userid"].n_unique()
    assert TRAFFIC.users.count == pytest.approx(len(nonclicks) ** 2 / 2 / repeat_count, rel=0.1)


def test_prices_have_the_measured_levels(terms):
    terms = terms.with_columns(residual=pl.col("log_price") - pl.col("expected_log_price"))
    nonclicks = terms.filter(click=0)
    is_bot = pl.col("payprice") <= MAX_BOT_PRICE
    bots, humans = (nonclicks.filter(selected) for selected in (is_bot, ~is_bot))
    assert nonclicks["log_price"].std() == pytest.approx(0.9, abs=0.01)
    explained = 1 - nonclicks["residual"].var() / nonclicks["log_price"].var()
    assert explained == pytest.approx(0.42, abs=0.01)
    correlation = nonclicks.select(pl.corr("logit", "expected_log_price")).item()
    assert correlation == pytest.approx(0.17, abs=0.01)
    assert TRAFFIC.bots.share == pytest.approx(len(bots) / len(nonclicks), abs=0.001)
    price_factor = np.exp(bots["log_price"].mean() - humans["log_price"].mean())
    assert TRAFFIC.bots.price_factor == pytest.approx(price_factor, abs=0.005)
    median_ratio = np.exp(humans["log_price"].mean()) / nonclicks["payprice"].mean()
    assert TRAFFIC.outside.median / TRAFFIC.ctr == pytest.approx(median_ratio, abs=0.01)
    human_rows = terms.filter(~is_bot)
    design = human_rows.select("logit", pl.col("residual") / humans["residual"].std()).to_numpy()
    slope = fit_logistic(design, human_rows["click"].to_numpy(), penalty=0)[-1]
    assert TRAFFIC.hidden * TRAFFIC.outside.correlation == pytest.approx(slope, abs=0.01)
