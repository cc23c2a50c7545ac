"""pCTR models, their objectives, and market-price landscapes.

A model has `fit(log) -> self` and `predict(log) -> array`, offline and inside a market alike.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rtbsim.models.conditional_landscape import ConditionalLandscape
from rtbsim.models.iv import IV
from rtbsim.models.landscape import Landscape
from rtbsim.models.linear import CE, EU, RR, SE, Linear
from rtbsim.models.metrics import auc, log_loss, rmse
from rtbsim.models.recommended import Recommended
from rtbsim.models.static import Constant, Logged, Logistic, Oracle
from rtbsim.models.training_data import Rows

if TYPE_CHECKING:
    from rtbsim.models.classifier import Classifier
    from rtbsim.models.networks import IVBS, IVFS, IVSSFS, UBIPS, Naive, Network
    from rtbsim.models.storage import load, save

__all__ = [
    "CE",
    "EU",
    "IV",
    "IVBS",
    "IVFS",
    "IVSSFS",
    "RR",
    "SE",
    "UBIPS",
    "Classifier",
    "ConditionalLandscape",
    "Constant",
    "Landscape",
    "Linear",
    "Logged",
    "Logistic",
    "Naive",
    "Network",
    "Oracle",
    "Recommended",
    "Rows",
    "auc",
    "load",
    "log_loss",
    "rmse",
    "save",
]

# Imported on first use, so that only a network loads torch.
_LAZY_MODULES = {
    **dict.fromkeys(["Naive", "IVBS", "IVFS", "IVSSFS", "UBIPS", "Network"], "networks"),
    "Classifier": "classifier",
    "save": "storage",
    "load": "storage",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
