"""`as_published=True` against the training that Emori et al. (AdKDD 2024) state."""

import copy

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy

from rtbsim import models
from rtbsim.errors import InputError
from rtbsim.models.networks import emori, published
from rtbsim.models.networks.inputs import FlatInputLayer
from tests.models.test_networks import NETWORK_CLASSES, SMALL_LOG, TEST_LOG, draw_auctions

NUMERIC_LOG = SMALL_LOG[:400].select(
    "x0", "x1", "bid", "won", "click", "position", weight=1.0 + pl.col("time") % 3
)


def train_reference(network, is_product, step_count):
    """Train by the paper's formulas on all of `NUMERIC_LOG`, with torch's layers and optimizer.

    Returns the click loss of each step per unit of impression weight.
    """
    won = torch.tensor(NUMERIC_LOG["won"].to_numpy())
    click = torch.tensor(NUMERIC_LOG["click"].fill_null(0).to_numpy()).double()
    weight = torch.tensor(NUMERIC_LOG["weight"].to_numpy())
    position = torch.tensor(NUMERIC_LOG["position"].to_numpy())
    position[~won] = position[won] @ weight[won] / weight[won].sum()
    x = torch.tensor(NUMERIC_LOG.select("x0", "x1").to_numpy())
    x = (x - x[won].mean(0)) / x[won].std(0, correction=0)
    bid = torch.tensor(NUMERIC_LOG["bid"].to_numpy())
    bid = (bid - bid.mean()) / bid.std(correction=0)
    network = network.double().train()
    tower = nn.Sequential(*network.tower, nn.Sigmoid())
    optimizer = torch.optim.Adamax(network.parameters(), lr=0.001)
    losses = []
    for _ in range(step_count):
        win_loss = 0
        inputs = x
        if hasattr(network, "first_stage"):
            first_stage = nn.Sequential(*network.first_stage.tower, nn.Sigmoid())
            pimp = first_stage(torch.column_stack([x, bid]))
            win_loss = binary_cross_entropy(pimp, won.double(), weight, reduction="sum")
            inputs = torch.column_stack([x, pimp])
        if is_product:
            probability = pimp * position * tower(x)
            click_loss = binary_cross_entropy(probability, click, weight, reduction="sum")
        else:
            probability = position[won] * tower(inputs[won])
            click_loss = binary_cross_entropy(probability, click[won], weight[won], reduction="sum")
        optimizer.zero_grad()
        (click_loss + win_loss).backward()
        optimizer.step()
        losses.append(click_loss.item() / weight[won].sum().item())
    return losses


@pytest.mark.parametrize("model_class", NETWORK_CLASSES)
def test_full_batch_training_matches_the_papers_formulas(model_class, monkeypatch):
    initial_networks = []

    def record_and_train(task, schedule, rng):
        initial_networks.append(copy.deepcopy(task.network))
        return published.train_as_published(task, schedule, rng)

    monkeypatch.setattr(emori, "train_as_published", record_and_train)
    model = model_class(as_published=True, batch_size=1000, max_epochs=5).fit(NUMERIC_LOG)
    expected = train_reference(initial_networks[0], model_class is models.UBIPS, step_count=5)
    assert model.losses == pytest.approx(expected, rel=2e-3)
    assert model.offset == 0


def test_an_epoch_uses_each_row_once_at_a_low_click_rate(monkeypatch):
    log = draw_auctions(12_000, ctr=0.002).select("x0", "bid", "won", "click")
    monkeypatch.setattr(published, "MAX_BATCH_ROWS", 1000)
    batches_by_layer = {}
    forward = FlatInputLayer.forward

    def record_and_forward(layer, features):
        if layer.training and torch.is_grad_enabled():
            batches_by_layer.setdefault(layer, []).append(features.numeric[:, 0])
        return forward(layer, features)

    monkeypatch.setattr(FlatInputLayer, "forward", record_and_forward)
    model = models.IVBS(as_published=True, batch_size=2000, max_epochs=1).fit(log)
    network = model.network
    for layer, rows in [
        (network.input_layer, log.filter("won")),
        (network.first_stage.input_layer, log),
    ]:
        expected = (rows["x0"].sort().to_numpy() - model.encoder.mean) / model.encoder.scale
        assert len(batches_by_layer[layer]) == 12
        assert np.abs(np.sort(np.concatenate(batches_by_layer[layer])) - expected).max() < 1e-5


def test_training_stops_on_the_training_loss():
    rng = np.random.default_rng(0)
    noise = pl.DataFrame(rng.normal(size=(60, 8))).with_columns(click=rng.random(60) < 0.5)
    model = models.Naive(as_published=True).fit(noise)
    assert model.losses[-1] < 0.05 and len(model.losses) < model.schedule.max_epochs


def test_a_refit_starts_from_new_weights():
    model = models.Naive(as_published=True, max_epochs=3)
    first_losses = model.fit(SMALL_LOG).losses
    assert model.fit(SMALL_LOG).losses[0] > first_losses[1]


def test_a_saved_model_predicts_and_refits_alike(tmp_path):
    model = models.IVSSFS(as_published=True, max_epochs=2).fit(SMALL_LOG)
    models.save(model, tmp_path / "a.model")
    loaded = models.load(tmp_path / "a.model")
    assert np.array_equal(loaded.predict(TEST_LOG), model.predict(TEST_LOG))
    assert loaded.fit(SMALL_LOG).losses == model.fit(SMALL_LOG).losses


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("settings", "log", "message"),
    [
        ({"as_published": "yes"}, SMALL_LOG, "as_published must be True or False"),
        ({"hold_back": 0.2}, SMALL_LOG, "hold_back=0.2 has no effect"),
        ({"learning_rate": 1e30}, SMALL_LOG, "not finite at learning_rate"),
        ({}, SMALL_LOG.filter(click=1)[:1], "at least 2 impressions"),
    ],
)
def test_invalid_input_is_refused(settings, log, message):
    with pytest.raises(InputError, match=message):
        models.IVBS(**{"as_published": True} | settings).fit(log)
