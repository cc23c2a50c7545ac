"""The architectures of Emori et al., "Leveraging Instrumental Variables in Online Advertising
Auctions" (AdKDD 2024), sections 3 and 4.4."""

import itertools
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from rtbsim.models.networks.dense import (
    HiddenLayer,
    apply_inference_layers,
    apply_training_layers,
    is_fusable,
)


class Attention(nn.Module):
    """(K, g), where g = softmax(swish(W(query ⊙ K) + b)) ⊙ K. The query is K's last column."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scores = nn.Linear(width, width)

    def forward(self, keys: Tensor) -> Tensor:
        """Return `keys` followed by their attention-weighted copy."""
        attention_weights = torch.softmax(functional.silu(self.scores(keys[:, -1:] * keys)), dim=1)
        return torch.cat([keys, attention_weights * keys], dim=1)


class Tower(nn.Sequential):
    """The layers of `build_tower`, which run fused on a CPU and one by one elsewhere."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Return one logit for each row of `inputs`."""
        is_inference = not (self.training or torch.is_grad_enabled())
        if not (is_fusable(inputs) and (self.training or is_inference)):
            return super().forward(inputs)
        *modules, output, _flatten = self
        if isinstance(modules[0], Attention):
            inputs = modules.pop(0)(inputs)
        layers = list(map(HiddenLayer._make, itertools.batched(modules, 3, strict=True)))
        apply_layers = apply_inference_layers if is_inference else apply_training_layers
        return apply_layers(inputs, layers, cast(nn.Linear, output))


def build_tower(
    width: int, hidden_sizes: Sequence[int], has_attention: bool = False, zero_output: bool = True
) -> Tower:
    """Return a swish layer, then ReLU layers, each with batch normalisation, and one logit.

    zero_output: whether the last layer starts at zero, so that an untrained network predicts the
        base rate.
    """
    layers: list[nn.Module] = []
    if has_attention:
        layers.append(Attention(width))
        width *= 2
    for depth, units in enumerate(hidden_sizes):
        activation = nn.ReLU() if depth else nn.SiLU()
        layers += [nn.Linear(width, units), activation, nn.BatchNorm1d(units, eps=1e-3)]
        width = units
    output = nn.Linear(width, 1)
    if zero_output:
        nn.init.zeros_(output.weight)
        nn.init.zeros_(output.bias)
    return Tower(*layers, output, nn.Flatten(0))
