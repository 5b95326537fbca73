"""Encoders: the built-in networks, or the user's, wrapped to map preprocessed observations to a feature vector."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Self

import torch
from gymnasium import spaces
from pydantic import AfterValidator, ValidationError
from torch import Tensor, nn

from simmaster.config.problems import describe
from simmaster.config.references import open_callable
from simmaster.config.schema import PolicyConfig
from simmaster.config.section import Section
from simmaster.config.values import Count, Kwargs, one_of, own_copy
from simmaster.errors import ConfigError, brief, explain, explain_call, name_of
from simmaster.policy.choices import images_in, is_shipped
from simmaster.policy.layers import estimate_spectral_norms, find_stateful_layers, has_unsaved_arrays
from simmaster.policy.networks import FEATURES, cnn, mlp, smallest_side
from simmaster.policy.tensors import Tensors
from simmaster.spaces.leaves import leaves, nest

Shapes = Mapping[str, tuple[int, ...]]
_KEY = "policy.network"
_TRIAL_ROWS = 5
_MOST_LAYERS = 256


class Encoder(nn.Module):
    """Turns an observation's prepared [rows, ...] tensors into [rows, `features`]."""

    features: int
    stateful_layers: Sequence[nn.Module] = ()
    """The layers that may update their buffers when they are called in training mode."""

    def check_learnable(self) -> None:
        """Raise a `ConfigError` if the encoder would give different outputs when acting and when learning."""

    @property
    def plain_mlp(self) -> nn.Sequential | None:
        """The MLP, if all that the encoder does is apply one to its inputs, flattened and joined."""
        return None


def build_encoder(space: spaces.Space[Any], shapes: Shapes, settings: PolicyConfig) -> Encoder:
    """Build the encoder that `settings.network` names for `space`. `shapes` gives each preprocessed input's shape."""
    whole, shapes = len(shapes) == len(leaves(space)), {leaf.path: shapes[leaf.path] for leaf in leaves(space)}
    if is_shipped(settings):
        return _ShippedEncoder(space, shapes, settings, whole)
    with open_callable(settings.network, _KEY) as make:
        return _UserEncoder(space, shapes, make, settings.network_kwargs)


def _not_too_deep(hidden: list[int]) -> list[int]:
    if len(hidden) > _MOST_LAYERS:
        raise ValueError(f"has {len(hidden):,} layers, but may have {_MOST_LAYERS} at most")
    return hidden


class _MLPKwargs(Section):
    hidden: Annotated[list[Count], AfterValidator(_not_too_deep)] = [64, 64]
    activation: Annotated[str, one_of("tanh", "relu")] = "tanh"


class _CNNKwargs(_MLPKwargs):
    features: Count | None = None


class _ShippedEncoder(Encoder):
    """A CNN for each image that is large enough, one MLP for all the rest, and a layer that joins them.

    If `whole` is true, `space` is the entire observation, and a setting that applies to no part of it is an error.
    """

    def __init__(self, space: spaces.Space[Any], shapes: Shapes, settings: PolicyConfig, whole: bool) -> None:
        super().__init__()
        name = str(settings.network)
        kwargs = _validate(_MLPKwargs if name == "mlp" else _CNNKwargs, settings.network_kwargs)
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
        if whole and not self._vectors and (unused := kwargs.model_fields_set & _MLPKwargs.model_fields.keys()):
            raise ConfigError(f"{_KEY}_kwargs.{unused.pop()} is for an MLP, but {name} sees only images here.")
        width = getattr(kwargs, "features", None) or FEATURES.get(name, 0)
        self.cnns = nn.ModuleList(cnn(name, image, width) for image in images.values())
        sizes = [width] * len(images)
        if self._vectors:
            self.mlp = mlp(numbers := sum(self._vectors.values()), kwargs.hidden, kwargs.activation)
            sizes.append([numbers, *kwargs.hidden][-1])
        self.join = mlp(sum(sizes), [width], "relu") if len(sizes) > 1 else None
        self.features = sizes[0]

    @property
    def plain_mlp(self) -> nn.Sequential | None:
        return None if self._images else self.mlp

    def forward(self, inputs: Tensors) -> Tensor:
        parts = [network(inputs[path]) for path, network in zip(self._images, self.cnns, strict=True)]
        if self._vectors:
            vectors = [inputs[path].reshape(-1, n) for path, n in self._vectors.items()]
            parts.append(self.mlp(vectors[0] if len(vectors) == 1 else torch.cat(vectors, 1)))
        features: Tensor = parts[0] if self.join is None else self.join(torch.cat(parts, 1))
        return features


class _UserEncoder(Encoder):
    """Wraps the user's module, passing it batches nested like the space. A trial call finds its output size.

    The module stays in evaluation mode, so that a loss sees the very function that acted.
    """

    def __init__(self, space: spaces.Space[Any], shapes: Shapes, make: Callable[..., Any], kwargs: Kwargs) -> None:
        super().__init__()
        self._space, self._paths = space, list(shapes)
        self._name = name = name_of(make)

        def build() -> Any:
            return make(space, **own_copy(kwargs))

        try:
            self.module = build()
        except Exception as error:
            raise ConfigError(
                f"{_KEY}: {name}(observation_space, **network_kwargs) failed for {space}.\n{explain_call(error)}"
            ) from error
        if not isinstance(self.module, nn.Module):
            raise ConfigError(f"{_KEY}: {name} returned {brief(self.module)}, not a torch.nn.Module.")
        trial = {path: torch.zeros(_TRIAL_ROWS, *shape) for path, shape in shapes.items()}
        given = nest(space, ([_TRIAL_ROWS, *shape] for shape in shapes.values()))
        self.stateful_layers = find_stateful_layers(self.module)
        estimate_spectral_norms(self.module)
        self.train()
        try:
            with torch.no_grad():
                output, again = (self(copy.deepcopy(trial)) for _ in range(2))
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
        self._is_repeatable = torch.allclose(output, again, rtol=1e-3, atol=1e-6, equal_nan=True)
        self._is_reloadable = not has_unsaved_arrays(self.module) or self._is_like(build, trial)

    def check_learnable(self) -> None:
        problem = f"{_KEY}: the loss could not reproduce the policy that acted, since {self._name}"
        if not self._is_repeatable:
            raise ConfigError(
                f"{problem} gives different outputs for the same input, even in evaluation mode. "
                "Use nn.Dropout, or draw noise only if self.training."
            )
        if not self._is_reloadable:
            raise ConfigError(
                f"{_KEY}: {self._name} holds random numbers that are neither parameters nor persistent buffers, so a "
                "checkpoint could not bring it back. Keep them with self.register_buffer."
            )
        for layer in self.module.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.running_mean is None:
                raise ConfigError(
                    f"{problem} has a {type(layer).__name__} whose output depends on the other rows of its batch. "
                    "Give it track_running_stats=True, or use nn.LayerNorm."
                )

    @torch.no_grad()
    def _is_like(self, build: Callable[[], nn.Module], trial: Tensors) -> bool:
        """Return whether a newly built module gives the same outputs once it has loaded this one's `state_dict`."""
        with torch.random.fork_rng(devices=[]):
            twin = build().eval()
            twin.load_state_dict(self.module.state_dict())
            inputs = [torch.rand_like(trial[path]) for path in self._paths]
            ours, theirs = (each(nest(self._space, map(torch.clone, inputs))) for each in (self.module, twin))
        return torch.allclose(ours, theirs, rtol=1e-3, atol=1e-6, equal_nan=True)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.module.eval()
        for layer in self.module.modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN can differentiate these only in training mode.
                layer.training, layer.dropout = mode, 0.0
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the encoder, detaching computed tensors such as `spectral_norm`'s weight, which torch will not copy."""
        for layer in self.modules():
            for value in vars(layer).values():
                if isinstance(value, Tensor) and not value.is_leaf:
                    memo[id(value)] = value.detach().clone()
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def forward(self, inputs: Tensors) -> Any:
        output = self.module(nest(self._space, (inputs[path] for path in self._paths)))
        return output.float() if isinstance(output, Tensor) else output


def _validate(section: type[_MLPKwargs], kwargs: Kwargs) -> _MLPKwargs:
    try:
        return section.model_validate(kwargs)
    except ValidationError as error:
        raise ConfigError(describe(error, {}, section, ("policy", "network_kwargs"))) from None
