"""The dense layers of a tower, fused for a CPU.

torch sends float32 matrix products to MKL, which does not use AVX-512 on AMD processors. oneDNN,
which torch also includes, selects its kernels by instruction set and can fuse the activation.
"""

import itertools
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rtbsim.models.networks import kernels

_HAS_ONEDNN = torch.backends.mkldnn.is_available()  # False on macOS
_MIN_ONEDNN_WIDTH = 32
"""With fewer input columns, a training batch's product costs less than oneDNN's set-up."""


class HiddenLayer(NamedTuple):
    """The modules of one hidden layer, in the order in which they apply."""

    linear: nn.Linear
    activation: nn.ReLU | nn.SiLU
    normalization: nn.BatchNorm1d


def is_fusable(inputs: Tensor) -> bool:
    """Return whether the fused kernels support the device and dtype of `inputs`."""
    return _HAS_ONEDNN and inputs.is_cpu and inputs.dtype == torch.float32


def apply_training_layers(inputs: Tensor, layers: list[HiddenLayer], output: nn.Linear) -> Tensor:
    """Return the logits of `layers` and `output` in training mode, as one autograd operation.

    Updates the running statistics of each batch normalisation.
    """
    parameters = [
        parameter
        for linear, _, normalization in layers
        for parameter in (linear.weight, linear.bias, normalization.weight, normalization.bias)
    ]
    return _TrainingFunction.apply(layers, inputs, *parameters, output.weight, output.bias)


def apply_inference_layers(inputs: Tensor, layers: list[HiddenLayer], output: nn.Linear) -> Tensor:
    """Return the logits of `layers` and `output` in evaluation mode, without a gradient.

    Each batch normalisation is then an affine map, which is folded into the next linear layer.
    """
    if not output.weight.any():  # an untrained tower, which a cold start evaluates
        return output.bias.repeat(len(inputs))
    # oneDNN's ReLU maps NaN to 0. This term is NaN for a row with a non-finite input, and else 0.
    nan_marker = (0 * inputs).sum(dim=1)
    weight: Tensor = layers[0].linear.weight
    bias: Tensor = layers[0].linear.bias
    next_linears = [*(layer.linear for layer in layers[1:]), output]
    for (_, activation, normalization), linear in zip(layers, next_linears, strict=True):
        activation_name = "swish" if isinstance(activation, nn.SiLU) else "relu"
        inputs = _multiply(inputs, weight, bias, activation_name)
        mean, variance = _get_running_statistics(normalization)
        scale = normalization.weight * torch.rsqrt(variance + normalization.eps)
        weight = linear.weight * scale
        bias = torch.addmv(linear.bias, linear.weight, normalization.bias - mean * scale)
    return functional.linear(inputs, weight, bias).flatten() + nan_marker


class _LayerPass:
    """The forward pass of one hidden layer up to its batch statistics, and its backward pass."""

    def __init__(
        self,
        layer: HiddenLayer,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor,
        scale: Tensor,
        shift: Tensor,
    ) -> None:
        self._inputs = inputs
        self._weight = weight
        self._is_narrow = inputs.shape[1] < _MIN_ONEDNN_WIDTH
        self._is_swish = isinstance(layer.activation, nn.SiLU)
        self.activations = (functional.linear if self._is_narrow else _multiply)(
            inputs, weight, bias
        )
        self._values = values = self.activations.numpy()
        self._slopes = np.empty_like(values) if self._is_swish else values
        row_count, unit_count = values.shape
        self._mean, variance = np.zeros((2, unit_count), np.float32)
        kernels.apply_activation(values, self._is_swish, self._slopes, self._mean, variance)

        normalization = layer.normalization
        self._inverse_std = 1 / np.sqrt(variance + normalization.eps)
        # The layer's output is `activations * gain + offset`.
        self.gain = scale.numpy() * self._inverse_std
        self.offset = shift.numpy() - self._mean * self.gain
        running_mean, running_variance = map(Tensor.numpy, _get_running_statistics(normalization))
        bias_correction = row_count / (row_count - 1)
        kernels.update_average(running_mean, self._mean, 1.0, normalization.momentum)
        kernels.update_average(running_variance, variance, bias_correction, normalization.momentum)
        cast(Tensor, normalization.num_batches_tracked).numpy()[...] += 1

    def compute_outputs(self) -> Tensor:
        """Return the normalised activations."""
        outputs = np.empty_like(self._values)
        kernels.apply_affine(self._values, self.gain, self.offset, outputs)
        return torch.from_numpy(outputs)

    def backpropagate(self, gradient: Tensor) -> list[Tensor]:
        """Return the four parameters' gradients; overwrite `gradient` with the linear layer's."""
        vector_gradients = np.zeros((3, len(self.gain)), np.float32)
        kernels.compute_gradients(
            gradient.numpy(),
            self._values,
            self._is_swish,
            self._slopes,
            self._mean,
            self._inverse_std,
            self.gain,
            *vector_gradients,
        )
        if self._is_narrow:  # MKL is faster with the narrow operand on the left
            weight_gradient = (self._inputs.T @ gradient).T
        else:
            weight_gradient = _multiply(gradient.T, self._inputs.T)
        return [weight_gradient, *map(torch.from_numpy, vector_gradients)]

    def compute_input_gradient(self, linear_gradient: Tensor) -> Tensor:
        """Return the gradient of the inputs, given that of the linear layer's output."""
        if self._is_narrow:
            return (self._weight.T @ linear_gradient.T).T.contiguous()
        return _multiply(linear_gradient, self._weight.T)


class _TrainingFunction(torch.autograd.Function):
    """Hidden layers and the output layer, into which the last batch normalisation is folded."""

    @staticmethod
    def forward(
        context: Any, layers: list[HiddenLayer], inputs: Tensor, *parameters: Tensor
    ) -> Tensor:
        *hidden_parameters, weight, bias = parameters
        passes: list[_LayerPass] = []
        for layer, layer_parameters in zip(
            layers, itertools.batched(hidden_parameters, 4, strict=True), strict=True
        ):
            layer_inputs = passes[-1].compute_outputs() if passes else inputs
            passes.append(_LayerPass(layer, layer_inputs, *layer_parameters))
        context.passes = passes
        context.output_weight = output_weight = weight.numpy()[0]
        last = passes[-1]
        logits = torch.mv(last.activations, torch.from_numpy(output_weight * last.gain))
        logits.numpy()[:] += (output_weight * last.offset).sum() + bias.numpy()
        return logits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, logit_gradient: Tensor) -> tuple[Tensor | None, ...]:
        passes: list[_LayerPass] = context.passes
        last = passes[-1]
        bias_gradient = logit_gradient.numpy().sum(keepdims=True)
        activation_sums = (logit_gradient @ last.activations).numpy()
        weight_gradient = activation_sums * last.gain + bias_gradient * last.offset
        gradients = [torch.from_numpy(weight_gradient[None]), torch.from_numpy(bias_gradient)]
        gradient = torch.outer(logit_gradient, torch.from_numpy(context.output_weight))
        for layer_pass in reversed(passes):
            gradients[:0] = layer_pass.backpropagate(gradient)
            if layer_pass is passes[0] and not context.needs_input_grad[1]:
                return None, None, *gradients
            gradient = layer_pass.compute_input_gradient(gradient)
        return None, gradient, *gradients


def _get_running_statistics(normalization: nn.BatchNorm1d) -> tuple[Tensor, Tensor]:
    return cast(Tensor, normalization.running_mean), cast(Tensor, normalization.running_var)


def _multiply(
    left: Tensor, right: Tensor, bias: Tensor | None = None, activation: str = "none"
) -> Tensor:
    """Return `activation(left @ right.T + bias)`, by the operator that `torch.compile` emits."""
    return torch.ops.mkldnn._linear_pointwise.default(left, right, bias, activation, [], "")
