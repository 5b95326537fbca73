"""Trying the user's policy, distribution or network on made-up observations, so that a mistake is named at once."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn

from simmaster.errors import ConfigError, brief, explain, name_of
from simmaster.policy.actions import ActionPart, DiscretePart
from simmaster.policy.actor_critic import TowerActor
from simmaster.policy.distributions import Categorical
from simmaster.policy.layers import has_unsaved_arrays
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors, to_device
from simmaster.spaces.leaves import by_path, choices, leaves
from simmaster.spaces.nests import map_arrays

_ROWS, _STEPS, _SEGMENTS = 11, 8, 4  # No layer is likely to have 11 outputs, so a transposed result shows.
_LOG_PROB_TOLERANCE = 5e-3


def made_up_observations(policy: Policy, rows: int) -> Tensors:
    """Return random observations that nearly any network can take, on the policy's device.

    A Box's numbers are from 0 to 1, since they may be codes with a loose upper bound. Flags are all on, since they may
    say which entries are padding.
    """
    rng, arrays = np.random.default_rng(rows), {}
    array: NDArray[Any]
    for path, _, space, shape, dtype in leaves(policy.observation_space):
        if path in policy.mask_layout.observed or isinstance(space, spaces.MultiBinary) or dtype.kind == "b":
            array = np.ones((rows, *shape))
        elif (found := choices(space)) is not None:
            array = found.start + rng.integers(found.count, size=(rows, *shape))
        else:
            assert isinstance(space, spaces.Box)
            array = rng.random((rows, *shape)) if dtype.kind == "f" else rng.integers(2, size=(rows, *shape))
            array = array.clip(space.low, space.high)
        arrays[path] = array.astype(dtype)
    observation: Tensors = to_device(arrays, policy.device)
    return observation


@torch.no_grad()
def check_shapes(policy: Policy) -> None:
    """Raise a `ConfigError` if a method of the user's policy or distribution fails, or returns the wrong shapes."""
    if policy.settings.code.keys() <= {"network"}:  # A network has had its own trial.
        return
    layout, rng = policy.action_layout, np.random.default_rng(0)
    noise, parts = to_device(layout.noise(rng, _ROWS), policy.device), list(layout.by_path.values())
    if isinstance(policy, TowerActor):
        for part, head, own in zip(parts, policy.heads, layout.split_noise(noise), strict=True):
            if not isinstance(head, Categorical):
                features = noise.new_zeros(_ROWS, policy.feature_size)
                _check_sample_and_score(_Methods(head, "distribution"), features, own, [part], lambda action: [action])
        return
    methods, state = _Methods(policy, "class"), noise.new_zeros(_ROWS, policy.state_size)
    observation = policy.preprocess(made_up_observations(policy, _ROWS))
    hint = "" if policy.state_size else " If it is recurrent, set self.state_size."
    features, value, next_state = methods.call("encode", ("features", "value", "state"), observation, state, hint=hint)
    map_arrays(
        lambda each: methods.expect("encode", "features", each, (_ROWS, *getattr(each, "shape", ())[1:])), features
    )
    methods.expect("encode", "value", value, (_ROWS,), torch.float32)
    methods.expect("encode", "state", next_state, state.shape, torch.float32, " Its width is self.state_size.")
    if isinstance(features, Tensor) and features.dim() == 2:
        policy.feature_size = features.shape[1]

    def parts_of(action: Any) -> list[Any]:
        try:
            return list(by_path(policy.action_space, action).values())
        except (LookupError, TypeError):
            nesting = layout.nest(part.sample_dtype for part in parts)
            raise methods.fault("sample", f"gave an action that is not nested as its space is: {nesting}.") from None

    mask = layout.nest(layout.split_mask(None, noise))
    _check_sample_and_score(methods, features, layout.nest(layout.split_noise(noise)), parts, parts_of, mask)


class _Methods:
    """Calls the methods of an object that the user has named under `policy:`, and words their faults."""

    def __init__(self, owner: nn.Module, key: str) -> None:
        self._owner, self._key = owner, key

    def call(self, method: str, results: Sequence[str], *arguments: Any, hint: str = "") -> Sequence[Any]:
        try:
            returned = getattr(self._owner, method)(*arguments)
        except Exception as error:
            raise self.fault(method, f"failed on {_ROWS} made-up rows.{hint}\n{explain(error)}") from error
        if not isinstance(returned, tuple | list) or len(returned) != len(results):
            found = f"{len(returned)} values" if isinstance(returned, tuple | list) else _describe(returned)
            raise self.fault(method, f"returned {found}, not ({', '.join(results)}).")
        return returned

    def expect(
        self, method: str, name: str, value: Any, shape: Sequence[int], dtype: torch.dtype | None = None, hint: str = ""
    ) -> None:
        if not isinstance(value, Tensor) or value.shape != tuple(shape) or dtype not in (None, value.dtype):
            hint = hint if isinstance(value, Tensor) and value.dim() > 1 else ""
            wanted = f"{str(dtype or 'a tensor ').removeprefix('torch.')}{list(shape)}"
            raise self.fault(method, f"gave the {name} of {_ROWS} rows as {_describe(value)}, not {wanted}.{hint}")

    def fault(self, method: str, problem: str) -> ConfigError:
        return ConfigError(f"policy.{self._key}: {type(self._owner).__name__}.{method} {problem}")


def _describe(value: Any) -> str:
    return (
        f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}" if isinstance(value, Tensor) else brief(value)
    )


def _check_sample_and_score(
    methods: _Methods,
    features: Any,
    noise: Any,
    parts: Sequence[ActionPart],
    parts_of: Callable[[Any], list[Any]],
    *mask: Any,
) -> None:
    add_up = " Sum over the action's numbers."
    action, log_prob = methods.call("sample", ("action", "log_prob"), features, noise, *mask)
    for part, given in zip(parts, parts_of(action), strict=True):
        methods.expect("sample", part.name, given, (_ROWS, *part.sample_shape), part.sample_dtype)
    methods.expect("sample", "log_prob", log_prob, (_ROWS,), torch.float32, add_up)
    names = ("log_prob", "entropy")
    for name, given in zip(names, methods.call("score", names, features, action, *mask), strict=True):
        methods.expect("score", name, given, (_ROWS,), torch.float32, add_up)


def check_learnable(policy: Policy, build_another: Callable[[], Policy]) -> None:
    """Raise a `ConfigError` if the user's code would compute one thing when acting and another when learning."""
    if not (keys := list(policy.settings.code)):
        return
    with torch.random.fork_rng(devices=[]), _blaming(policy, keys[0]) as fault:
        observation = made_up_observations(policy, _ROWS)
        _check_encoding(policy, observation, fault)
        if has_unsaved_arrays(policy):
            twin = build_another().to(policy.device)
            twin.load_state_dict(policy.state_dict())
            if not _are_close(_greedy_outputs(policy, observation), _greedy_outputs(twin, observation)):
                raise fault(
                    "holds random numbers that are neither parameters nor persistent buffers, so a checkpoint could "
                    "not bring it back. Keep them with self.register_buffer, and a list of layers in an nn.ModuleList."
                )
    if samplers := [key for key in keys if key != "network"]:
        with torch.random.fork_rng(devices=[]), _blaming(policy, samplers[0]) as fault:
            _check_explores(policy, fault)
            _check_sampling(_with_jittered_weights(policy), fault)


@contextmanager
def _blaming(policy: Policy, key: str) -> Iterator[Callable[[str], ConfigError]]:
    """Yield a function that words a fault of the code under this key of `policy:`. Any exception is its fault too."""

    def fault(problem: str) -> ConfigError:
        return ConfigError(f"policy.{key}: {name_of(policy.settings.code[key])} {problem}")

    try:
        yield fault
    except ConfigError:
        raise
    except Exception as error:
        raise fault(f"failed on made-up observations.\n{explain(error)}") from error


@torch.no_grad()
def _check_encoding(policy: Policy, observation: Tensors, fault: Callable[[str], ConfigError]) -> None:
    unlearnable = "so the loss could not reproduce the policy that acted"
    state = torch.zeros(_ROWS, policy.state_size, device=policy.device)
    if not _are_close(*(policy.encode(policy.preprocess(observation), state.clone()) for _ in range(2))):
        raise fault(
            f"gives different outputs for the same input, even in evaluation mode, {unlearnable}. "
            "Use nn.Dropout, or draw noise only if self.training."
        )
    for layer in policy.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.running_mean is None:
            raise fault(
                f"has a {type(layer).__name__} whose output depends on the other rows of its batch, {unlearnable}. "
                "Give it track_running_stats=True, or use nn.LayerNorm."
            )


@torch.no_grad()
def _check_explores(policy: Policy, fault: Callable[[str], ConfigError]) -> None:
    """Raise unless exaggerated noise changes some action."""
    rows = _STEPS * _SEGMENTS
    observation, state = made_up_observations(policy, rows), torch.zeros(rows, policy.state_size, device=policy.device)
    noise = to_device(policy.action_layout.noise(np.random.default_rng(0), rows), policy.device)
    greedy, noisy = (policy.step(observation, state.clone(), None, scale * noise).action for scale in (0, 10))
    has_choice = any(part.mask_size != math.prod(part.sample_shape) for part in policy.action_layout.by_path.values())
    if has_choice and all(torch.equal(greedy[path], noisy[path]) for path in greedy):
        raise fault("samples the same actions whatever the noise, so it would never explore. Use `noise` in `sample`.")


def _check_sampling(policy: Policy, fault: Callable[[str], ConfigError]) -> None:
    """Act for a few steps as a run would, and score those steps as a learner would, in another order."""
    layout, rng, device = policy.action_layout, np.random.default_rng(0), policy.device
    observations = made_up_observations(policy, _STEPS * _SEGMENTS)
    observations = map_arrays(lambda each: each.unflatten(0, (_STEPS, _SEGMENTS)), observations)
    first = to_device(rng.random((_STEPS, _SEGMENTS)) < 0.25, device)
    state = start = torch.zeros(_SEGMENTS, policy.state_size, device=device)
    steps = []
    with torch.no_grad():
        for time in range(_STEPS):
            observation = {path: each[time] for path, each in observations.items()}
            state, noise = state.masked_fill(first[time, :, None], 0), to_device(layout.noise(rng, _SEGMENTS), device)
            step, again = (policy.step(observation, state.clone(), None, noise.clone()) for _ in range(2))
            if not _are_close(step.action, again.action):
                raise fault(
                    "samples different actions from the same noise, so it could be neither greedy nor exported. Make "
                    "`sample` a function of its `noise`, as in mean + std * noise, or (logits + noise).argmax(-1)."
                )
            for path, part in layout.by_path.items():
                _check_range(part, step.action[path], fault)
            steps.append(step)
            state = step.state
    action = {path: torch.stack([step.action[path] for step in steps]) for path in layout.by_path}
    now = policy.evaluate(observations, start, first, None, action)
    acted = torch.stack([step.log_prob for step in steps])
    differs = ~torch.isclose(now.log_prob, acted, rtol=1e-4, atol=_LOG_PROB_TOLERANCE, equal_nan=True)
    if differs.any():
        raise fault(
            f"gives its own sample the log-probability {acted[differs][0]:.4g} when it acts, but "
            f"{now.log_prob[differs][0]:.4g} when it learns. `sample` and `score` must use the same distribution, and "
            "no row may depend on another."
        )
    if not now.log_prob.requires_grad and all(each.requires_grad for each in policy.parameters()):
        raise fault("gives a log-probability with no gradient from `score`, so it could not learn.")


def _check_range(part: ActionPart, sample: Tensor, fault: Callable[[str], ConfigError]) -> None:
    if (
        isinstance(part, DiscretePart)
        and ((sample < 0) | (sample >= to_device(part.choices.count, sample.device))).any()
    ):
        raise fault(f"sampled an {part.name} that is not an index from 0 into {brief(part.leaf.space)}.")


@torch.no_grad()
def _with_jittered_weights(policy: Policy) -> Policy:
    """Copy a policy and disturb its matrices, since an untrained one's nearly uniform output would hide a mistake."""
    twin = copy.deepcopy(policy)
    for weights in twin.parameters():
        if weights.dim() > 1 and weights.is_floating_point():
            weights.add_(torch.randn(weights.shape).to(weights), alpha=1 / max(1, math.prod(weights.shape[1:])) ** 0.5)
    return twin


@torch.no_grad()
def _greedy_outputs(policy: Policy, observation: Tensors) -> Any:
    state, noise = (torch.zeros(_ROWS, size, device=policy.device) for size in (policy.state_size, policy.noise_size))
    features, *rest = policy.encode(policy.preprocess(observation), state)
    return features, *rest, policy.sample_by_path(features, None, noise)


def _are_close(ours: Any, theirs: Any) -> bool:
    """Return whether the tensors of two nests are equal but for rounding."""
    left: list[Tensor] = []
    right: list[Tensor] = []
    map_arrays(left.append, ours)
    map_arrays(right.append, theirs)
    return all(torch.allclose(a, b, rtol=1e-3, atol=1e-6, equal_nan=True) for a, b in zip(left, right, strict=True))
