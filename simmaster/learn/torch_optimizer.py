"""`build_optimizer`, and `TorchOptimizer`: any of torch's, with parameter groups and a state that needs no pickle."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, ValidationError
from torch import Tensor, nn

from simmaster import state_codec
from simmaster.config.algorithms import GradientConfig
from simmaster.config.problems import describe
from simmaster.config.references import open_callable
from simmaster.config.section import Section
from simmaster.config.values import NonNegative, own_copy, value_at
from simmaster.errors import ConfigError, FatalError, explain_call, name_of, suggest
from simmaster.learn.optimizer import Adam, Number, Optimizer
from simmaster.policy.distributions import Distribution
from simmaster.policy.tensors import Tensors
from simmaster.policy.weights import matching

_NAMED = {"adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop", "sgd": "SGD", "muon": "Muon"}
_ADAMW_DECAY = 0.01  # As in torch.
_Beta = Annotated[NonNegative, Field(lt=1)]
_NOT_TENSORS = "not_tensors"
"""The name under which the rest of the state is saved, as bytes."""


class _AdamKwargs(Section):
    """The arguments of torch's Adam and AdamW that `optimizer.Adam` has too."""

    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    eps: NonNegative
    weight_decay: NonNegative


def build_optimizer(objective: nn.Module, settings: GradientConfig) -> Optimizer:
    """Build the optimiser that `settings` name, for a policy's and its algorithm's parameters, unless frozen."""
    trained = {name: parameter for name, parameter in objective.named_parameters() if parameter.requires_grad}
    name, kwargs = settings.optimizer, settings.optimizer_kwargs
    plain_keys = {"adam": {"betas", "eps"}, "adamw": {"betas", "eps", "weight_decay"}}.get(str(name))
    if trained and (plain_keys is None or kwargs.keys() - plain_keys or settings.parameter_groups):
        return TorchOptimizer(dict(objective.named_parameters()), settings, _hidden_weights(objective))
    defaults = {"eps": settings.adam_epsilon, "weight_decay": _ADAMW_DECAY if name == "adamw" else 0.0}
    try:
        return Adam(trained, **dict(_AdamKwargs.model_validate(defaults | kwargs if trained else defaults)))
    except ValidationError as error:
        raise ConfigError(describe(error, {}, _AdamKwargs, ("algorithm", "optimizer_kwargs"))) from None


def _hidden_weights(objective: nn.Module) -> list[str]:
    """Name the weight matrices and filters, except those of embeddings, distributions and layers with one output."""
    outer = (layer for layer in objective.modules() if isinstance(layer, Distribution | nn.Embedding))
    excluded = {parameter for layer in outer for parameter in layer.parameters()}
    named = objective.named_parameters()
    return [name for name, each in named if each.dim() > 1 and len(each) > 1 and each not in excluded]


class TorchOptimizer(Optimizer):
    """The optimiser that `settings` describe. Each step waits for a GPU, to learn whether its gradient is finite.

    Muon is only for the weight matrices that are named in `hidden`, and an AdamW trains all the others.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], settings: GradientConfig, hidden: Collection[str] = ()
    ) -> None:
        super().__init__({name: each for name, each in parameters.items() if each.requires_grad})
        self._settings, self._hidden = settings, set(hidden) if settings.optimizer == "muon" else set()
        self._group_of = _assign_groups(list(parameters), settings)
        self._tensors = {name: self._as_stepped(name, each) for name, each in self.parameters.items()}
        self._state_keys = self._try_a_step()
        self._optimizers = self._build(self._tensors)
        self._options_as_built = [copy.deepcopy(_options(group)) for group in self._groups]
        self._own_rates: dict[int, float] = {}

    def advance_to(self, steps: int, lr_factor: float) -> None:
        for index, group in enumerate(self._settings.parameter_groups):
            scheduled = value_at(self._settings.lr if group.lr is None else group.lr, steps)
            self._own_rates[index] = scheduled * lr_factor if group.adapt_lr else scheduled

    @torch.no_grad()
    def step(self, lr: Number, divisor: Tensor, skip: Tensor) -> None:
        if skip:
            return
        for name, parameter in self.parameters.items():
            gradient = parameter.grad
            self._tensors[name].grad = None if gradient is None else self._as_stepped(name, gradient.div_(divisor))
        for group in self._groups:
            group["lr"] = self._own_rates.get(self._group_of[group["param_names"][0]], lr)
        for optimizer in self._optimizers:
            optimizer.step()

    def state_dict(self) -> Tensors:
        """Return each parameter's tensors as `<parameter>.<key>`, and any other state as one tensor of bytes.

        That includes whatever the optimiser has changed in its own groups, as those that adapt their step size do.
        """
        tensors: Tensors = {}
        rest: dict[str, dict[str, Any]] = {"state": {}, "groups": {}}
        for name, state in self._states().items():
            tensors |= {f"{name}.{key}": value for key, value in state.items() if isinstance(value, Tensor)}
            rest["state"][name] = {key: value for key, value in state.items() if not isinstance(value, Tensor)}
        for group, as_built in zip(self._groups, self._options_as_built, strict=True):
            changed = {key: value for key, value in _options(group).items() if not _is_same(value, as_built.get(key))}
            rest["groups"][group["param_names"][0]] = changed
        return tensors | {_NOT_TENSORS: torch.frombuffer(bytearray(_packed(rest)), dtype=torch.uint8)}

    def load_state_dict(self, saved: Tensors) -> None:
        rest = state_codec.unpack(saved[_NOT_TENSORS].numpy().tobytes()) if _NOT_TENSORS in saved else {}
        states: dict[str, dict[str, Any]] = {name: dict(own) for name, own in rest.get("state", {}).items()}
        for full_name, tensor in saved.items():
            name, _, key = full_name.rpartition(".")
            if name in self._tensors:
                like = self._tensors[name]  # A fused step needs the state laid out as its parameter is.
                is_alike = (tensor.shape, tensor.dtype) == (like.shape, like.dtype) and like.dim() > 0
                states.setdefault(name, {})[key] = torch.empty_like(like).copy_(tensor) if is_alike else tensor.clone()
        for name, state in states.items():
            if state and (missing := self._state_keys.get(name, set()) - state.keys()):
                raise ConfigError(f"the optimiser now keeps {', '.join(sorted(missing))}, which was not saved.")
        for optimizer in self._optimizers:
            whole = optimizer.state_dict()
            for group in whole["param_groups"]:
                group.update(rest.get("groups", {}).get(group["param_names"][0], {}))
                named = zip(group["params"], group["param_names"], strict=True)
                whole["state"] |= {index: states[name] for index, name in named if states.get(name)}
            optimizer.load_state_dict(whole)

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _states(self) -> dict[str, dict[str, Any]]:
        states = {tensor: state for optimizer in self._optimizers for tensor, state in optimizer.state.items()}
        return {name: states[tensor] for name, tensor in self._tensors.items() if states.get(tensor)}

    def _as_stepped(self, name: str, tensor: Tensor) -> Tensor:
        """Return a parameter or its gradient, or for Muon a view of a convolution's as a matrix with a row a filter."""
        if name not in self._hidden or tensor.dim() == 2:
            return tensor
        width = tensor[0].numel()
        return tensor.detach().as_strided((len(tensor), width), (width, 1))

    def _try_a_step(self) -> dict[str, set[str]]:
        """Step tiny stand-ins for the parameters, to find a bad argument now. Return the keys of each one's state."""
        tensors = {name: each.new_ones([min(size, 2) for size in each.shape]) for name, each in self._tensors.items()}
        for tensor in tensors.values():
            tensor.requires_grad_().grad = torch.ones_like(tensor)
        keys: dict[str, set[str]] = {}
        for optimizer in self._build(tensors):
            try:
                optimizer.step()
            except Exception as error:
                problem = f"{type(optimizer).__name__}.step() failed. It is called with no closure, on dense gradients."
                raise ConfigError(f"algorithm.optimizer: {problem}\n{explain_call(error)}") from error
            _packed([dict(state) for state in optimizer.state.values()])
            keys |= {name: set(optimizer.state[each]) for name, each in tensors.items() if each in optimizer.state}
        return keys

    def _build(self, tensors: Tensors) -> list[torch.optim.Optimizer]:
        settings, kwargs = self._settings, self._settings.optimizer_kwargs
        epsilon = {"eps": settings.adam_epsilon}
        if settings.optimizer not in _NAMED:
            with open_callable(settings.optimizer, "algorithm.optimizer") as kind:
                return [self._construct(kind, tensors, kwargs)]
        kind = getattr(torch.optim, _NAMED[str(settings.optimizer)])
        if settings.optimizer != "muon":
            return [self._construct(kind, tensors, epsilon | kwargs if "Adam" in kind.__name__ else kwargs)]
        if not (matrices := {name: each for name, each in tensors.items() if name in self._hidden}):
            raise ConfigError(
                "algorithm.optimizer: muon is for hidden layers' weights, but none is trained. Use adamw."
            )
        # Scaling Muon's steps to the size of AdamW's lets one learning rate serve both (Liu et al. 2025).
        muon = self._construct(kind, matrices, {"adjust_lr_fn": "match_rms_adamw", **kwargs})
        others = {name: each for name, each in tensors.items() if name not in matrices}
        shared = epsilon | {"weight_decay": muon.defaults["weight_decay"]}
        return [muon, self._construct(torch.optim.AdamW, others, shared, ["weight_decay"])] if others else [muon]

    def _construct(
        self, kind: Callable[..., Any], tensors: Tensors, kwargs: Mapping[str, Any], only: Collection[str] = ()
    ) -> torch.optim.Optimizer:
        """Build one optimiser for these tensors. If `only` is given, it takes only those of a group's options."""
        groups: dict[int, dict[str, Any]] = {}
        for name, tensor in tensors.items():
            options = self._options_of(index := self._group_of[name])
            options = {key: own_copy(value) for key, value in options.items() if not only or key in only}
            group = groups.setdefault(index, {"params": [], "param_names": [], **options})
            group["params"].append(tensor)
            group["param_names"].append(name)
        make = partial(kind, lr=value_at(self._settings.lr, 0) or 1e-3)  # Some refuse the 0 that a warm-up starts at.
        try:
            optimizer = make(list(groups.values()), **own_copy(dict(kwargs)))
            for index in groups.keys() - {-1} if not only else ():  # Torch checks no option that a group has.
                make([torch.zeros(2, 2, requires_grad=True)], **own_copy({**kwargs, **self._options_of(index)}))
        except Exception as error:
            known = inspect.signature(kind).parameters
            given = [*kwargs, *(key for index in groups for key in self._options_of(index))]
            unknown = [key for key in given if key not in known and repr(key) in str(error)]
            hint = f" {suggest(unknown[0], known.keys() - {'params', 'lr'})}" if unknown else ""
            cause = f"{error}." if kind.__module__.startswith("torch.") else explain_call(error)
            if kind is torch.optim.Muon and self._settings.optimizer != "muon":
                hint = " Write `muon`, which leaves to AdamW what Muon cannot train."
            raise ConfigError(f"algorithm.optimizer: building {name_of(kind)} failed: {cause}{hint}") from error
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ConfigError(f"algorithm.optimizer: {name_of(kind)} is not a torch.optim.Optimizer.")
        return optimizer

    def _options_of(self, index: int) -> dict[str, Any]:
        return {} if index < 0 else self._settings.parameter_groups[index].model_extra or {}


def _assign_groups(names: list[str], settings: GradientConfig) -> dict[str, int]:
    """Return each parameter's index in `parameter_groups`, or −1. Patterns leave the `policy.` off a name."""
    by_short_name = {name.removeprefix("policy."): name for name in names}
    group_of = dict.fromkeys(names, -1)
    for index, group in enumerate(settings.parameter_groups):
        matched = matching(by_short_name, group.params, "algorithm.parameter_groups")
        if not (free := [by_short_name[name] for name in matched if group_of[by_short_name[name]] < 0]):
            raise ConfigError(
                f"algorithm.parameter_groups: earlier groups have taken all of {group.params}. Put it first."
            )
        group_of |= dict.fromkeys(free, index)
    return group_of


def _packed(state: object) -> bytes:
    try:
        return state_codec.pack(state)
    except FatalError as error:
        raise ConfigError(f"algorithm.optimizer: its state cannot be saved without pickle, since {error}") from None


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names", "lr")}


def _is_same(value: Any, other: Any) -> bool:
    return not isinstance(value, Tensor) and not isinstance(other, Tensor) and bool(value == other)
