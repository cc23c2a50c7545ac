"""A network's optimiser settings. They need no torch, so the file schema can import them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """The learning rate, batch size and early-stopping limits of a fit."""

    learning_rate: float
    batch_size: int
    max_epochs: int
    patience: int
