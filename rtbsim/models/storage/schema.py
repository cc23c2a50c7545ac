"""The stored classes: each one's tag, and the attribute behind each key of its state.

Tags and keys, on the left of each entry, are the file format: changing, adding or removing a key
needs a new format version and a migration. Classes and attribute names, on the right, are not in
any file: to rename an attribute, edit its one line here.
"""

import importlib
from dataclasses import dataclass, field
from typing import cast

from rtbsim.errors import InputError
from rtbsim.models import objectives
from rtbsim.models.classifier import Classifier
from rtbsim.models.conditional_landscape import ConditionalLandscape
from rtbsim.models.control_function import BidTable
from rtbsim.models.encoding import Encoder
from rtbsim.models.iv import IV
from rtbsim.models.iv_correction import LogSummary
from rtbsim.models.iv_specification import SpecificationTest
from rtbsim.models.landscape import Landscape
from rtbsim.models.linear import CE, EU, RR, SE, Linear
from rtbsim.models.price_model import PriceModel
from rtbsim.models.recommended import Recommended
from rtbsim.models.recommended.terms import Factor, TermSum
from rtbsim.models.schedule import Schedule
from rtbsim.models.seen_rows import SeenRows
from rtbsim.models.slot_bidding import SlotPolicy
from rtbsim.models.static import Constant, Logged, Logistic, Oracle


@dataclass(frozen=True)
class StoredClass:
    """How instances of one class are stored.

    source: the class, or a network's name, so that torch is imported only on demand.
    attributes: the attribute name for each stored key.
    weight_prefixes: for a network, the `state_dict` prefix for each stored prefix of a weight's
        name. The first entry that matches is used.
    """

    source: type | str
    attributes: dict[str, str] = field(default_factory=dict)
    weight_prefixes: dict[str, str] = field(default_factory=dict)

    def get_class(self) -> type:
        """Return the class, importing it if necessary."""
        if isinstance(self.source, str):
            return getattr(importlib.import_module("rtbsim.models.networks"), self.source)
        return self.source


_LEARNING_MODEL = {
    "prior": "prior",
    "min_click_count": "min_clicks",
    "click_count": "clicks",
    "encoder": "encoder",
}
_OBJECTIVE_SETTINGS = {
    "objective": "objective",
    "click_value": "value",
    "max_noise": "max_noise",
}
_SEEDS = {
    "seed": "seed",
    "base_seed": "_base_seed",
}
_LINEAR = {
    **_LEARNING_MODEL,
    **_OBJECTIVE_SETTINGS,
    "penalty": "penalty",
    "budget": "budget",
    "is_online": "online",
    "coefficients": "theta",
    "selected_penalty": "chosen_penalty",
    "bid_scale": "bid_scale",
    "click_count_at_tuning": "_click_count_at_tuning",
    "logit_bias": "_logit_bias",
    "normalized_objective": "_normalized_objective",
    "landscape_type": "landscape",
    "price_model": "_price_model",
    "mean_click_value": "_mean_click_value",
    "fisher_diagonal": "_fisher_diagonal",
    "seen_rows": "_seen_rows",
}
_IV = {
    **_LINEAR,
    "min_wald_statistic": "min_strength",
    "wald_statistic": "strength",
    "kappa": "kappa",
    "raw_kappa": "raw_kappa",
    "kappa_standard_error": "kappa_error",
    "log_price_std": "spread",
    "price_coefficients": "_price_coefficients",
    "uncorrected_coefficients": "_uncorrected_coefficients",
    "click_coefficients": "_click_coefficients",
    "bid_table": "_bid_table",
    "observes_prices": "_observes_prices",
    "specification_test": "specification",
    "slot_policy": "_slot_policy",
    "corrected_log": "_corrected_log",
}
_RECOMMENDED = {
    "iv": "iv",
    "eu": "eu",
    "term_sum": "_term_sum",
    "tested_clicks": "_tested_clicks",
    "is_misspecified": "_is_misspecified",
}
_TERM_SUM = {
    "encoder": "encoder",
    "terms": "terms",
    "coefficients": "coefficients",
    "z_scores": "z_scores",
    "optimism": "optimism",
}
_FACTOR = {
    "feature": "feature",
    "form": "form",
    "low": "low",
    "high": "high",
    "category": "category",
    "center": "center",
    "scale": "scale",
}
_CLASSIFIER = {
    **_LEARNING_MODEL,
    **_SEEDS,
    "estimator": "estimator",
    "use_sparse_input": "sparse",
    "fitted_estimator": "fitted_estimator",
    "odds_factor": "odds_factor",
}
_NETWORK = {
    **_LEARNING_MODEL,
    **_SEEDS,
    "schedule": "schedule",
    "validation_fraction": "hold_back",
    "device": "device",
    "weights": "weights",
    "logit_offset": "offset",
    "validation_losses": "losses",
    "fit_count": "_fit_count",
    "click_count_at_cold_start": "_click_count_at_cold_start",
    "split_seed": "_split_seed",
}
_PAPER_NETWORK = {
    **_NETWORK,
    "is_trained_as_published": "as_published",
}
_IV_NETWORK = {
    **_PAPER_NETWORK,
    "prediction_bid": "bid",
    "bid_coefficients": "_bid_coefficients",
    "bid_range": "_bid_range",
}
_CUSTOM_NETWORK = {
    **_NETWORK,
    **_OBJECTIVE_SETTINGS,
    "landscape_type": "landscape",
    "module": "module",
    "field_embedding_size": "field_embedding_size",
}
_NETWORK_WEIGHTS = {
    "embedding": "input_layer.embedding",
    "click_tower.attention.": "tower.0.scores.",
    "click_tower.": "tower.",
    "first_stage.embedding": "first_stage.input_layer.embedding",
    "first_stage.mean_winning_bid": "first_stage.mean_winning_bid",
    "first_stage.base_logit": "first_stage.base_logit",
    "first_stage.bid_mean": "first_stage.bid_mean",
    "first_stage.bid_std": "first_stage.bid_std",
    "first_stage.tower.attention.": "first_stage.tower.0.scores.",
    "first_stage.tower.": "first_stage.tower.",
}
_CUSTOM_NETWORK_WEIGHTS = {
    "embedding": _NETWORK_WEIGHTS["embedding"],
    "numeric_vectors": "input_layer.numeric_vectors",
    "module.": _NETWORK_WEIGHTS["click_tower."],
}
_ENCODER = {
    "numeric_features": "numeric_features",
    "means": "mean",
    "standard_deviations": "scale",
    "categories": "categories",
    "crosses_tags": "crosses_tags",
    "feature_types": "feature_types",
}
_LANDSCAPE = {
    "prices": "prices",
    "density": "density",
    "zero_price_probability": "free",
}
_CONDITIONAL_LANDSCAPE = {
    "encoder": "encoder",
    "coefficients": "theta",
    "log_price_std": "spread",
}
_PRICE_MODEL = {
    "residual": "residual",
    "regression": "regression",
    "update_count": "update_count",
}
_NORMALIZED_OBJECTIVE = {
    "objective": "objective",
    "scale": "scale",
    "cross_entropy_fraction": "ce_share",
}
_BID_TABLE = {
    "logit_shifts": "logit_shifts",
    "max_ctr": "max_ctr",
    "grid_start": "grid_start",
    "grid_step": "grid_step",
}
_SPECIFICATION_TEST = {
    "statistic": "statistic",
    "p_value": "p_value",
    "verdict": "verdict",
    "reason": "reason",
    "fallback_weight": "fallback_weight",
}
_SLOT_POLICY = {
    "coefficients": "coefficients",
    "min_click_value": "min_value",
    "max_click_value": "max_value",
}
_LOG_SUMMARY = {
    "request_count": "request_count",
    "click_count": "click_count",
    "click_checksum": "click_checksum",
}
_SCHEDULE = {
    "learning_rate": "learning_rate",
    "batch_size": "batch_size",
    "max_epochs": "max_epochs",
    "patience": "patience",
}
_SEEN_ROWS = {
    "request_ids": "request_ids",
    "is_click": "is_click",
    "content_hashes": "content_hashes",
}

STORED_CLASSES = {
    "constant": StoredClass(Constant, {"pctr": "p"}),
    "logged": StoredClass(Logged),
    "oracle": StoredClass(Oracle, {"includes_hidden_factor": "hidden"}),
    "logistic": StoredClass(Logistic, {"coefficients": "coefficients"}),
    "linear": StoredClass(Linear, _LINEAR),
    "ce": StoredClass(CE, _LINEAR),
    "se": StoredClass(SE, _LINEAR),
    "eu": StoredClass(EU, _LINEAR),
    "rr": StoredClass(RR, _LINEAR),
    "iv": StoredClass(IV, _IV),
    "recommended": StoredClass(Recommended, _RECOMMENDED),
    "term_sum": StoredClass(TermSum, _TERM_SUM),
    "factor": StoredClass(Factor, _FACTOR),
    "classifier": StoredClass(Classifier, _CLASSIFIER),
    "naive": StoredClass("Naive", _PAPER_NETWORK, _NETWORK_WEIGHTS),
    "ubips": StoredClass("UBIPS", _PAPER_NETWORK, _NETWORK_WEIGHTS),
    "ivbs": StoredClass("IVBS", _IV_NETWORK, _NETWORK_WEIGHTS),
    "ivfs": StoredClass("IVFS", _IV_NETWORK, _NETWORK_WEIGHTS),
    "ivssfs": StoredClass("IVSSFS", _IV_NETWORK, _NETWORK_WEIGHTS),
    "network": StoredClass("Network", _CUSTOM_NETWORK, _CUSTOM_NETWORK_WEIGHTS),
    "landscape": StoredClass(Landscape, _LANDSCAPE),
    "conditional_landscape": StoredClass(ConditionalLandscape, _CONDITIONAL_LANDSCAPE),
    "price_model": StoredClass(PriceModel, _PRICE_MODEL),
    "cross_entropy": StoredClass(objectives.CrossEntropy),
    "squared_error": StoredClass(objectives.SquaredError),
    "expected_utility": StoredClass(objectives.ExpectedUtility),
    "risk_return": StoredClass(objectives.RiskReturn),
    "custom_objective": StoredClass(objectives.CustomObjective, {"loss": "loss"}),
    "normalized_objective": StoredClass(objectives.NormalizedObjective, _NORMALIZED_OBJECTIVE),
    "encoder": StoredClass(Encoder, _ENCODER),
    "bid_table": StoredClass(BidTable, _BID_TABLE),
    "specification_test": StoredClass(SpecificationTest, _SPECIFICATION_TEST),
    "slot_policy": StoredClass(SlotPolicy, _SLOT_POLICY),
    "log_summary": StoredClass(LogSummary, _LOG_SUMMARY),
    "schedule": StoredClass(Schedule, _SCHEDULE),
    "seen_rows": StoredClass(SeenRows, _SEEN_ROWS),
}


def find_tag(cls: type) -> str | None:
    """Return the tag of exactly `cls`, or None. A subclass does not inherit a tag."""
    for tag, stored in STORED_CLASSES.items():
        if stored.source in (cls, cls.__name__) and stored.get_class() is cls:
            return tag
    return None


def extract_state(tag: str, instance: object) -> tuple[dict[str, object], dict[str, object]]:
    """Return the state of `instance` by stored key, and its other attributes by name."""
    stored = STORED_CLASSES[tag]
    attributes = dict(cast(dict[str, object] | None, instance.__getstate__()) or {})
    state = {key: attributes.pop(name) for key, name in stored.attributes.items()}
    if stored.weight_prefixes:
        prefixes = {prefix: key for key, prefix in stored.weight_prefixes.items()}
        _rename_weights(state, prefixes)
    return state, attributes


def create_instance(
    tag: str, state: dict[str, object], user_attributes: dict[str, object]
) -> object:
    """Return an instance of the class `tag`: the inverse of `extract_state`."""
    if tag not in STORED_CLASSES:
        raise InputError(f"it names {tag!r}, which is no class of rtbsim.models in this version")
    stored = STORED_CLASSES[tag]
    if mismatched := sorted(state.keys() ^ stored.attributes.keys()):
        raise InputError(f"it is damaged: {tag!r} has missing or unknown keys {mismatched}")
    if prefixes := stored.weight_prefixes:
        _rename_weights(state, prefixes)
    instance: object = object.__new__(stored.get_class())
    vars(instance).update(user_attributes)
    vars(instance).update({name: state[key] for key, name in stored.attributes.items()})
    return instance


def _rename_weights(state: dict[str, object], prefixes: dict[str, str]) -> None:
    weights = cast(dict[str, object], state["weights"])
    state["weights"] = {replace_prefix(name, prefixes): array for name, array in weights.items()}


def replace_prefix(name: str, replacements: dict[str, str]) -> str:
    """Return `name` with the first key of `replacements` that it starts with replaced."""
    for prefix, replacement in replacements.items():
        if name.startswith(prefix):
            return replacement + name.removeprefix(prefix)
    raise InputError(f"the network has an unknown weight {name!r}")
