"""How long pCTR models take to fit: on a large sparse log, and refitted as in a market.

It needs scikit-learn, from the `test` extra.
"""

import copy
import warnings

import numpy as np
import polars as pl
from scipy.special import expit
from threadpoolctl import threadpool_limits
from timing import time_call

from rtbsim import models

CATEGORY_COUNTS = (7, 24, 35, 370, 5, 5_000, 20_000, 14, 4, 3, 5, 50, 6, 9, 100)
PENALTY = 10.0
# scikit-learn is timed at the loosest tolerance that brings its penalised loss this close to ours.
LOSS_TOLERANCE = 1e-4


def generate_sparse_log(row_count: int) -> pl.DataFrame:
    """Fifteen categories with Zipf-like levels, about the sizes of iPinYou's."""
    generator = np.random.default_rng(0)
    logit = np.full(row_count, -6.0)
    columns = {}
    for i, category_count in enumerate(CATEGORY_COUNTS):
        code = ((category_count + 1) ** generator.random(row_count)).astype(int) - 1
        logit += generator.normal(0, 0.3, category_count)[code]
        columns[f"c{i}"] = pl.Series(code).cast(pl.String)
    ctr = expit(logit)
    price = ctr.mean() * generator.lognormal(-0.5, 1, row_count)
    return pl.DataFrame({**columns, "click": generator.random(row_count) < ctr, "price": price})


def generate_dense_log(row_count: int) -> pl.DataFrame:
    """Return a history of 8 features in which half of the bids win, with confounded prices."""
    generator = np.random.default_rng(0)
    x = generator.standard_normal((8, row_count), dtype=np.float32)
    hidden = generator.standard_normal(row_count)
    logit = -4.5 + 0.25 * x.sum(axis=0)
    price = 0.015 * generator.lognormal(0.5 * hidden, 0.87)
    bid = 1.5 * expit(logit)
    won = pl.lit(pl.Series(bid > price))
    return pl.DataFrame({f"x{i}": values for i, values in enumerate(x)}).with_columns(
        won=won,
        bid=bid,
        click_value=1.0,
        price=pl.when(won).then(pl.Series(price)),
        click=pl.when(won).then(pl.Series(generator.random(row_count) < expit(logit + hidden))),
    )


def time_scikit_learn(log: pl.DataFrame, model: models.CE) -> tuple[float, str]:
    """Time it on a prepared matrix. The time of `model` includes encoding the text columns."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import OneHotEncoder

    x = OneHotEncoder().fit_transform(log.drop("click", "price").to_numpy())
    y = log["click"].to_numpy()

    def compute_loss(pctr: np.ndarray, slopes: np.ndarray) -> float:
        return len(y) * models.log_loss(y, pctr) + PENALTY / 2 * slopes @ slopes

    target = compute_loss(model.predict(log), model.theta[1:])
    for tolerance in (1e-4, 1e-5, 3e-6, 1e-6, 3e-7, 1e-7, 1e-8):
        peer = LogisticRegression(alpha=PENALTY, tol=tolerance, max_iter=2000)
        with warnings.catch_warnings(action="ignore"):
            seconds = time_call(peer.fit, x, y)
        gap = compute_loss(peer.predict_proba(x)[:, 1], peer.coef_[0]) / target - 1
        if gap < LOSS_TOLERANCE:
            break
    return seconds, f"tol={tolerance:g}, penalised loss {gap:+.4%} against CE"


def measure_all(row_count: int = 1_000_000) -> list[tuple[str, str]]:
    """Return (workload, result) rows."""
    with threadpool_limits(1):
        log = generate_sparse_log(row_count)
        small_log = generate_sparse_log(20_000)
        fits = [model(penalty=PENALTY) for model in (models.CE, models.EU, models.RR)]
        models.EU().fit(small_log)
        ce, *others = [time_call(model.fit, log) for model in fits]
        peer, note = time_scikit_learn(log, fits[0])
        results = [
            (
                f"CE on {row_count:,} sparse rows",
                f"{ce:.2f} s, {peer / ce:.1f}x scikit-learn's speed",
            ),
            ("scikit-learn LogisticRegression, same rows", f"{peer:.2f} s ({note})"),
        ]
        for name, seconds in zip(("EU", "RR"), others, strict=True):
            results.append(
                (f"{name}, same rows", f"{seconds:.2f} s, {seconds / ce:.1f}x CE's time")
            )
        history = generate_dense_log(62_000)
        for model_class in (models.CE, models.EU, models.RR, models.IV):
            model = model_class().fit(history.head(60_000))
            later = history.tail(60_000)
            seconds = np.median([time_call(copy.deepcopy(model).fit, later) for _ in range(9)])
            results.append(
                (f"{model_class.__name__} refit, 60,000 dense rows", f"{1e3 * seconds:.1f} ms")
            )
    return results
