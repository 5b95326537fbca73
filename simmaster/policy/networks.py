"""The shipped networks. Each maps a float batch of the given row `shape` to [rows, features]."""

import math
from typing import Annotated, TypeVar

import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.nn import functional

from simmaster.config.problems import describe
from simmaster.config.section import Section
from simmaster.config.values import Count, Kwargs, one_of
from simmaster.errors import ConfigError

_Layer = TypeVar("_Layer", nn.Linear, nn.Conv2d)
_Settings = TypeVar("_Settings", bound=Section)

# (filters, kernel, stride) for each convolution, then the dense layer's width.
_CNNS = {
    "quick_cnn": ([(32, 6, 3), (32, 3, 2)], 256),
    "nature_cnn": ([(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512),  # Mnih et al. 2015
}


class _MLPKwargs(Section):
    hidden: list[Count] = [64, 64]
    activation: Annotated[str, one_of("tanh", "relu")] = "tanh"


class _CNNKwargs(Section):
    features: Count | None = None


def build_network(name: str, shape: tuple[int, ...], kwargs: Kwargs) -> tuple[nn.Module, int]:
    """The network and its number of features."""
    if name == "mlp":
        return _mlp(shape, _validate(_MLPKwargs, kwargs))
    return _cnn(name, shape, _validate(_CNNKwargs, kwargs))


def orthogonal(layer: _Layer, gain: float = math.sqrt(2)) -> _Layer:
    """The layer, with orthogonal weights and no bias to start from (Saxe et al. 2014)."""
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class Dense(nn.Conv2d):
    """A dense layer on a feature map, kept as a convolution whose kernel covers the map.

    Neither way round does it copy a channels-last map. On the CPU the convolution runs in oneDNN,
    which on AMD processors is about twice as fast as the matrix product in MKL.
    """

    def forward(self, input: Tensor) -> Tensor:
        """[rows, channels, height, width] to [rows, features]."""
        if input.is_cpu:
            return super().forward(input).flatten(1)
        return functional.linear(_flatten_channels_last(input), _flatten_channels_last(self.weight), self.bias)


def _flatten_channels_last(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1).flatten(1)


class _Rows(nn.Module):
    """Flattens rows of any shape, scalars too."""

    def forward(self, input: Tensor) -> Tensor:
        return input if input.dim() == 2 else input.reshape(len(input), -1)


def _mlp(shape: tuple[int, ...], settings: _MLPKwargs) -> tuple[nn.Module, int]:
    layers: list[nn.Module] = [_Rows()]
    width = math.prod(shape)
    for size in settings.hidden:
        layers += [orthogonal(nn.Linear(width, size)), nn.Tanh() if settings.activation == "tanh" else nn.ReLU()]
        width = size
    return nn.Sequential(*layers), width


def _cnn(name: str, shape: tuple[int, ...], settings: _CNNKwargs) -> tuple[nn.Module, int]:
    convolutions, features = _CNNS[name]
    features = settings.features or features
    channels, height, width = shape
    layers: list[nn.Module] = []
    for filters, kernel, stride in convolutions:
        if min(height, width) < kernel:
            raise ConfigError(
                f"policy.network: images of {shape[1]}×{shape[2]} pixels are too small for {name}. "
                "Use auto, or check policy.image_layout."
            )
        layers += [orthogonal(nn.Conv2d(channels, filters, kernel, stride)), nn.ReLU(inplace=True)]
        channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
    layers += [orthogonal(Dense(channels, features, (height, width))), nn.ReLU()]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last), features  # type: ignore[call-overload]


def _validate(section: type[_Settings], kwargs: Kwargs) -> _Settings:
    try:
        return section.model_validate(kwargs)
    except ValidationError as error:
        raise ConfigError(describe(error, {}, section, ("policy", "network_kwargs"))) from None
