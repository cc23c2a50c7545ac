"""Every parameter of every class in `rtbsim.models` changes a result, or is refused."""

import inspect
import math
from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from torch import nn

import rtbsim as rtb
from rtbsim import models
from rtbsim.errors import InputError
from tests.models.saved.write_format_1 import create_log

LOG = create_log().drop("click_value", "tags")


@dataclass
class Refused:
    value: object


def create_module(*row_shape):
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(row_shape), 1))


def create_deep_module(width):
    return nn.Sequential(nn.Linear(width, 2), nn.Linear(2, 1))


LEARNING = {"prior": 0.3, "min_clicks": 10_000}
LINEAR = LEARNING | {"loss": "RR", "penalty": 300, "budget": 5, "online": True}
PRICED_LOSS = {"value": 1.5, "max_noise": 0.001}
CE_LOSS = {"value": Refused(1.5), "max_noise": Refused(0.001)}
NETWORK = LEARNING | {
    "learning_rate": 0.02,
    "batch_size": 64,
    "max_epochs": 1,
    "patience": 1,
    "hold_back": 0.4,
    "device": Refused("cuda:99"),  # test_cuda.py shows its effect
    "seed": 1,
}
PAPER_NETWORK = NETWORK | {"as_published": True}
NETWORK_BASE = {"max_epochs": 3, "batch_size": 32, "learning_rate": 0.003, "device": "cpu"}
# For each class: its base arguments, and another value for every parameter.
CASES = {
    "Linear": ({}, LINEAR | CE_LOSS | {"landscape": Refused("marginal")}),
    "CE": ({}, LINEAR | CE_LOSS | {"landscape": Refused("marginal")}),
    "SE": ({}, LINEAR | PRICED_LOSS | {"value": Refused(1.5), "landscape": Refused("marginal")}),
    "EU": ({}, LINEAR | PRICED_LOSS | {"landscape": "marginal"}),
    "RR": ({}, LINEAR | PRICED_LOSS | {"loss": "EU", "landscape": "marginal"}),
    "IV": ({}, LEARNING | {"penalty": 300, "min_strength": 1e9}),
    "Recommended": ({}, LEARNING),
    "Naive": (NETWORK_BASE, PAPER_NETWORK),
    "UBIPS": (NETWORK_BASE, PAPER_NETWORK),
    "IVBS": (NETWORK_BASE, PAPER_NETWORK | {"bid": "certain"}),
    "IVFS": (NETWORK_BASE, PAPER_NETWORK | {"bid": "logged"}),
    "IVSSFS": (NETWORK_BASE, PAPER_NETWORK | {"bid": 5.0}),
    "Network": (
        NETWORK_BASE | {"module": create_module, "objective": "EU"},
        NETWORK
        | PRICED_LOSS
        | {"module": create_deep_module, "objective": "CE", "field_embedding_size": 2}
        | {"landscape": "marginal"},
    ),
    "Classifier": (
        {"estimator": RandomForestClassifier(2, max_depth=2)},
        LEARNING | {"estimator": LogisticRegression(), "sparse": Refused("yes"), "seed": 1},
    ),
    "Constant": ({"p": 0.1}, {"p": 0.2}),
    "Logged": ({}, {}),
    "Logistic": ({"coefficients": [0, 1]}, {"coefficients": [0, 2]}),
    "Oracle": ({}, {"hidden": Refused(False)}),
}
FIT_CASES = {"Landscape": {"least_smoothing": 1.0}, "ConditionalLandscape": {"penalty": 1e4}}
# The parameters that all networks hand to one base class are run for three of them.
SHARED_CASES = {
    (name, parameter) for name in ("IVFS", "IVSSFS", "UBIPS") for parameter in PAPER_NETWORK
}


def get_parameter_names(cls):
    """Return the names that the constructor takes, following **kwargs into base classes."""
    names = set()
    for base in cls.__mro__:
        parameters = inspect.signature(base).parameters.values()
        names |= {
            parameter.name
            for parameter in parameters
            if parameter.kind is not parameter.VAR_KEYWORD
        }
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
            break
    return names


def compute_offline_results(model):
    results = [model.predict(LOG[:20]), model.fit(LOG[:700]).predict(LOG[:20])]
    results.append(model.fit(LOG).predict(LOG[:20]))
    return [*np.concatenate(results), getattr(model, "bid_scale", 1), getattr(model, "losses", [])]


def compute_market_results(model):
    traffic = rtb.SyntheticTraffic(1500, ctr=0.2, features=2, outside=None)
    result = rtb.Market(traffic, [rtb.Bidder("a", model, retrain_every="13h")]).run()
    return result.summary["predicted_clicks"][0]


def test_every_parameter_has_a_case():
    classes = {name for name in models.__all__ if isinstance(getattr(models, name), type)}
    assert classes == {*CASES, *FIT_CASES, "Rows"}  # a loss receives Rows, and has no settings
    for name, (_, changes) in CASES.items():
        assert get_parameter_names(getattr(models, name)) == changes.keys(), name
    for name, changes in FIT_CASES.items():
        assert inspect.signature(getattr(models, name).fit).parameters.keys() == {"log", *changes}


@pytest.mark.filterwarnings("ignore:bidder")
@pytest.mark.parametrize(
    ("name", "parameter"),
    [
        (name, parameter)
        for name, (_, changes) in CASES.items()
        for parameter in changes
        if (name, parameter) not in SHARED_CASES
    ],
)
def test_a_parameter_acts_or_is_refused(name, parameter):
    cls = getattr(models, name)
    base, changes = CASES[name]
    value = changes[parameter]
    if isinstance(value, Refused):
        with pytest.raises(InputError, match=parameter):
            compute_offline_results(cls(**base | {parameter: value.value}))
        return
    compute = compute_market_results if parameter == "min_clicks" else compute_offline_results
    assert compute(cls(**base | {parameter: value})) != compute(cls(**base))


@pytest.mark.parametrize("name", FIT_CASES)
def test_a_landscape_parameter_acts(name):
    arguments = (LOG, 0.3) if name == "ConditionalLandscape" else (0.3,)
    default, changed = (
        getattr(models, name).fit(LOG, **options) for options in ({}, FIT_CASES[name])
    )
    assert not np.allclose(default.win_probability(*arguments), changed.win_probability(*arguments))


@pytest.mark.filterwarnings("ignore:bidder")
@pytest.mark.parametrize("name", ["Naive", "Classifier"])
def test_a_models_seed_acts_in_a_market(name):
    first, second = (getattr(models, name)(**CASES[name][0], seed=seed) for seed in (1, 2))
    assert compute_market_results(first) != compute_market_results(second)


@pytest.mark.parametrize("sparse", [False, True])
def test_sparse_decides_the_matrix_type(sparse):
    class Recorder(LogisticRegression):
        def fit(self, x, y):
            self.is_sparse_ = not isinstance(x, np.ndarray)
            return super().fit(x, y)

    model = models.Classifier(Recorder(), sparse=sparse).fit(LOG)
    assert model.fitted_estimator.is_sparse_ == sparse


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda log: models.EU(value=2).fit(log), "value=2.0 has no effect"),
        (lambda log: models.EU(value=2).partial_fit(log), "value=2.0 has no effect"),
        (lambda log: models.Network(create_module, "EU", value=2).fit(log), "value=2.0 has no"),
        (lambda log: models.Network(create_module, value=2), "value=2 has no effect"),
        (lambda log: models.Network(create_module, max_noise=0.1), "max_noise=0.1 has no effect"),
        (lambda log: models.EU(budget=2).partial_fit(log), "budget=2.0 needs"),
        (lambda log: models.EU(budget=2, online=True), "budget"),
        (lambda log: models.CE(online="no"), "online must be"),
    ],
)
def test_a_combination_without_effect_is_refused(action, message):
    with pytest.raises(InputError, match=message):
        action(LOG.with_columns(click_value=pl.lit(4.0)))
