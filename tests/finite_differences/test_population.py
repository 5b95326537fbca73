import numpy as np
import pytest
import torch
from gymnasium import spaces

from simmaster import ConfigError
from simmaster.config.schema import PolicyConfig
from simmaster.finite_differences.keys import FiniteDifferencesConfig
from simmaster.finite_differences.learner import FiniteDifferenceLearner
from simmaster.finite_differences.novelty import Archive, distances
from simmaster.finite_differences.population import Population, Strategies
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.tensors import to_device
from simmaster.spaces.description import Spaces
from simmaster.spaces.layout import Layout
from simmaster.spaces.leaves import ROOT

VECTOR, FRAMES = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (36, 36, 2), np.uint8)
NESTED = spaces.Dict(x=VECTOR, room=spaces.Discrete(3), picture=spaces.Box(0, 255, (2, 16, 16), np.uint8))
THREE = spaces.Discrete(3)


@pytest.mark.parametrize(
    ("observation", "action", "keys"),
    [
        (VECTOR, THREE, {}),
        (VECTOR, VECTOR, {"recurrent": "gru"}),
        (NESTED, spaces.Tuple([spaces.MultiDiscrete([2, 3]), VECTOR]), {"recurrent": "lstm"}),
        (FRAMES, THREE, {"network": "nature_cnn"}),
        (FRAMES, THREE, {"network": "impala_resnet"}),
        (VECTOR, THREE, {"network": lambda space: torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4))}),
    ],
)
def test_one_batched_pass_acts_as_each_perturbed_policy_would_alone(observation, action, keys):
    torch.manual_seed(0)
    population, rng = (
        Population(policy := ActorCritic(Spaces(observation, action), PolicyConfig(**keys))),
        np.random.default_rng(0),
    )
    thetas, layout = population.theta() + 0.1 * torch.randn(3, population.size), Layout(observation, "")
    seen = layout.blanks(3)
    for row in range(3):
        layout.write(seen, row, observation.sample())
    seen, noise = to_device((seen, policy.action_layout.noise(rng, 3)), policy.device)
    state, mask = (
        torch.rand(3, population.state_size),
        torch.tensor([[True, False, True]] * 3) if action is THREE else None,
    )
    actions, _, states = population.act(population.split(thetas), seen, state, mask, noise)
    assert population.strategies(thetas, policy.inputs(seen), 2).probabilities.shape[:2] == (3, 3)
    for row in range(3):
        population.assign(thetas[row])
        whole_state = torch.nn.functional.pad(state, (0, policy.state_size - population.state_size))
        alone = policy.step(seen, whole_state, mask, noise)
        expected = {path: each[row] for path, each in alone.action.items()}, alone.state[row, : population.state_size]
        torch.testing.assert_close(
            ({p: each[row] for p, each in actions.items()}, states[row]), expected, atol=1e-3, rtol=1e-3
        )


def test_a_network_that_cannot_be_batched_is_refused_by_name():
    class Branching(torch.nn.Linear):
        def forward(self, rows):
            return super().forward(rows if rows.sum() > 0 else -rows)

    policy = ActorCritic(Spaces(VECTOR, THREE), PolicyConfig(network=lambda space: Branching(3, 4)))
    with pytest.raises(ConfigError, match=r"policy\.network: .*vmap"):
        FiniteDifferenceLearner(policy, FiniteDifferencesConfig(), 0)


def test_both_distances_are_means_over_the_probes():
    nothing = torch.zeros(2, 2, 0)
    choices = Strategies(torch.tensor([[[1.0, 0], [0.5, 0.5]], [[0, 1], [0.5, 0.5]]]), nothing)
    gaussians = Strategies(nothing, torch.tensor([[[0.0, 1], [0, 1]], [[3, 1], [0, 3]]]))
    assert distances(choices, choices).tolist() == [[0, 1], [1, 0]]
    assert distances(gaussians, gaussians)[0].tolist() == pytest.approx([0, (9 + 4) / 2])


def test_a_full_archive_takes_only_what_is_more_novel_than_its_closest_pair():
    policy = ActorCritic(Spaces(VECTOR, spaces.Box(-1, 1, (1,))), PolicyConfig())
    population = Population(policy)

    def with_mean(mean):
        policy.heads[0].mean.bias.data.fill_(mean)
        return population.theta()

    archive = Archive(population, 3)
    archive.probe_with({ROOT: torch.zeros(4, 3)})
    for mean, kept in [
        (1, [0, 1]),
        (10, [0, 1, 10]),
        (10.5, [0, 1, 10]),
        (5, [0, 5, 10]),
        (7, [0, 5, 10]),
        (-6, [-6, 5, 10]),
    ]:
        archive.offer(with_mean(mean))
        assert sorted(population.split(archive.thetas)["heads.0.mean.bias"].flatten().tolist()) == kept
    assert archive.novelty(torch.stack([with_mean(5), with_mean(2)])).tolist() == pytest.approx([0, 9])
