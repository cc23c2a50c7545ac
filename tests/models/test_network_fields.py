"""`Network` with an embedding for each field."""

import numpy as np
import polars as pl
import pytest
import torch
from scipy.special import expit
from torch import nn

import rtbsim as rtb
from rtbsim import models
from rtbsim.errors import InputError
from rtbsim.models.networks.inputs import EMBEDDING_GAIN, NetworkInput


class FactorizationMachine(nn.Module):
    def __init__(self, field_count, size):
        super().__init__()
        self.linear = nn.Linear(field_count * size, 1)

    def forward(self, fields):
        pairs = (fields.sum(1).square() - fields.square().sum(1)).sum(1, keepdim=True) / 2
        return self.linear(fields.flatten(1)) + pairs


class DeepFM(FactorizationMachine):
    def __init__(self, field_count, size):
        super().__init__(field_count, size)
        self.deep = nn.Sequential(nn.Linear(field_count * size, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, fields):
        return super().forward(fields) + self.deep(fields.flatten(1))


def draw_interactions(row_count, seed):
    """The logit has a site × city and a number × tag term, and no feature has a main effect."""
    rng = np.random.default_rng(seed)
    site, city = rng.integers(6, size=(2, row_count))
    x = rng.normal(size=row_count)
    has_tag = rng.random(row_count) < 0.5
    true_ctr = expit(-1.5 + (-1.0) ** (site + city) + x * (has_tag - 0.5) * 1.5)
    columns = {
        "site": site.astype(str),
        "x": x,
        "tags": [["cars", "sport"] if flag else ["cars"] for flag in has_tag],
        "city": city.astype(str),
        "click": rng.random(row_count) < true_ctr,
    }
    return pl.DataFrame(columns), true_ctr


LOG, _ = draw_interactions(8000, seed=0)
TEST_LOG, TRUE_CTR = draw_interactions(2000, seed=1)


def create_model(module=DeepFM, **settings):
    return models.Network(module, field_embedding_size=4, **settings)


@pytest.fixture(scope="module")
def deep_fm():
    return create_model().fit(LOG)


def compute_explained_variance(model):
    return 1 - np.mean((model.predict(TEST_LOG) - TRUE_CTR) ** 2) / TRUE_CTR.var()


def test_deep_fm_learns_interactions_that_ce_cannot(deep_fm):
    assert compute_explained_variance(models.CE().fit(LOG)) < 0.05
    assert compute_explained_variance(deep_fm) > 0.9


def test_dot_products_of_fields_learn_the_interactions_without_a_hidden_layer():
    assert compute_explained_variance(create_model(FactorizationMachine).fit(LOG)) > 0.9


def test_each_field_holds_its_own_embedding(deep_fm):
    assert deep_fm.field_names == ["x", "site", "tags", "city"]
    layer = deep_fm.network.input_layer
    labels = [
        (name, label) for name, values in deep_fm.encoder.categories.items() for label in values
    ]
    table = dict(zip(labels, EMBEDDING_GAIN * layer.embedding.detach().numpy(), strict=True))
    rows = {
        "city": ["5", "0", "unseen", "unseen"],
        "tags": [["sport", "cars"], [], ["unseen", "sport"], None],
        "site": ["2", "unseen", "0", None],
        "x": [1.5, None, -1.0, 0.0],
    }
    expected = np.zeros((4, 4, 4))
    for index, row in enumerate(pl.DataFrame(rows).iter_rows(named=True)):
        if row["x"] is not None:
            standardized = (row["x"] - LOG["x"].mean()) / LOG["x"].std(ddof=0)
            expected[index, 0] = standardized * layer.numeric_vectors.detach().numpy()[0]
        expected[index, 1] = table.get(("site", row["site"]), 0)
        expected[index, 2] = sum(table.get(("tags", tag), 0) for tag in row["tags"] or [])
        expected[index, 3] = table.get(("city", row["city"]), 0)
    features = NetworkInput.from_log(pl.DataFrame(rows), deep_fm.encoder)
    order = np.array([3, 0, 2, 1, 3])
    with torch.no_grad():
        assert layer(features[order]).numpy() == pytest.approx(expected[order], abs=1e-6)


@pytest.mark.parametrize(
    ("features", "field_count"),
    [(["x"], 1), (["site", "tags"], 2), (["x", pl.row_index("id").cast(pl.String)], 2)],
    ids=["numeric only", "categorical only", "rare categories only"],
)
def test_every_feature_is_a_field(features, field_count):
    log = LOG[:1000].select(*features, "click")
    model = create_model(max_epochs=1).fit(log)
    assert model.trained_module.linear.in_features == 4 * field_count
    assert model.predict(log).mean() == pytest.approx(log["click"].mean(), rel=0.2)
    assert model.predict(log[:0]).shape == (0,)


def test_a_saved_model_predicts_and_refits_alike(tmp_path):
    model = create_model(max_epochs=2).fit(LOG[:2000])
    models.save(model, tmp_path / "a.model")
    loaded = models.load(tmp_path / "a.model", module=DeepFM)
    assert np.array_equal(loaded.predict(TEST_LOG), model.predict(TEST_LOG))
    refitted, expected = (item.fit(LOG[:3000]).predict(TEST_LOG) for item in (loaded, model))
    assert np.array_equal(refitted, expected)
    with pytest.raises(InputError, match="does not fit the learnt weights"):
        models.load(tmp_path / "a.model", module=FactorizationMachine)


def test_a_refit_keeps_the_embeddings_when_a_category_is_added():
    model = create_model(learning_rate=1e-12, max_epochs=1).fit(LOG[:2000])
    before = model.network.input_layer(NetworkInput.from_log(TEST_LOG, model.encoder))
    model.fit(pl.concat([LOG[:2000], LOG[2000:2100].with_columns(site=pl.lit("00"))]))
    after = model.network.input_layer(NetworkInput.from_log(TEST_LOG, model.encoder))
    assert "00" in model.encoder.categories["site"]
    torch.testing.assert_close(after[:, 1:], before[:, 1:])


def test_a_market_trains_a_model_with_fields():
    traffic = rtb.SyntheticTraffic(6000, ctr=0.1, features=3, outside=None)
    bidder = rtb.Bidder("a", create_model(max_epochs=2, prior=0.1), retrain_every="8h")
    result = rtb.Market(traffic, [bidder]).run()
    assert result.models["a"].field_names[:3] == ["x0", "x1", "x2"]
    summary = result.summary.row(0, named=True)
    assert summary["predicted_clicks"] == pytest.approx(summary["clicks"], rel=0.2)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: models.Network(DeepFM, field_embedding_size=0), "field_embedding_size"),
        (lambda: models.Network(DeepFM).fit(LOG), r"field_embedding_size=None.*module\(width\)"),
        (lambda: create_model(lambda width: nn.Linear(width, 1)).fit(LOG), "field_count"),
        (lambda: create_model(DeepFM(3, 4)).fit(LOG), "width 4 × 4"),
        (lambda: create_model(nn.Linear(4, 1)).fit(LOG), "one logit a row"),
        (lambda: create_model().field_names, "until it is fitted"),
    ],
)
def test_invalid_input_is_refused(action, message):
    with pytest.raises(InputError, match=message):
        action()
