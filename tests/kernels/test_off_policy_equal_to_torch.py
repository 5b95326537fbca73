"""The fused updates of SAC and DQN give what their definitions in torch give."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from replayed import learner_for, random_steps

from simmaster.learn.replayed import fused

VECTOR, BOX = spaces.Box(-2, 2, (5,)), spaces.Box(-1, 3, (3,))
NESTED = spaces.Dict(seen=VECTOR, secret=spaces.Discrete(3))
SAC = {"algorithm.name": "sac", "policy.network_kwargs.hidden": [12, 9], "policy.critics.hidden": [11, 7]}
DQN = {"algorithm.name": "dqn", "policy.network_kwargs.hidden": [12, 9]}
CASES = {
    "xqc": (VECTOR, BOX, SAC),
    "plain": (VECTOR, BOX, SAC | {"algorithm.variant": "plain", "algorithm.n_step": 3}),
    "batch norm alone": (VECTOR, BOX, SAC | {"policy.critics.atoms": 1, "algorithm.prioritized": True}),
    "three with atoms": (VECTOR, BOX, SAC | {"policy.critics.normalization": "layer", "policy.critics.count": 3}),
    "critic only": (NESTED, BOX, SAC | {"policy.critic_only": ["secret"], "algorithm.entropy_per_dimension": None}),
    "dqn": (NESTED, spaces.Discrete(4), DQN | {"algorithm.max_grad_norm": 0.1}),
    "plain dqn": (
        VECTOR,
        spaces.Discrete(3),
        DQN | {"policy.network_kwargs.layer_norm": False, "algorithm.optimizer": "adamw"},
    ),
}


def trained(observed, acted, settings, is_fused):
    quick = {"algorithm.minibatch_size": 24, "algorithm.lr": 3e-3, "algorithm.adam_epsilon": 1e-3}
    with learner_for(observed, acted, quick | settings | {"algorithm.target_tau": 0.3}, is_fused) as learner:
        learner.store(random_steps(learner.policy, 200, np.random.default_rng(0), isinstance(acted, spaces.Discrete)))
        metrics = [learner.make_updates(4) for _ in range(2)]
        return learner.path, metrics, learner.state_dict()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_weights_statistics_priorities_and_metrics_agree_after_some_updates(case):
    (path, metrics, state), (fused_path, fused_metrics, fused_state) = (trained(*case, each) for each in (False, True))
    assert (path, fused_path) == ("torch", "kernels")
    for ours, theirs in zip(fused_metrics, metrics, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    state |= {name: torch.zeros_like(fused_state[name]) for name in fused_state.keys() - state.keys()}  # Never stepped.
    torch.testing.assert_close(fused_state, state, rtol=2e-3, atol=2e-5)


def test_a_second_core_changes_no_bit(monkeypatch):
    alone = trained(*CASES["xqc"], True)[2]
    monkeypatch.setattr(fused, "_WORTH_A_THREAD", 0)
    monkeypatch.setattr("simmaster.launch.ranks.usable_cores", lambda: 2)
    torch.testing.assert_close(trained(*CASES["xqc"], True)[2], alone, rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        {"policy.network_kwargs.activation": "tanh"},
        {"algorithm.optimizer": "sgd"},
        {"policy.freeze": "heads"},
        {"algorithm.max_grad_norm": 1},
    ],
    ids=str,
)
def test_what_the_kernels_lack_is_left_to_torch(change):
    assert trained(VECTOR, BOX, SAC | change, True)[0] == "torch"
