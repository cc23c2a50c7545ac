"""A user's own torch module as a pCTR model."""

import copy
import inspect
from collections.abc import Callable
from typing import Unpack

from torch import Tensor, nn

from rtbsim._core.validation import validate_integer
from rtbsim.errors import InputError
from rtbsim.models.encoding import Encoder
from rtbsim.models.networks.base import BaseNetworkModel, CommonSettings
from rtbsim.models.networks.inputs import (
    FieldInputLayer,
    FlatInputLayer,
    NetworkInput,
    list_field_names,
)
from rtbsim.models.networks.training import ClickNetwork
from rtbsim.models.objectives import (
    DEFAULT_LANDSCAPE,
    DEFAULT_MAX_NOISE,
    Loss,
    Objective,
    resolve_objective,
    validate_landscape,
    validate_max_noise,
    validate_value,
)
from rtbsim.models.price_model import LandscapeType

MAX_FIELD_EMBEDDING_SIZE = 1024


class Network(BaseNetworkModel):
    """A user's torch module, which maps a tensor of features to one logit a row.

    A copy, `trained_module`, is trained. The pCTR is σ(logit + `offset`), where `offset` is fitted
    to the base rate.

    module: a `torch.nn.Module`, or a function that creates one from the shape of an input row. By
        default the input is rows × width, and the call is `module(width)`. The width is the number
        of numeric features, plus 16 if there are categories or tags.
    objective: "CE", "SE", "EU", "RR" or a function `loss(pctr, rows)`. All but CE start from a CE
        fit.
    field_embedding_size: if set, each feature has its own embedding of this size. The input is then
        rows × fields × size, in the order of `field_names`, and the call is
        `module(field_count, size)`.
    value, landscape, max_noise: as in `Linear`.
    learning_rate, settings: the parameters of `BaseNetworkModel`.
    """

    def __init__(
        self,
        module: nn.Module | Callable[..., nn.Module],
        objective: str | Objective | Loss = "CE",
        *,
        field_embedding_size: int | None = None,
        value: float | None = None,
        landscape: LandscapeType = DEFAULT_LANDSCAPE,
        max_noise: float | None = DEFAULT_MAX_NOISE,
        learning_rate: float = 0.01,
        **settings: Unpack[CommonSettings],
    ) -> None:
        if not callable(module):
            raise InputError(
                f"module must be a torch module or a function that creates one, not {module!r}"
            )
        if field_embedding_size is not None:
            field_embedding_size = validate_integer(
                "field_embedding_size", field_embedding_size, 1, MAX_FIELD_EMBEDDING_SIZE
            )
        super().__init__(learning_rate=learning_rate, **settings)
        self.module = module
        self.field_embedding_size = field_embedding_size
        self.objective = resolve_objective(objective)
        self.value = validate_value(value, self.objective)
        self.landscape = validate_landscape(landscape, self.objective)
        self.max_noise = validate_max_noise(max_noise, self.objective)

    @property
    def trained_module(self) -> nn.Module:
        """The trained copy of `module`."""
        return self.network.tower

    @property
    def field_names(self) -> list[str]:
        """The features in the order of the module's input: numeric ones, then the others."""
        if self.encoder is None:
            raise InputError(f"{self!r} has no field_names until it is fitted")
        return list_field_names(self.encoder)

    def _build_network(self, encoder: Encoder) -> ClickNetwork:
        size = self.field_embedding_size
        input_layer = FlatInputLayer(encoder) if size is None else FieldInputLayer(encoder, size)
        tower = self._create_module(input_layer.row_shape)
        if isinstance(tower, nn.Sequential) and len(tower) and isinstance(tower[-1], nn.Sigmoid):
            raise InputError("the module must return a logit: remove its last layer, the Sigmoid")
        if not any(weight.requires_grad for weight in tower.parameters()):
            raise InputError("the module has no parameters to train")
        return _ValidatingNetwork(input_layer, copy.deepcopy(tower))

    def _create_module(self, row_shape: tuple[int, ...]) -> nn.Module:
        if isinstance(self.module, nn.Module):
            return self.module
        call = _format_call(row_shape)
        try:
            inspect.signature(self.module).bind(*row_shape)
        except TypeError as error:
            raise InputError(
                f"with field_embedding_size={self.field_embedding_size}, module must accept the "
                f"call {call}: {error}"
            ) from error
        module = self.module(*row_shape)
        if not isinstance(module, nn.Module):
            raise InputError(f"{call} must return a torch module, not {module!r:.60}")
        return module


def _format_call(row_shape: tuple[int, ...]) -> str:
    return "module(width)" if len(row_shape) == 1 else "module(field_count, embedding_size)"


class _ValidatingNetwork(ClickNetwork):
    def forward(self, features: NetworkInput) -> Tensor:
        """Return the logits of the user's module, raising `InputError` for a wrong shape."""
        inputs = self.input_layer(features)
        try:
            logit = self.tower(inputs)
        except RuntimeError as error:
            row_shape = self.input_layer.row_shape
            dimensions = " × ".join(map(str, row_shape))
            raise InputError(
                f"the module failed on {len(inputs)} rows of width {dimensions} ({error}); pass a "
                f"function {_format_call(row_shape)} that creates it for that input"
            ) from error
        if not isinstance(logit, Tensor) or logit.shape not in ((len(inputs),), (len(inputs), 1)):
            actual = tuple(logit.shape) if isinstance(logit, Tensor) else type(logit).__name__
            raise InputError(f"the module must return one logit a row, not {actual}")
        return logit.reshape(-1)
