"""`Policy`: the base class of built-in and user policies, and the interface that acting, learning and export use."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from simmaster.config.schema import PolicyConfig
from simmaster.config.values import own_copy
from simmaster.errors import ConfigError, RunError, brief
from simmaster.policy.actions import ActionLayout
from simmaster.policy.choices import resolve_policy
from simmaster.policy.distributions import Distribution
from simmaster.policy.heads import build_distribution
from simmaster.policy.inputs import Inputs
from simmaster.policy.layers import (
    copy_network,
    estimate_spectral_norms,
    find_stateful_layers,
    in_training_mode,
    set_mode,
)
from simmaster.policy.normalizers import AddUp, Normalizer, rounding_floor
from simmaster.policy.tensors import Tensors, to_device, to_numpy
from simmaster.spaces.description import Spaces
from simmaster.spaces.layout import Arrays
from simmaster.spaces.leaves import by_path, choices, leaves, nest, spell, to_path
from simmaster.spaces.masks import MaskLayout
from simmaster.spaces.nests import concatenate, map_arrays

Floats = NDArray[np.float32]

_RETURN_FLOOR = partial(rounding_floor, 1e-6)  # Returns are float32.


class Step(NamedTuple):
    """The result of acting on a batch, as tensors with one row for each observation."""

    action: Tensors
    log_prob: Tensor
    value: Tensor
    state: Tensor
    """The recurrent state after the step."""


class Prediction(NamedTuple):
    """A `Step` as NumPy arrays, with the actions also in the form that the environment takes."""

    env_action: Arrays
    action: Arrays
    """The actions as sampled, before they were scaled, clipped and cast for the environment."""
    log_prob: Floats
    value: Floats
    state: Floats


class Evaluation(NamedTuple):
    """The current policy's outputs for given observations and actions. Values are in units of the return."""

    log_prob: Tensor
    entropy: Tensor
    value: Tensor
    features: Any
    """The input of the action distribution."""


class Policy(nn.Module, ABC):
    """A stochastic policy with a value function. Subclass it for `policy.class`, and define the first four methods.

    In those, observations are preprocessed to float32. They, and actions, masks and noise, are nested as their spaces
    are, and each tensor has a row for each agent. The module is always in evaluation mode, so that a loss judges the
    very function that acted.
    """

    state_size = 0
    """The numbers in one agent's recurrent state, which are all 0 when an episode begins. Set it in `setup`."""
    feature_size: int
    """The width of the features, if they are one matrix."""

    def __init__(self, spaces: Spaces, settings: PolicyConfig, bf16: bool = False) -> None:
        super().__init__()
        settings = resolve_policy(settings, spaces.observation)
        self.spaces, self.settings, self.bf16, self.mask_layout = spaces, settings, bf16, MaskLayout(spaces)
        self.observation_space, self.action_space = spaces
        self.actor_space = spaces.observation
        """The part of an observation that actions depend on."""
        self.returns = Normalizer((), _RETURN_FLOOR)
        """The running statistics of the returns. Until the learner updates them, they change no value."""
        self.inputs = Inputs(spaces.observation, settings)
        self.action_layout = ActionLayout(spaces.action, settings.encoding_version)
        self._reserved = frozenset(dir(self)) - {"state_size", "actor_space", "training"}
        self.setup(**own_copy(settings.kwargs))
        del self._reserved
        self.noise_size = self.action_layout.noise_size
        self.stateful_layers = find_stateful_layers(self)
        """The layers, such as batch normalisation, whose buffers `update_layer_statistics` changes."""
        estimate_spectral_norms(self)
        self.train()

    # What every policy defines.

    @abstractmethod
    def setup(self) -> None:
        """Create the layers, sized by `self.observation_space` and `self.action_space`. It gets `policy.kwargs`."""

    @abstractmethod
    def encode(self, observation: Any, state: Tensor) -> tuple[Any, Tensor, Tensor]:
        """Return the features, the value as [rows], and the next recurrent state as [rows, `state_size`].

        The features are whatever `sample` and `score` need: a tensor, or a dict or tuple of them. The value is learned
        in standardised units, so it should start near 0.
        """

    @abstractmethod
    def sample(self, features: Any, noise: Any, mask: Any) -> tuple[Any, Tensor]:
        """Return an action and its log-probability, [rows]. All randomness must come from `noise`.

        A discrete part's action is an index from 0. Its mask is true for each legal value, and its noise is Gumbel, a
        number for each value. A Box's action is [rows, size], where −1 to 1 spans its bounds, and its noise is standard
        normal. The noise is all zeros when the greedy action is wanted.
        """

    @abstractmethod
    def score(self, features: Any, action: Any, mask: Any) -> tuple[Tensor, Tensor]:
        """Return the log-probability of an action that `sample` gave, and the entropy, both [rows]."""

    # What a policy may call or override.

    def build_distribution(self, features: int, *keys: str | int) -> Distribution:
        """Build the usual distribution for the part of the action at `keys`. Call this in `setup`.

        It is a categorical, whose `sample` and `score` also take the part's mask, or for a Box `policy.distribution`.
        """
        if (part := self.action_layout.by_path.get(to_path(keys))) is None:
            names = ", ".join(each.name for each in self.action_layout.by_path.values())
            raise ConfigError(f"{spell('action', keys)} is not one of the action's parts, which are {names}.")
        distribution = build_distribution(features, part, self.settings)
        part.noise_size = distribution.noise_size
        return distribution

    def encode_segments(self, observation: Any, state: Tensor, first: Tensor) -> tuple[Any, Tensor]:
        """Return the features and values of whole segments, by calling `encode` for each step. Override it for speed.

        Rows are in the order of `first.flatten()`, and `first`, [time, segment], marks where an episode begins. `state`
        is from before each segment's first step.
        """
        if not self.state_size:
            return self.encode(observation, state.new_zeros(first.numel(), 0))[:2]
        steps, segments = [], len(state)
        for time, begins in enumerate(first):
            rows = map_arrays(partial(torch.narrow, dim=0, start=time * segments, length=segments), observation)
            features, value, state = self.encode(rows, state.masked_fill(begins.unsqueeze(1), 0))
            steps.append((features, value))
        features, value = concatenate(steps, torch.cat)
        return features, value

    def forward(self, observations: Any, actions: Any, action_mask: Any = None, state: Any = None) -> Evaluation:
        """Score a batch of observations and actions as the environment has them, with gradients, to train by hand.

        Each is nested as its space is, with a row for each step. `action_mask` is [rows, flags].
        """
        as_tensor = partial(torch.as_tensor, device=self.device)
        seen, taken = (map_arrays(as_tensor, each) for each in map(by_path, self.spaces, (observations, actions)))
        rows = _count_rows(self.spaces, seen, taken)
        state = torch.zeros(rows, self.state_size, device=self.device) if state is None else as_tensor(state)
        features, value, _ = self.encode(self.preprocess(seen), state)
        legal = self.legal(seen, None if action_mask is None else as_tensor(action_mask).bool())
        scores = self.score_by_path(features, legal, self.action_layout.encode(taken))
        return Evaluation(*scores, self.returns.invert(value), features)

    # The rest is simmaster's. Observations (not preprocessed) and actions are flat dicts of tensors, keyed by path in
    # their space. Masks and noise are flat rows, and values are in units of the return.

    @property
    def device(self) -> torch.device:
        return self.returns.count.device

    def step(self, observation: Tensors, state: Tensor, action_mask: Tensor | None, noise: Tensor) -> Step:
        """Sample an action for each row, as a pure function of `noise`. Zero noise gives the greedy action."""
        features, value, state = self.encode(self.preprocess(observation), state)
        action, log_prob = self.sample_by_path(features, self.legal(observation, action_mask), noise)
        return Step(action, log_prob, self.returns.invert(value), state)

    def estimate_value(self, observation: Tensors, state: Tensor) -> Tensor:
        """Estimate the return from each row's observation, without sampling an action."""
        return self.returns.invert(self.encode(self.preprocess(observation), state)[1])

    def evaluate(
        self, observation: Tensors, state: Tensor, first: Tensor, action_mask: Tensor | None, action: Tensors
    ) -> Evaluation:
        """Return log-probabilities, entropies and values for stored steps, shaped [time, segment, ...].

        `state` is each segment's initial recurrent state. It is reset where `first` marks the start of an episode.
        """
        observation, action_mask, action = map_arrays(
            lambda each: each.flatten(0, 1), (observation, action_mask, action)
        )
        features, value = self.encode_segments(self.preprocess(observation), state, first)
        scores = self.score_by_path(features, self.legal(observation, action_mask), action)
        columns = (*scores, self.returns.invert(value), features)
        return Evaluation(*map_arrays(lambda column: torch.unflatten(column, 0, first.shape), columns))

    def predict(
        self,
        observation: Arrays,
        state: Floats,
        action_mask: NDArray[np.bool_] | None,
        rng: np.random.Generator | None,
        compute: Callable[..., Any] | None = None,
    ) -> Prediction:
        """Choose actions for a batch of NumPy observations: sampled with `rng`, or greedy without one.

        `compute` may be a faster way to run `decoded_step`, from arrays to arrays.
        """
        rows = len(state)
        noise = np.zeros((rows, self.noise_size), np.float32) if rng is None else self.action_layout.noise(rng, rows)
        decoded, *step = (compute or self._compute)(observation, state, action_mask, noise)
        prediction = Prediction(self.action_layout.cast(decoded), *step)
        if self.settings.class_ is not None:
            self._check_legal(prediction, self.mask_layout.combine(action_mask, observation))
        return prediction

    def decoded_step(self, *arguments: Any) -> tuple[Any, ...]:
        """Call `step`, and return the action in the action space's units, followed by the step's fields."""
        step = self.step(*arguments)
        return self.action_layout.decode(step.action), *step

    def preprocess(self, observation: Tensors) -> Any:
        return nest(self.observation_space, iter(self.inputs(observation).values()))

    def legal(self, observation: Tensors, action_mask: Tensor | None) -> Tensor | None:
        """Return the legal actions: `action_mask` AND any mask in the observation, or None if there is no mask."""
        if not self.mask_layout.observed:
            return action_mask
        parts = [observation[path] for path in self.mask_layout.observed]
        observed = torch.cat([part.bool().reshape(part.shape[0], -1) for part in parts], 1)
        return observed if action_mask is None else observed & action_mask

    def sample_by_path(self, features: Any, legal: Tensor | None, noise: Tensor) -> tuple[Tensors, Tensor]:
        layout = self.action_layout
        mask = layout.nest(layout.split_mask(legal, noise))
        action, log_prob = self.sample(features, layout.nest(layout.split_noise(noise)), mask)
        return by_path(self.action_space, action), log_prob

    def score_by_path(self, features: Any, legal: Tensor | None, action: Tensors) -> tuple[Tensor, Tensor]:
        layout = self.action_layout
        parts = [action[path] for path in layout.by_path]
        return self.score(features, layout.nest(parts), layout.nest(layout.split_mask(legal, parts[0])))

    def observe(self, observation: Tensors, add_up: AddUp = lambda tensor: tensor) -> None:
        """Add a batch of observations to the running statistics that normalise them, if there are any."""
        self.inputs.observe(observation, add_up)

    @torch.no_grad()
    def update_layer_statistics(self, observation: Tensors) -> None:
        """Update layer statistics, such as batch norm's, from a batch. Acting and gradient steps never do."""
        rows = len(next(iter(observation.values())))
        state, noise = (torch.zeros(rows, size, device=self.device) for size in (self.state_size, self.noise_size))
        with in_training_mode(self.stateful_layers):
            self.step(observation, state, None, noise)

    def train(self, mode: bool = True) -> Self:
        set_mode(self, mode)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy_network(self, memo)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_reserved", ()):
            raise ConfigError(f"self.{name} is one of simmaster.Policy's own. Give {brief(value)} another name.")
        super().__setattr__(name, value)

    def _check_legal(self, prediction: Prediction, mask: NDArray[np.bool_] | None) -> None:
        """Stop an action that the user's `sample` should have masked. No trial could: only real masks show it."""
        if mask is not None and not self.mask_layout.allows(mask, prediction.env_action).all():
            raise RunError(
                f"policy.class: {type(self).__name__} chose an action that its mask forbids. "
                "Apply `mask` in both `sample` and `score`."
            )

    @torch.inference_mode()
    def _compute(self, *arguments: Any) -> Any:
        return to_numpy(self.decoded_step(*to_device(arguments, self.device)))

    # The built-in policy knows more of its own structure, and overrides these.

    @property
    def actor_state_size(self) -> int:
        """The number of columns in the recurrent state that `actor_step` takes."""
        return self.state_size

    def actor_step(
        self, observation: Tensors, state: Tensor, action_mask: Tensor | None, noise: Tensor
    ) -> tuple[Tensors, Tensor]:
        """Return `step`'s action and next state, from only the inputs in `actor_space`. ONNX export traces this."""
        step = self.step(observation, state, action_mask, noise)
        return step.action, step.state

    @property
    def has_untrained_value(self) -> bool:
        """Whether the value has yet to learn from a reward, so that its scale means nothing."""
        return not self.returns.count

    def zero_value(self) -> None:
        """Make the value 0 for every observation, if the policy knows how."""

    def named_parts(self) -> dict[str, nn.Module]:
        """Return the policy's main modules, under the names by which `simmaster check` lists their layers."""
        return {name: part for name, part in self.named_children() if list(part.parameters())}


def _count_rows(spaces: Spaces, observation: Tensors, action: Tensors) -> int:
    """Return a batch's number of rows, or raise a `ValueError` if its tensors do not fit the spaces or each other."""
    rows = next(iter(observation.values())).shape[:1].numel()
    for role, space, tensors in zip(spaces._fields, spaces, (observation, action), strict=True):
        for leaf in leaves(space):
            name, tensor = spell(f"{role}s", leaf.keys), tensors[leaf.path]
            if tensor.shape != (rows, *leaf.shape):
                raise ValueError(f"the {name} have shape {list(tensor.shape)}, not {[rows, *leaf.shape]}.")
            if choices(leaf.space) is not None and tensor.is_floating_point() and tensor.frac().any():
                raise ValueError(f"the {name} must be whole numbers, for {brief(leaf.space)}.")
    return rows
