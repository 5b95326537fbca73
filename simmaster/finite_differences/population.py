"""Running many copies of a policy's actor, each with its own weights, in one batched forward pass."""

import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.normalizers import Normalizer
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors


class Strategies(NamedTuple):
    """Each copy's action distributions on the probe states. Both are [copies, probes, numbers]."""

    probabilities: Tensor
    gaussians: Tensor
    """Means and standard deviations."""


class _Actor(nn.Module):
    """A policy's actor network and action heads: the part whose weights are perturbed."""

    def __init__(self, policy: ActorCritic) -> None:
        super().__init__()
        self.actor, self.heads = policy.actor, policy.heads
        self._sample, self._score = policy.sample_by_path, policy.score_by_path

    def forward(self, inputs: Tensors, state: Tensor, mask: Tensor | None = None, noise: Tensor | None = None) -> Any:
        features, state = self.actor(inputs, state)
        if noise is None:
            return self.heads.describe(features)
        action, _ = self._sample(features, mask, noise)
        return action, self._score(features, mask, action)[1], state


class Population:
    """Copies of a policy that differ in θ, its actor's trainable parameters, and share all else."""

    def __init__(self, policy: Policy) -> None:
        assert isinstance(policy, ActorCritic)
        self.policy, self._actor, self.state_size = policy.eval(), _Actor(policy), policy.actor.state_size
        self._parameters = {name: each for name, each in self._actor.named_parameters() if each.requires_grad}
        self._sizes = [parameter.numel() for parameter in self._parameters.values()]
        self.size = sum(self._sizes)
        self.layout = zlib.crc32(" ".join(self._parameters).encode())
        """A checksum of the names of the parameters in θ, which `policy.freeze` changes."""
        # Each layer's attributes are listed once. Torch's own tying would not restore a layer that is used twice.
        names = {parameter: name for name, parameter in self._parameters.items()}
        self._attributes = {
            attribute: names[parameter]
            for prefix, layer in self._actor.named_modules()
            for attribute, parameter in layer.named_parameters(prefix, recurse=False, remove_duplicate=False)
            if parameter in names
        }

    @torch.no_grad()
    def theta(self) -> Tensor:
        """Return a copy of the actor's trainable parameters as one flat vector, θ."""
        return torch.cat([parameter.flatten() for parameter in self._parameters.values()])

    @torch.no_grad()
    def assign(self, theta: Tensor) -> None:
        """Copy the flat vector `theta` into the actor's trainable parameters."""
        for name, weights in self.split(theta.unsqueeze(0)).items():
            self._parameters[name].copy_(weights[0])

    def shared(self) -> Tensors:
        """Return the `state_dict` entries that acting needs but that are not perturbed, such as input statistics."""
        in_theta = {name for name, each in self._actor.named_parameters(remove_duplicate=False) if each.requires_grad}
        state = self.policy.state_dict()
        return {k: state[k] for k in state if k.startswith(("inputs.", "actor.", "heads.")) and k not in in_theta}

    def normalizers(self) -> dict[str, Normalizer]:
        return {name: each for name, each in self.policy.inputs.named_modules() if isinstance(each, Normalizer)}

    def split(self, thetas: Tensor) -> Tensors:
        """Return views of flat weights, [copies, size], as named parameters of [copies, *shape]."""
        parts = zip(self._parameters.items(), torch.split(thetas, self._sizes, 1), strict=True)
        return {name: part.view(len(thetas), *parameter.shape) for (name, parameter), part in parts}

    @torch.no_grad()
    def act(
        self, weights: Tensors, observation: Tensors, state: Tensor, action_mask: Tensor | None, noise: Tensor
    ) -> tuple[Tensors, Tensor, Tensor]:
        """Run copy i on row i of the batch. Return the sampled actions, their entropies and the recurrent state."""
        inputs = {path: rows.unsqueeze(1) for path, rows in self.policy.inputs(observation).items()}
        mask = None if (legal := self.policy.legal(observation, action_mask)) is None else legal.unsqueeze(1)
        call = vmap(self._call, (0, 0, 0, None if mask is None else 0, 0))
        action, entropy, state = call(weights, inputs, state.unsqueeze(1), mask, noise.unsqueeze(1))
        return {path: rows.squeeze(1) for path, rows in action.items()}, entropy.squeeze(1), state.squeeze(1)

    @torch.no_grad()
    def strategies(self, thetas: Tensor, probes: Tensors, at_once: int) -> Strategies:
        """Return each copy's action distributions on normalised `probes`, with zero recurrent state and no mask."""
        state = thetas.new_zeros(len(next(iter(probes.values()))), self.state_size)
        return Strategies(*vmap(self._call, (0, None, None), chunk_size=at_once)(self.split(thetas), probes, state))

    def _call(self, weights: Tensors, *arguments: Any) -> Any:
        by_attribute = {attribute: weights[name] for attribute, name in self._attributes.items()}
        return functional_call(self._actor, by_attribute, arguments, tie_weights=False)


def tag_of(theta: Tensor, epoch: int) -> int:
    """Return a checksum of the weights and epoch. A resume from an older checkpoint can repeat an epoch's number."""
    return zlib.crc32(theta.cpu().numpy().data, epoch & 0xFFFFFFFF)
