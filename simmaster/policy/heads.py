"""Building the distribution that a config names for a part of an action, and `Heads`, which has one for every part."""

import inspect
from collections.abc import Iterable
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from simmaster.config.references import open_callable
from simmaster.config.schema import POLICY_CODE_KEYS, PolicyConfig
from simmaster.config.values import is_reference, own_copy
from simmaster.errors import ConfigError, brief, explain_call, name_of, suggest
from simmaster.policy.actions import ActionPart, BoxPart, DiscretePart, is_discrete
from simmaster.policy.distributions import (
    Beta,
    Categorical,
    Deterministic,
    Distribution,
    Gaussian,
    SquashedGaussian,
    StateDependentGaussian,
)
from simmaster.policy.tensors import Tensors
from simmaster.spaces.description import Spaces

_Module = TypeVar("_Module", bound=nn.Module)
_ON_POLICY: dict[object, type[Distribution]] = {
    "auto": Gaussian,
    "gaussian": Gaussian,
    "squashed_gaussian": SquashedGaussian,
    "beta": Beta,
}
_OFF_POLICY: dict[object, type[Distribution]] = {
    "auto": StateDependentGaussian,
    "squashed_gaussian": StateDependentGaussian,
    "deterministic": Deterministic,
}


def build_distribution(features: int, part: ActionPart, settings: PolicyConfig) -> Distribution:
    """Build a categorical for a discrete part, or `settings.distribution` for a Box."""
    if isinstance(part, DiscretePart):
        return Categorical(features, part.choices)
    assert isinstance(part, BoxPart)
    known = _OFF_POLICY if settings.kind == "actor_and_q" else _ON_POLICY
    if (shipped := known.get(settings.distribution)) is None and not is_reference(settings.distribution):
        raise ConfigError(
            f"policy.distribution: this algorithm cannot train {settings.distribution}. "
            f"Use {', '.join(map(str, known))} or one of your own."
        )
    if shipped in (SquashedGaussian, Beta) and not part.is_bounded:
        raise ConfigError(
            f"policy.distribution: {settings.distribution} needs finite bounds, but the {part.name} is "
            f"{brief(part.leaf.space)}. Bound the space, or use gaussian."
        )
    if shipped is not None:
        return shipped(features, part.size, settings.log_std_init)
    arguments = features, part.size, settings.log_std_init, own_copy(settings.distribution_kwargs)
    return build_subclass(Distribution, settings, "distribution", *arguments)  # type: ignore[type-abstract]


def check_has_box(settings: PolicyConfig, spaces: Iterable[Spaces]) -> None:
    """Raise a `ConfigError` if the settings choose a distribution for Box actions, and none of these spaces has one."""
    if (unused := settings.chosen("distribution", "log_std_init")) and all(is_discrete(each.action) for each in spaces):
        raise ConfigError(
            f"policy.{unused[0]} is for Box actions. To change how discrete ones are drawn, use policy.class."
        )


def build_subclass(base: type[_Module], settings: PolicyConfig, key: str, *arguments: Any) -> _Module:
    """Import and construct the user's subclass of `base` that this key of `policy:` names, or raise a `ConfigError`."""
    with open_callable(settings.code[key], f"policy.{key}") as kind:
        subject, kwargs_key = f"policy.{key}: {name_of(kind)}", POLICY_CODE_KEYS[key]
        if not (isinstance(kind, type) and issubclass(kind, base)):
            raise ConfigError(f"{subject} is not a subclass of simmaster.{base.__name__}.")
        if missing := [getattr(base, name) for name in sorted(getattr(kind, "__abstractmethods__", ()))]:
            methods = (f"{each.__name__}({', '.join(inspect.signature(each).parameters)})" for each in missing)
            raise ConfigError(f"{subject} must define {' and '.join(methods)}.")
        try:
            return kind(*arguments)
        except Exception as error:
            known = inspect.signature(kind.setup).parameters.keys() - {"self"}  # type: ignore[attr-defined]
            problem = f"{subject}.setup(**policy.{kwargs_key}) failed."
            if unknown := [each for each in getattr(settings, kwargs_key).keys() - known if repr(each) in str(error)]:
                raise ConfigError(
                    f"{problem} It takes no {unknown[0]!r}. {suggest(unknown[0], known)}".strip()
                ) from None
            hint = " It needs no __init__: layers go in setup." if "__init__" in vars(kind) else ""
            raise ConfigError(f"{problem}{hint}\n{explain_call(error)}") from error


class Heads(nn.ModuleList):
    """An independent distribution for each part of an action. Noise, masks and actions are dicts by path."""

    def __init__(self, by_path: dict[str, Distribution]) -> None:
        super().__init__(by_path.values())
        self.by_path = by_path

    def sample(self, features: Tensor, noise: Tensors, mask: Tensors) -> tuple[Tensors, Tensor]:
        action, log_probs = {}, []
        for path, head in self.by_path.items():
            action[path], log_prob = head.sample(features, noise[path], *_if_masked(head, mask[path]))
            log_probs.append(log_prob)
        return action, reduce(torch.add, log_probs)

    def score(self, features: Tensor, action: Tensors, mask: Tensors) -> tuple[Tensor, Tensor]:
        scores = [
            head.score(features, action[path], *_if_masked(head, mask[path])) for path, head in self.by_path.items()
        ]
        log_probs, entropies = zip(*scores, strict=True)
        return reduce(torch.add, log_probs), reduce(torch.add, entropies)

    def describe(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return two tensors: all the discrete parts' probabilities, and all the Boxes' centres and spreads."""
        discrete, continuous = [features[:, :0]], [features[:, :0]]
        for head in self.by_path.values():
            (discrete if isinstance(head, Categorical) else continuous).append(head.describe(features))
        return torch.cat(discrete, 1), torch.cat(continuous, 1)


def _if_masked(head: Distribution, mask: Tensor) -> list[Tensor]:
    return [mask] if isinstance(head, Categorical) else []
