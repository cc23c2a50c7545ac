"""Adamax (Kingma and Ba, 2015, algorithm 2), with a compiled update on a CPU."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from rtbsim.models.networks.inputs import EMBEDDING_SUFFIX
from rtbsim.models.networks.kernels import MEAN_DECAY, update_adamax

MAX_EMBEDDING_LEARNING_RATE = 0.003
"""At a higher rate, embeddings overfit single clicks."""


class Optimizer(Protocol):
    """Updates the parameters of one network."""

    def minimize_loss(self, loss: Tensor, rate_factor: float = 1.0) -> None:
        """Take one step down the gradient of `loss`, at `rate_factor` times the learning rate."""


def create_optimizer(network: nn.Module, learning_rate: float) -> Optimizer:
    """Return Adamax for `network`, with the learning rate of its embeddings capped."""
    embedding_rate = min(learning_rate, MAX_EMBEDDING_LEARNING_RATE)
    rates: dict[Tensor, float] = {
        parameter: embedding_rate if name.endswith(EMBEDDING_SUFFIX) else learning_rate
        for name, parameter in network.named_parameters()
        if parameter.requires_grad and parameter.numel()
    }
    is_compilable = all(
        parameter.is_cpu and parameter.dtype == torch.float32 for parameter in rates
    )
    return CompiledAdamax(rates) if is_compilable else TorchAdamax(rates)


class TorchAdamax:
    """`torch.optim.Adamax`, for any device. `rates` is the learning rate of each parameter."""

    def __init__(self, rates: dict[Tensor, float]) -> None:
        self._rates = sorted(set(rates.values()))
        groups = [
            {"params": [parameter for parameter in rates if rates[parameter] == rate]}
            for rate in self._rates
        ]
        self._optimizer = torch.optim.Adamax(groups, foreach=True)

    def minimize_loss(self, loss: Tensor, rate_factor: float = 1.0) -> None:
        """Take one step down the gradient of `loss`, at `rate_factor` times the learning rate."""
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate_factor * rate
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()


class _ParameterState:
    def __init__(self, parameter: Tensor, rate: float) -> None:
        self.parameter = parameter
        self.rate = rate
        self.step_count = 0
        self.mean = np.zeros(parameter.numel(), np.float32)
        self.norm = np.zeros(parameter.numel(), np.float32)

    def get_values(self) -> np.ndarray:
        """Return a flat view of the parameter. A module may replace its `data` in any step."""
        parameter = self.parameter
        if not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()
        return parameter.detach().numpy().reshape(-1)


class CompiledAdamax:
    """The update of `TorchAdamax` in one pass over each parameter."""

    def __init__(self, rates: dict[Tensor, float]) -> None:
        self._states = [_ParameterState(parameter, rate) for parameter, rate in rates.items()]

    def minimize_loss(self, loss: Tensor, rate_factor: float = 1.0) -> None:
        """Take one step down the gradient of `loss`, at `rate_factor` times the learning rate."""
        for state in self._states:
            state.parameter.grad = None
        loss.backward()
        for state in self._states:
            if (gradient := state.parameter.grad) is not None:
                state.step_count += 1
                step_size = rate_factor * state.rate / (1 - MEAN_DECAY**state.step_count)
                update_adamax(
                    state.get_values(), state.mean, state.norm, gradient.numpy().ravel(), step_size
                )
