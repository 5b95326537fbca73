"""Encoders: the built-in networks, or the user's, wrapped to map preprocessed observations to a feature vector."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import torch
from gymnasium import spaces
from pydantic import AfterValidator, BeforeValidator, ValidationError
from torch import Tensor, nn

from simmaster.config.problems import describe
from simmaster.config.references import open_callable
from simmaster.config.schema import PolicyConfig
from simmaster.config.section import Section
from simmaster.config.values import Count, Kwargs, own_copy
from simmaster.errors import ConfigError, brief, explain, explain_call, name_of, suggest
from simmaster.policy.choices import images_in, is_shipped, kind_of, shares_network
from simmaster.policy.layers import in_evaluation_mode
from simmaster.policy.networks import ACTIVATIONS, FEATURES, cnn, mlp, smallest_side
from simmaster.policy.tensors import Tensors
from simmaster.spaces.leaves import leaves, nest

Shapes = Mapping[str, tuple[int, ...]]
_KEY = "policy.network"
_TRIAL_ROWS = 5
_MOST_LAYERS = 256


class Encoder(nn.Module):
    """Turns an observation's prepared [rows, ...] tensors into [rows, `features`]."""

    features: int

    @property
    def plain_mlp(self) -> nn.Sequential | None:
        """The MLP, if the encoder is only that: dense layers with tanh, ReLU or ELU, on flat inputs."""
        return None


def build_encoder(
    space: spaces.Space[Any], shapes: Shapes, settings: PolicyConfig, is_critics: bool = False
) -> Encoder:
    """Build the encoder that `settings.network` names for `space`. `shapes` gives each preprocessed input's shape."""
    whole, shapes = len(shapes) == len(leaves(space)), {leaf.path: shapes[leaf.path] for leaf in leaves(space)}
    if is_shipped(settings):
        return _ShippedEncoder(space, shapes, settings, whole, is_critics)
    with open_callable(settings.network, _KEY) as make:
        return UserEncoder(space, shapes, make, settings.network_kwargs)


def _not_too_deep(hidden: list[int]) -> list[int]:
    if len(hidden) > _MOST_LAYERS:
        raise ValueError(f"has {len(hidden):,} layers, but may have {_MOST_LAYERS} at most")
    return hidden


def _activation(value: Any) -> str:
    """Accept an activation's name as torch's class has it, or as its function has it."""
    if (key := str(value).rpartition(".")[2].replace("_", "").lower()) not in ACTIVATIONS:
        raise ValueError(f"cannot be {brief(value)}. {suggest(key, ACTIVATIONS)}")
    return key


_Activation = Annotated[str, BeforeValidator(_activation)]


class _MLPKwargs(Section):
    hidden: Annotated[list[Count], AfterValidator(_not_too_deep)] = [64, 64]
    critic_hidden: Annotated[list[Count], AfterValidator(_not_too_deep)] | None = None
    activation: _Activation = "tanh"
    layer_norm: bool = False


class _CNNKwargs(_MLPKwargs):
    features: Count | None = None
    cnn_activation: _Activation = "relu"


class _ShippedEncoder(Encoder):
    """A CNN for each image that is large enough, one MLP for all the rest, and a layer that joins them.

    If `whole` is true, `space` is the entire observation, and a setting that applies to no part of it is an error.
    """

    def __init__(
        self, space: spaces.Space[Any], shapes: Shapes, settings: PolicyConfig, whole: bool, is_critics: bool
    ) -> None:
        super().__init__()
        name = str(settings.network)
        kwargs = _validate(_MLPKwargs if name == "mlp" else _CNNKwargs, settings.network_kwargs)
        if kwargs.critic_hidden is not None and (kind_of(settings) != "actor_critic" or shares_network(settings)):
            raise ConfigError(
                f"{_KEY}_kwargs.critic_hidden is for a value network of its own, as with policy.share_network=false. "
                "SAC's Q-functions take policy.critics.hidden."
            )
        hidden = kwargs.critic_hidden if is_critics and kwargs.critic_hidden is not None else kwargs.hidden
        found = images_in(space, settings)
        images = {path: image for path, image in found.items() if name != "mlp" and image.side >= smallest_side(name)}
        if whole and name != "mlp" and not found:
            raise ConfigError(f"{_KEY}: {name} needs images, but the observations are {space}. Use mlp or auto.")
        if whole and name != "mlp" and not images:
            height, width, *_ = max(found.values())
            raise ConfigError(
                f"{_KEY}: images of {height}×{width} pixels are too small for {name}. "
                "Use auto or impala_resnet, or check policy.image_layout."
            )
        self._images = list(images)
        self._vectors = {path: math.prod(shape) for path, shape in shapes.items() if path not in images}
        if (
            whole
            and not self._vectors
            and (unused := kwargs.model_fields_set & {"hidden", "critic_hidden", "activation"})
        ):
            hint = " A CNN's is cnn_activation." if (key := min(unused)) == "activation" else ""
            raise ConfigError(f"{_KEY}_kwargs.{key} is for an MLP, but {name} sees only images here.{hint}")
        width = getattr(kwargs, "features", None) or FEATURES.get(name, 0)
        activation, norm = getattr(kwargs, "cnn_activation", "relu"), kwargs.layer_norm
        self.cnns = nn.ModuleList(cnn(name, image, width, activation, norm) for image in images.values())
        sizes = [width] * len(images)
        if self._vectors:
            self.mlp = mlp(numbers := sum(self._vectors.values()), hidden, kwargs.activation, norm)
            sizes.append([numbers, *hidden][-1])
        self.join = mlp(sum(sizes), [width], activation, norm) if len(sizes) > 1 else None
        self._is_plain_mlp = not images and not norm and kwargs.activation in ("tanh", "relu", "elu")
        self.features = sizes[0]

    @property
    def plain_mlp(self) -> nn.Sequential | None:
        return self.mlp if self._is_plain_mlp else None

    def forward(self, inputs: Tensors) -> Tensor:
        parts = [network(inputs[path]) for path, network in zip(self._images, self.cnns, strict=True)]
        if self._vectors:
            vectors = [inputs[path].reshape(-1, n) for path, n in self._vectors.items()]
            parts.append(self.mlp(vectors[0] if len(vectors) == 1 else torch.cat(vectors, 1)))
        features: Tensor = parts[0] if self.join is None else self.join(torch.cat(parts, 1))
        return features


class UserEncoder(Encoder):
    """Wraps the user's module, passing it batches nested like the space. A trial call finds its output size."""

    def __init__(self, space: spaces.Space[Any], shapes: Shapes, make: Callable[..., Any], kwargs: Kwargs) -> None:
        super().__init__()
        self._space, self._paths, name = space, list(shapes), name_of(make)
        try:
            self.module = make(space, **own_copy(kwargs))
        except Exception as error:
            raise ConfigError(
                f"{_KEY}: {name}(observation_space, **network_kwargs) failed for {space}.\n{explain_call(error)}"
            ) from error
        if not isinstance(self.module, nn.Module):
            raise ConfigError(f"{_KEY}: {name} returned {brief(self.module)}, not a torch.nn.Module.")
        trial = {path: torch.zeros(_TRIAL_ROWS, *shape) for path, shape in shapes.items()}
        given = nest(space, ([_TRIAL_ROWS, *shape] for shape in shapes.values()))
        try:
            with torch.no_grad(), in_evaluation_mode(self.module):
                output = self(trial)
        except Exception as error:
            hint = " An image's axes are in the environment's order." if max(map(len, shapes.values())) > 2 else ""
            problem = f"{_KEY}: {name} failed on float32 batches of shape {given}, rows first.{hint}"
            raise ConfigError(f"{problem}\n{explain(error)}") from error
        if not isinstance(output, Tensor) or output.dim() != 2 or len(output) != _TRIAL_ROWS:
            found = f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise ConfigError(
                f"{_KEY}: for {_TRIAL_ROWS} rows, {name} gave {found}, not a tensor of [{_TRIAL_ROWS}, features]."
            )
        self.features = output.shape[1]

    def forward(self, inputs: Tensors) -> Any:
        output = self.module(nest(self._space, (inputs[path] for path in self._paths)))
        return output.float() if isinstance(output, Tensor) else output


def _validate(section: type[_MLPKwargs], kwargs: Kwargs) -> _MLPKwargs:
    try:
        return section.model_validate(kwargs)
    except ValidationError as error:
        raise ConfigError(describe(error, {}, section, ("policy", "network_kwargs"))) from None
