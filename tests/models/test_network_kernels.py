"""The networks' fused CPU code against torch's own layers and optimizer."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rtbsim import models
from rtbsim.models.networks import dense, optimizer
from rtbsim.models.networks.layers import build_tower
from rtbsim.models.networks.optimizer import CompiledAdamax, TorchAdamax, create_optimizer
from rtbsim.models.networks.training import isolate_torch_state
from tests.models.test_networks import SMALL_LOG, TEST_LOG

HIDDEN_SIZES = (70, 256, 33)


@pytest.fixture(autouse=True)
def seed_torch():
    with isolate_torch_state(0, torch.device("cpu")):
        yield


def create_towers(width, has_attention, hidden_sizes):
    """Return a tower with random parameters, and torch's own layers in float64 with the same."""
    tower = build_tower(width, hidden_sizes, has_attention)
    with torch.no_grad():
        for parameter in tower.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return tower, nn.Sequential(*copy.deepcopy(tower)).double()


def assert_matches(actual, expected):
    tolerance = 1e-4 * max(1.0, float(expected.detach().abs().max()))
    assert_close(actual, expected, rtol=0, atol=tolerance, check_dtype=False)


@pytest.mark.parametrize("has_attention", [False, True])
@pytest.mark.parametrize(
    ("row_count", "width", "hidden_sizes"),
    # The large batch has no ReLU: among its many inputs, one would change sign with the precision.
    [(2, 1, HIDDEN_SIZES), (37, 9, HIDDEN_SIZES), (300, 50, HIDDEN_SIZES), (5000, 9, (128,))],
)
def test_training_matches_torch_layers(row_count, width, hidden_sizes, has_attention):
    tower, reference = create_towers(width, has_attention, hidden_sizes)
    inputs = torch.randn(row_count, width, requires_grad=True)
    output_gradient = torch.randn(row_count)
    logits = tower(inputs)
    expected_logits = reference(inputs.double())
    assert_matches(logits, expected_logits)
    gradients = torch.autograd.grad(logits, [inputs, *tower.parameters()], output_gradient)
    expected_gradients = torch.autograd.grad(
        expected_logits, [inputs, *reference.parameters()], output_gradient.double()
    )
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert_matches(actual, expected)
    for actual, expected in zip(tower.buffers(), reference.buffers(), strict=True):
        assert_matches(actual, expected)


@pytest.mark.parametrize("has_attention", [False, True])
@pytest.mark.parametrize("is_output_zero", [False, True])
def test_inference_matches_torch_layers(has_attention, is_output_zero):
    tower, reference = create_towers(9, has_attention, HIDDEN_SIZES)
    inputs = 3 + 2 * torch.randn(500, 9)
    with torch.no_grad():
        for _ in range(20):
            tower(inputs)
        if is_output_zero:
            tower[-2].weight.zero_()
        reference.load_state_dict(tower.state_dict())
        assert_matches(tower.eval()(inputs), reference.eval()(inputs.double()))


def test_compiled_adamax_matches_torch_adamax():
    initial_values = [torch.randn(shape) for shape in [(40, 7), (7,), ()]]
    targets = [torch.randn(50, *values.shape) for values in initial_values]
    results = []
    for optimizer_class in (CompiledAdamax, TorchAdamax):
        parameters = [nn.Parameter(values.clone()) for values in initial_values]
        adamax = optimizer_class(dict(zip(parameters, [0.1, 0.003, 0.1], strict=True)))
        for step in range(50):
            errors = [
                parameter - target[step]
                for parameter, target in zip(parameters, targets, strict=True)
            ]
            used_errors = errors if step % 3 else errors[:2]  # the last has no gradient
            loss = sum(error.square().sum() for error in used_errors)
            adamax.minimize_loss(loss, rate_factor=1 - step / 50)
        results.append(parameters)
    assert_close(*results)


def test_a_noncontiguous_parameter_is_updated():
    module = nn.Linear(3, 4)
    module.weight = nn.Parameter(torch.ones(3, 4).T)
    create_optimizer(module, 0.25).minimize_loss(module.weight.sum())
    assert_close(module.weight, torch.full((4, 3), 0.75))


def test_a_parameter_whose_data_is_replaced_is_updated():
    module = nn.Linear(3, 4)
    adamax = create_optimizer(module, 0.25)
    module.weight.data = torch.ones(4, 3)  # as a max-norm constraint does in each forward pass
    adamax.minimize_loss(module.weight.sum())
    assert_close(module.weight, torch.full((4, 3), 0.75))


@pytest.mark.parametrize("as_published", [False, True])
@pytest.mark.parametrize("name", ["IVSSFS", "UBIPS"])
def test_a_fit_matches_one_with_torch_layers_and_optimizer(name, as_published, monkeypatch):
    def fit_and_predict():
        model = getattr(models, name)(as_published=as_published, max_epochs=1, batch_size=64)
        return model.fit(SMALL_LOG).predict(TEST_LOG)

    actual = fit_and_predict()
    monkeypatch.setattr(dense, "_HAS_ONEDNN", False)
    monkeypatch.setattr(optimizer, "CompiledAdamax", TorchAdamax)
    expected = fit_and_predict()
    assert 0 < np.abs(actual - expected).mean() < 0.05 * expected.std()
