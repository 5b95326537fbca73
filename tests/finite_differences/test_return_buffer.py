import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from simmaster.config.schema import PolicyConfig
from simmaster.finite_differences.keys import FiniteDifferencesConfig
from simmaster.finite_differences.learner import FiniteDifferenceLearner
from simmaster.finite_differences.messages import UNPERTURBED, Return, Returns
from simmaster.finite_differences.return_buffer import ReturnBuffer
from simmaster.policy.actor_critic import ActorCritic
from simmaster.spaces.description import Spaces
from simmaster.spaces.leaves import ROOT
from simmaster.wire.codec import WireError

SOUND = Return(environment=0, epoch=5, tag=105, noise=1, reward=1.0, entropy=0.5, length=9, info={})


def build(**keys):
    settings = FiniteDifferencesConfig(batch_size=2, max_age=2, **keys)
    torch.manual_seed(0)
    learner = FiniteDifferenceLearner(
        ActorCritic(Spaces(spaces.Box(-9, 9, (1,)), spaces.Discrete(2)), PolicyConfig()), settings, 0
    )
    return learner, ReturnBuffer(learner, settings, experiment=7)


def message(*returns, experiment=7, moments=None, probes=None):
    return Returns(
        b"w", "run", 0, experiment, -1, [list(each) for each in returns], 9, 0.1, False, moments or {}, probes or {}
    )


@pytest.fixture
def buffer():
    _, buffer = build()
    for epoch in range(6):
        buffer.begin_epoch(epoch, 100 + epoch)
    return buffer


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (message(SOUND, experiment=8), "foreign"),
        (message(SOUND._replace(tag=1)), "foreign"),
        (message(SOUND._replace(epoch=2, tag=102)), "old"),
        (message(SOUND._replace(epoch=6, tag=106)), "future"),
        (message(SOUND._replace(reward=math.nan)), "invalid"),
        (message(SOUND._replace(entropy=-math.inf)), "invalid"),
        (message(SOUND._replace(noise=1 << 63)), "invalid"),
        (message(SOUND._replace(reward="1")), "invalid"),
        (message(SOUND[:3]), "invalid"),
    ],
)
def test_a_bad_return_is_dropped_and_counted(buffer, sent, cause):
    oldest = SOUND._replace(epoch=3, tag=103)
    for each in (message(oldest), sent):
        buffer.check(each)
        buffer.add(each)
    assert (buffer.take(0), +buffer.dropped) == (None, {cause: 1})
    buffer.add(message(SOUND))
    assert buffer.take(0).returns == [oldest, SOUND]


def test_an_update_that_takes_no_step_ages_no_return():
    learner, buffer = build()
    buffer.begin_epoch(0, 105)
    for reward in [1.0] * 5 + [2.0]:
        assert learner.epoch == 0
        buffer.add(message(SOUND._replace(epoch=0), SOUND._replace(epoch=0, noise=2, reward=reward)))
        learner.update(buffer.take(0))
    assert (learner.updates, learner.epoch) == (6, 1)


def test_much_waste_gets_one_warning(buffer, caplog):
    buffer.add(message(*[SOUND, SOUND._replace(epoch=1)] * 30))
    assert caplog.text.count("came too late") == 1


def test_an_update_takes_the_newest_and_the_rest_wait_until_they_are_too_old(buffer):
    buffer.add(message(*(SOUND._replace(noise=key) for key in (1, 2, 3, UNPERTURBED))))
    batch = buffer.take(0)
    assert ([each.noise for each in batch.returns], batch.unperturbed) == ([2, 3], [1.0])
    for epoch in (6, 7, 8):
        assert not +buffer.dropped
        buffer.begin_epoch(epoch, 100 + epoch)
    assert +buffer.dropped == {"old": 1}


@pytest.mark.parametrize(
    "fields",
    [
        {"moments": {"0.normalizer": [1, np.full(1, np.nan), np.ones(1)]}},
        {"moments": {"0.normalizer": [1, np.zeros(1), -np.ones(1)]}},
        {"moments": {"other": [1, np.zeros(1), np.ones(1)]}},
        {"probes": {ROOT: np.full((2, 1), np.nan, np.float32)}},
        {"probes": {ROOT: 5}},
    ],
)
def test_bad_statistics_or_probes_are_a_bad_message(buffer, fields):
    with pytest.raises(WireError):
        buffer.check(message(**fields))


@pytest.mark.parametrize("optimizer", ["normalized", "adam"])
def test_an_update_follows_the_better_return_merges_statistics_and_survives_a_checkpoint(optimizer):
    def update(learner, buffer):
        buffer.begin_epoch(learner.epoch, 0)
        good, bad = (SOUND._replace(epoch=learner.epoch, tag=0, noise=key, reward=-1.0 * key) for key in (1, 2))
        for rows in np.split(seen, [30]):
            moments = {"0.normalizer": [len(rows), rows.mean(0), rows.var(0)]}
            buffer.add(message(moments=moments, probes={ROOT: rows.astype(np.float32)}))
        buffer.add(message(good, bad, good._replace(noise=UNPERTURBED)))
        return learner.update(buffer.take(0))

    seen, keys = (
        np.random.default_rng(0).normal(3, 2, (150, 1)),
        {"optimizer": optimizer, "novelty": True, "zeta_size": 9},
    )
    learner, buffer = build(**keys)
    before = learner.population.theta()
    update(learner, buffer)
    towards = torch.from_numpy(learner.noise[1] - learner.noise[2])
    assert torch.cosine_similarity(learner.population.theta() - before, towards, dim=0) > 0.75
    normalizer = learner.policy.inputs[0].normalizer
    assert (normalizer.mean.item(), normalizer.variance.item()) == pytest.approx((seen.mean(), seen.var()))

    resumed, its_buffer = build(**keys)
    resumed.load_state_dict(learner.state_dict())
    torch.testing.assert_close(resumed.state_dict(), learner.state_dict())
    assert update(resumed, its_buffer)["omega"] == update(learner, buffer)["omega"] == pytest.approx(1 / 75)
    assert len(resumed.state_dict()["archive"]) == 3
