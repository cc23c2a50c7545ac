"""Write a saved model of every built-in class, with its expected predictions, to a directory.

It wrote `format-1/` under rtbsim 0.1.0 (`python write_format_1.py format-1`), and runs only there.
Never rewrite those files. The tests import the settings below.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.linear_model import LogisticRegression
from torch import nn

from rtbsim import models

TRAINING_ROW_COUNT = 900
PREDICTED_ROW_COUNT = 12
NETWORK_SETTINGS = {"max_epochs": 1, "batch_size": 32, "device": "cpu", "seed": 3}


def create_module(width):
    return nn.Sequential(nn.Linear(width, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def compute_squared_loss(pctr, rows):
    return (pctr - rows.click) ** 2


def create_log(row_count=1200):
    rng = np.random.default_rng(0)
    x, hidden, jitter = rng.normal(size=(3, row_count)).round(1)
    ad = rng.choice(["a", 'é "b"\n'], row_count)
    price = np.exp(0.5 * hidden - 0.7).round(2)
    bid = np.exp(0.5 * jitter - 0.3).round(2)
    click = rng.random(row_count) < 1 / (1 + np.exp(2.6 - x - 1.5 * hidden))
    log = pl.DataFrame({"x": x, "ad": ad, "tags": [["t"], None] * (row_count // 2), "bid": bid})
    log = log.with_columns(won=bid > price, click_value=4.0, pctr=0.1, true_ctr=0.2)
    log = log.with_columns(price=pl.when("won").then(price), click=pl.when("won").then(click))
    return log.with_row_index("request")


def create_models():
    networks = ("Naive", "IVBS", "IVFS", "IVSSFS", "UBIPS")
    return {
        "constant": models.Constant(0.3),
        "logged": models.Logged(),
        "oracle": models.Oracle(),
        "oracle-visible": models.Oracle(hidden=False),
        "logistic": models.Logistic([-1.0, 0.5]),
        **{name.lower(): getattr(models, name)() for name in ("CE", "SE", "EU", "RR", "IV")},
        "linear": models.Linear("RR", penalty=3, value=2, max_noise=None, prior=0.1, min_clicks=5),
        "linear-custom-loss": models.Linear(compute_squared_loss),
        "ce-online": models.CE(online=True),
        "eu-online": models.EU(online=True),
        "eu-budget": models.EU(budget=20),
        **{name.lower(): getattr(models, name)(**NETWORK_SETTINGS) for name in networks},
        "network": models.Network(create_module, "EU", **NETWORK_SETTINGS),
        "classifier": models.Classifier(LogisticRegression(tol=1e-9), seed=2),
    }


def select_features(name, log):
    """Return `log` without the tags if the model `name` reads numeric features only."""
    return log.drop("tags") if name == "logistic" else log


def prune_weights(model):
    """Zero most entries of a network's large matrices, so that its file compresses."""
    for weights in getattr(model, "weights", {}).values():
        if weights.ndim == 2 and len(weights) >= 128:
            weights[4:] = 0


def write_fixtures(directory):
    log = create_log()
    log.write_parquet(directory / "log.parquet")
    models.save(models.EU(prior=0.05), directory / "eu-unfitted.model")
    models.save(models.IVBS(prior=0.05, **NETWORK_SETTINGS), directory / "ivbs-unfitted.model")
    expected = {}
    for name, model in create_models().items():
        path = directory / f"{name}.model"
        rows = select_features(name, log)
        prune_weights(model.fit(rows.head(TRAINING_ROW_COUNT)))
        models.save(model, path)
        loaded = models.load(path, module=create_module, loss=compute_squared_loss)
        predicted_rows = rows.head(PREDICTED_ROW_COUNT)
        expected[name] = loaded.predict(predicted_rows)
        if name == "iv":
            assert loaded.kappa
            expected["iv bid_ctr"] = loaded.bid_ctr(predicted_rows)
        expected[f"{name} refitted"] = loaded.fit(rows).predict(predicted_rows)
    pl.DataFrame(expected).write_csv(directory / "expected.csv")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
