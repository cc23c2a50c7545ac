"""Migration of a format-1 model file to format 2.

Format 1 stored the module paths and attribute names of rtbsim 0.1.0. Every string in this module
is part of one of the two formats: none changes when the source is renamed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rtbsim.errors import InputError
from rtbsim.models.storage.codec import decode_array
from rtbsim.models.storage.schema import replace_prefix

# The format-2 key for each format-1 attribute name.
_LEARNING_MODEL = {
    "prior": "prior",
    "min_clicks": "min_click_count",
    "clicks": "click_count",
    "encoder": "encoder",
}
_OBJECTIVE_SETTINGS = {
    "objective": "objective",
    "value": "click_value",
    "max_noise": "max_noise",
}
_LINEAR = {
    **_LEARNING_MODEL,
    **_OBJECTIVE_SETTINGS,
    "penalty": "penalty",
    "budget": "budget",
    "online": "is_online",
    "theta": "coefficients",
    "chosen_penalty": "selected_penalty",
    "bid_scale": "bid_scale",
    "_tuned_at": "click_count_at_tuning",
    "_scaled": "normalized_objective",
    "_landscape": "price_model",
    "_value": "mean_click_value",
    "_gathered": "fisher_diagonal",
    "_seen": "seen_rows",
}
_IV = {
    **_LINEAR,
    "min_strength": "min_wald_statistic",
    "strength": "wald_statistic",
    "kappa": "kappa",
    "raw_kappa": "raw_kappa",
    "kappa_error": "kappa_standard_error",
    "spread": "log_price_std",
    "_price_theta": "price_coefficients",
    "_plain_theta": "uncorrected_coefficients",
    "_click_theta": "click_coefficients",
    "_table": "bid_table",
    "_sees_prices": "observes_prices",
}
_CLASSIFIER = {
    **_LEARNING_MODEL,
    "seed": "seed",
    "estimator": "estimator",
    "sparse": "use_sparse_input",
    "fitted_estimator": "fitted_estimator",
    "odds_factor": "odds_factor",
}
_NETWORK = {
    **_LEARNING_MODEL,
    "seed": "seed",
    "schedule": "schedule",
    "hold_back": "validation_fraction",
    "device": "device",
    "weights": "weights",
    "offset": "logit_offset",
    "losses": "validation_losses",
    "_fits": "fit_count",
    "_first_clicks": "click_count_at_cold_start",
    "_split_seed": "split_seed",
}
_IV_NETWORK = {
    **_NETWORK,
    "bid": "prediction_bid",
    "_bid_slopes": "bid_coefficients",
    "_bid_range": "bid_range",
}
_CUSTOM_NETWORK = {
    **_NETWORK,
    **_OBJECTIVE_SETTINGS,
    "module": "module",
}
_NETWORK_WEIGHTS = {
    "inputs.table": "embedding",
    "body.0.scores.": "click_tower.attention.",
    "body.": "click_tower.",
    "first.inputs.table": "first_stage.embedding",
    "first.bid_unit": "first_stage.mean_winning_bid",
    "first.base_logit": "first_stage.base_logit",
    "first.body.0.scores.": "first_stage.tower.attention.",
    "first.body.": "first_stage.tower.",
}
_CUSTOM_NETWORK_WEIGHTS = {
    "inputs.table": "embedding",
    "body.": "module.",
}
_ENCODER = {
    "numbers": "numeric_features",
    "mean": "means",
    "scale": "standard_deviations",
    "levels": "categories",
    "crossed": "crosses_tags",
}
_LANDSCAPE = {
    "prices": "prices",
    "density": "density",
    "free": "zero_price_probability",
}
_CONDITIONAL_LANDSCAPE = {
    "encoder": "encoder",
    "theta": "coefficients",
    "spread": "log_price_std",
}
_NORMALIZED_OBJECTIVE = {
    "objective": "objective",
    "scale": "scale",
    "ce_share": "cross_entropy_fraction",
}
_BID_TABLE = {
    "shifts": "logit_shifts",
    "top_ctr": "max_ctr",
    "low": "grid_start",
    "step": "grid_step",
}
_SCHEDULE = {
    "learning_rate": "learning_rate",
    "batch_size": "batch_size",
    "max_epochs": "max_epochs",
    "patience": "patience",
}
_UNTESTED = {
    "type": "object",
    "value": {
        "tag": "specification_test",
        "state": {
            "statistic": 0.0,
            "p_value": 1.0,
            "verdict": "untested",
            "reason": "The model is from a format-1 file, which holds no test. A refit runs it.",
            "fallback_weight": 0.0,
        },
        "user_attributes": {},
    },
}

# The tag and keys for each format-1 class.
_CLASSES = {
    "rtbsim.models.fixed.Constant": ("constant", {"p": "pctr"}),
    "rtbsim.models.fixed.Logged": ("logged", {}),
    "rtbsim.models.fixed.Oracle": ("oracle", {"hidden": "includes_hidden_factor"}),
    "rtbsim.models.fixed.Logistic": ("logistic", {"coefficients": "coefficients"}),
    "rtbsim.models.linear.Linear": ("linear", _LINEAR),
    "rtbsim.models.linear.CE": ("ce", _LINEAR),
    "rtbsim.models.linear.SE": ("se", _LINEAR),
    "rtbsim.models.linear.EU": ("eu", _LINEAR),
    "rtbsim.models.linear.RR": ("rr", _LINEAR),
    "rtbsim.models.iv.IV": ("iv", _IV),
    "rtbsim.models.classifier.Classifier": ("classifier", _CLASSIFIER),
    "rtbsim.models.networks.emori.Naive": ("naive", _NETWORK),
    "rtbsim.models.networks.emori.UBIPS": ("ubips", _NETWORK),
    "rtbsim.models.networks.emori.IVBS": ("ivbs", _IV_NETWORK),
    "rtbsim.models.networks.emori.IVFS": ("ivfs", _IV_NETWORK),
    "rtbsim.models.networks.emori.IVSSFS": ("ivssfs", _IV_NETWORK),
    "rtbsim.models.networks.custom.Network": ("network", _CUSTOM_NETWORK),
    "rtbsim.models.networks.training.Schedule": ("schedule", _SCHEDULE),
    "rtbsim.models.landscape.Landscape": ("landscape", _LANDSCAPE),
    "rtbsim.models.prices.ConditionalLandscape": ("conditional_landscape", _CONDITIONAL_LANDSCAPE),
    "rtbsim.models.objectives.CrossEntropy": ("cross_entropy", {}),
    "rtbsim.models.objectives.SquaredError": ("squared_error", {}),
    "rtbsim.models.objectives.ExpectedUtility": ("expected_utility", {}),
    "rtbsim.models.objectives.RiskReturn": ("risk_return", {}),
    "rtbsim.models.objectives.Custom": ("custom_objective", {"loss": "loss"}),
    "rtbsim.models.objectives.Normalised": ("normalized_objective", _NORMALIZED_OBJECTIVE),
    "rtbsim.models.encoding.Encoder": ("encoder", _ENCODER),
    "rtbsim.models.control.BidTable": ("bid_table", _BID_TABLE),
}


def migrate_node(node: Any, read_member: Callable[[str], bytes]) -> Any:
    """Return the format-2 JSON node for the format-1 `node`.

    read_member: returns the bytes of an archive member, given its name.
    """
    if isinstance(node, list):
        return [migrate_node(item, read_member) for item in node]
    if not isinstance(node, dict):
        return node
    migrate = _migrate_object if node["kind"] == "object" else migrate_node
    return {"type": node["kind"], "value": migrate(node["value"], read_member)}


def _migrate_object(content: dict[str, Any], read_member: Callable[[str], bytes]) -> dict[str, Any]:
    path = content["class"]
    if path not in _CLASSES:
        raise InputError(f"it names {path!r}, which is no class of rtbsim.models in this version")
    tag, keys = _CLASSES[path]
    attributes = {name: migrate_node(node, read_member) for name, node in content["state"].items()}
    state = {key: attributes.pop(name) for name, key in keys.items()}
    if tag == "encoder":
        state["feature_types"] = {"type": "dict", "value": []}
    if tag == "iv":
        state |= {"specification_test": _UNTESTED, "slot_policy": None, "corrected_log": None}
    if "seed" in state:
        state["base_seed"] = state["seed"]
    if "seen_rows" in state:
        state["logit_bias"] = 0.0
        row_keys = decode_array(read_member(state["seen_rows"]["value"]))
        state["seen_rows"] = _migrate_seen_rows(row_keys)
    if "price_model" in state:
        state["landscape_type"] = "marginal"
        state["price_model"] = _migrate_landscape(state["price_model"])
    if "weights" in state:
        is_custom = tag == "network"
        if is_custom:
            state |= {"field_embedding_size": None, "landscape_type": "marginal"}
        else:
            state["is_trained_as_published"] = False
        prefixes = _CUSTOM_NETWORK_WEIGHTS if is_custom else _NETWORK_WEIGHTS
        for pair in state["weights"]["value"]:
            pair[0] = replace_prefix(pair[0], prefixes)
    return {"tag": tag, "state": state, "user_attributes": attributes}


def _migrate_landscape(landscape: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return the marginal price model with the distribution `landscape`."""
    if landscape is None:
        return None
    state = {"residual": landscape, "regression": None, "update_count": 0}
    return _encode_object("price_model", state)


def _migrate_seen_rows(row_keys: np.ndarray) -> dict[str, Any] | None:
    """Decode `row_keys`: 4 × request + 2 × click + position, or NaN without a request."""
    row_keys = row_keys[~np.isnan(row_keys)]
    if not len(row_keys):
        return None
    state = {
        "request_ids": _encode_inline_array(row_keys // 4),
        "is_click": _encode_inline_array(row_keys % 4 > 2),
        "content_hashes": None,
    }
    return _encode_object("seen_rows", state)


def _encode_object(tag: str, state: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "value": {"tag": tag, "state": state, "user_attributes": {}}}


def _encode_inline_array(array: np.ndarray) -> dict[str, Any]:
    return {"type": "inline_array", "value": {"dtype": array.dtype.name, "items": array.tolist()}}
