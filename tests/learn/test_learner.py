import dataclasses

import numpy as np
import pytest
import torch
from devices import DEVICES
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode

from simmaster import PPO, RunError
from simmaster.config.registry import ALGORITHMS, load
from simmaster.config.schema import PolicyConfig
from simmaster.learn.learner import Learner
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.predictor import Predictor
from simmaster.segments import Segments
from simmaster.spaces.description import Spaces
from simmaster.spaces.leaves import ROOT
from simmaster.spaces.nests import map_arrays

TIME, SEGMENTS = 8, 4
VECTORS = Spaces(spaces.Box(-5, 5, (3,)), spaces.Box(-1, 1, (2,)))
IMAGES = Spaces(spaces.Box(0, 255, (20, 20, 2), np.uint8), spaces.Discrete(4))


def build(both=VECTORS, device="cpu", name="ppo", policy_keys=None, bf16=False, kind=None, **settings):
    torch.manual_seed(0)
    both.observation.seed(0)
    policy = ActorCritic(both, PolicyConfig(**policy_keys or {}), bf16).to(device)
    keys, shipped = map(load, ALGORITHMS[name])
    learner = Learner(policy, (kind or shipped)(keys(**settings)), np.random.default_rng(0))
    return learner, Predictor(policy, np.random.default_rng(0))


def play(predictor, both=VECTORS):
    rows = TIME * SEGMENTS
    observation = {ROOT: np.stack([both.observation.sample() for _ in range(rows)])}
    prediction = predictor.predict(observation, np.zeros((rows, 0), np.float32), None)
    never = np.zeros(rows, bool)
    columns = {
        "observation": observation,
        "action": prediction.action,
        "log_prob": prediction.log_prob,
        "value": prediction.value,
        "next_value": prediction.value,
        "version": np.full(rows, predictor.version),
        "reward": np.linspace(-1, 1, rows, dtype=np.float32),
        "first": never,
        "terminated": never,
        "truncated": never,
        "valid": ~never,
        "action_mask": None,
        "info": {},
    }
    columns = map_arrays(lambda column: column.reshape(TIME, SEGMENTS, *column.shape[1:]), columns)
    return Segments(**columns, state=np.zeros((SEGMENTS, 0), np.float32))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("both", [VECTORS, IMAGES])
def test_without_lag_the_first_ratio_is_one_even_as_the_statistics_move(both, device):
    learner, predictor = build(both, device, epochs=1, lr=0.01)
    for update in range(1, 4):
        metrics = learner.update(play(predictor, both))
        assert metrics["approx_kl"] == pytest.approx(0, abs=1e-6)
        assert (metrics["clip_fraction"], metrics["policy_lag"]) == (0, 0)
        predictor.load(update, learner.acting_weights())
    stale = play(predictor, both)
    learner.update(stale)
    metrics = learner.update(stale)
    assert metrics["approx_kl"] > 1e-5
    assert metrics["policy_lag"] == 1


def test_the_predictor_changes_only_when_given_weights_and_keeps_its_own():
    learner, predictor = build(lr=0.01)
    rows = {ROOT: np.ones((1, 3), np.float32)}, np.zeros((1, 0), np.float32)
    first = predictor.value(*rows)
    learner.update(play(predictor))
    assert predictor.value(*rows) == first
    published = learner.policy.estimate_value(*map_arrays(torch.from_numpy, rows)).item()
    weights = learner.acting_weights()
    learner.policy.value_head.bias.data += 100
    assert predictor.value(*rows) == first
    predictor.load(1, weights)
    assert predictor.value(*rows) == pytest.approx(published)
    assert published != first


@pytest.mark.parametrize("name", ["ppo", "impala", "ba3c"])
def test_padding_changes_nothing(name):
    def weights(junk):
        learner, predictor = build(name=name, minibatch_size=10)
        segments = play(predictor)
        valid = np.arange(TIME)[:, None] < [8, 1, 3, 8]
        for column in (segments.reward, segments.value, segments.log_prob, segments.observation[ROOT]):
            column[~valid] = junk
        learner.update(dataclasses.replace(segments, valid=valid))
        assert learner.steps == 20
        return learner.state_dict()

    torch.testing.assert_close(weights(0), weights(1000), rtol=0, atol=0)


def test_ppos_loss_is_its_formula():
    learner, predictor = build(epochs=1, gamma=0, normalize_returns=False)
    segments = play(predictor)
    ratio = np.where(np.arange(SEGMENTS) % 2, 2.0, 0.5)
    advantage = segments.reward - segments.value
    standard = (advantage - advantage.mean()) / advantage.std()
    metrics = learner.update(dataclasses.replace(segments, log_prob=np.float32(segments.log_prob - np.log(ratio))))
    surrogate = np.minimum(ratio * standard, np.clip(ratio, 0.8, 1.2) * standard)
    assert metrics["policy_loss"] == pytest.approx(-surrogate.mean(), rel=1e-4)
    assert metrics["value_loss"] == pytest.approx((advantage**2).mean(), rel=1e-4)
    assert metrics["entropy"] == pytest.approx(np.log(2 * np.pi * np.e))
    assert metrics["clip_fraction"] == 1


@pytest.mark.parametrize(("name", "ratio", "weight"), [("ba3c", 3, 3), ("ba3c", 50, 10), ("impala", 3, 1)])
def test_the_actor_critics_losses_are_their_formulas(name, ratio, weight):
    learner, predictor = build(name=name, gamma=0.5, normalize_returns=False)
    segments = play(predictor)
    next_value = np.concatenate([segments.value[1:], np.ones((1, SEGMENTS), np.float32)])
    old = np.float32(segments.log_prob - np.log(ratio))
    metrics = learner.update(dataclasses.replace(segments, log_prob=old, next_value=next_value))
    # With every ratio clipped to 1, V-trace's targets are the n-step returns too.
    returns = np.array([sum(0.5**k * r for k, r in enumerate([*segments.reward[t:], 1])) for t in range(TIME)])
    advantage = returns - segments.value
    assert metrics["policy_loss"] == pytest.approx(-(weight * segments.log_prob * advantage).mean(), rel=1e-3)
    assert metrics["value_loss"] == pytest.approx((advantage**2).mean(), rel=1e-4)


@pytest.mark.parametrize("both", [VECTORS, IMAGES])
def test_a_users_restatement_of_ppos_loss_gives_the_same_update(both):
    class Restated(PPO):
        def loss(self, policy, batch):
            ratio = torch.exp(batch.now.log_prob - batch.log_prob)
            gain = torch.min(ratio * batch.advantage, ratio.clamp(1 - self.clip, 1 + self.clip) * batch.advantage)
            error = ((batch.now.value - batch.returns) * batch.return_scale) ** 2
            return batch.mean(-gain + self.value_coef * error - self.entropy_coef * batch.now.entropy), {}

    def update(kind):
        learner, predictor = build(both, kind=kind, lr=0.01, minibatch_size=8)
        before, metrics = learner.state_dict(), learner.update(play(predictor, both))
        assert not torch.equal(before["policy.value_head.weight"], learner.state_dict()["policy.value_head.weight"])
        return learner.state_dict(), metrics

    ours, metrics = update(PPO)
    assert metrics["clip_fraction"] > 0
    torch.testing.assert_close(update(Restated)[0], ours, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("lr", "epochs"), [(1e-5, 4), (1e-2, 4), (1e-2, 1)])
def test_the_adapted_learning_rate_brings_the_kl_near_its_target_from_either_side(lr, epochs):
    (learner, predictor), history = build(lr=lr, kl_target=0.003, epochs=epochs), []
    for update in range(1, 26):
        history.append(learner.update(play(predictor)))
        predictor.load(update, learner.acting_weights())
    assert not 0.001 < history[0]["final_kl"] < 0.009
    assert 0.001 < np.median([metrics["final_kl"] for metrics in history[-8:]]) < 0.009
    assert 1e-5 < learner.state_dict()["lr_factor"] * lr < 1e-2


def test_the_learning_rate_follows_the_rows_learned():
    learner, predictor = build(lr=[[0, 1e-3], [2 * TIME * SEGMENTS, 0]])
    assert [learner.update(play(predictor))["lr"] for _ in range(3)] == [1e-3, 5e-4, 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("normalize", "reward", "what"), [(False, 1e30, "gradient"), (True, 1e38, "returns")])
def test_an_overflow_is_refused_before_it_reaches_the_weights_or_statistics(normalize, reward, what):
    learner, predictor = build(normalize_returns=normalize)
    segments = play(predictor)
    segments.reward[:, 0] = reward
    with pytest.raises(RunError, match=f"{what} in update 1.* not finite"):
        learner.update(segments)
    assert all(tensor.isfinite().all() for tensor in learner.state_dict().values())


class Waits(TorchDispatchMode):
    """Counts the operations that would make the host wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name = function.overloadpacket.__name__
        by_mask = name == "index" and any(index is not None and index.dtype == torch.bool for index in arguments[1])
        self.count += by_mask or name in ("_local_scalar_dense", "nonzero", "masked_select", "is_nonzero")
        return function(*arguments, **options or {})


@pytest.mark.parametrize("name", ["ppo", "impala", "ba3c"])
def test_more_gradient_steps_bring_no_more_waits_for_the_device(name):
    counts = []
    for epochs in (1, 3):
        learner, predictor = build(name=name, epochs=epochs, minibatch_size=16)
        segments = play(predictor)
        segments.valid[-1, 0] = False
        with Waits() as waits:
            learner.update(segments)
        counts.append(waits.count)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("network", ["quick_cnn", "nature_cnn", "impala_resnet"])
def test_a_gradient_in_bf16_points_the_same_way(network, device):
    both, gradients = Spaces(spaces.Box(0, 255, (36, 36, 2), np.uint8), spaces.Discrete(4)), []
    segments = play(build(both, device, policy_keys={"network": network})[1], both)
    for bf16 in (False, True):
        learner, _ = build(both, device, policy_keys={"network": network}, bf16=bf16, epochs=1)
        assert learner.update(segments)["approx_kl"] == pytest.approx(0, abs=1e-5)
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in learner.policy.parameters()]))
    assert not torch.equal(*gradients)
    assert torch.cosine_similarity(*gradients, dim=0) > 0.95
