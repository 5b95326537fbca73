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
    evolver = FiniteDifferenceLearner(
        ActorCritic(Spaces(spaces.Box(-9, 9, (1,)), spaces.Discrete(2)), PolicyConfig()), settings, 0
    )
    return evolver, ReturnBuffer(evolver, settings, experiment=7)


def message(*returns, experiment=7, moments=None, probes=None):
    return Returns(
        b"w", "run", 0, experiment, -1, [list(each) for each in returns], 9, 0.1, False, moments or {}, probes or {}
    )


@pytest.fixture
def intake():
    _, intake = build()
    for epoch in range(6):
        intake.begin_epoch(epoch, 100 + epoch)
    return intake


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
def test_a_bad_return_is_dropped_and_counted(intake, sent, cause):
    oldest = SOUND._replace(epoch=3, tag=103)
    for each in (message(oldest), sent):
        intake.check(each)
        intake.add(each)
    assert (intake.take(0), +intake.dropped) == (None, {cause: 1})
    intake.add(message(SOUND))
    assert intake.take(0).returns == [oldest, SOUND]


def test_an_update_that_takes_no_step_ages_no_return():
    evolver, intake = build()
    intake.begin_epoch(0, 105)
    for reward in [1.0] * 5 + [2.0]:
        assert evolver.epoch == 0
        intake.add(message(SOUND._replace(epoch=0), SOUND._replace(epoch=0, noise=2, reward=reward)))
        evolver.update(intake.take(0))
    assert (evolver.updates, evolver.epoch) == (6, 1)


def test_much_waste_gets_one_warning(intake, caplog):
    intake.add(message(*[SOUND, SOUND._replace(epoch=1)] * 30))
    assert caplog.text.count("came too late") == 1


def test_an_update_takes_the_newest_and_the_rest_wait_until_they_are_too_old(intake):
    intake.add(message(*(SOUND._replace(noise=key) for key in (1, 2, 3, UNPERTURBED))))
    harvest = intake.take(0)
    assert ([each.noise for each in harvest.returns], harvest.unperturbed) == ([2, 3], [1.0])
    for epoch in (6, 7, 8):
        assert not +intake.dropped
        intake.begin_epoch(epoch, 100 + epoch)
    assert +intake.dropped == {"old": 1}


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
def test_bad_statistics_or_probes_are_a_bad_message(intake, fields):
    with pytest.raises(WireError):
        intake.check(message(**fields))


@pytest.mark.parametrize("optimizer", ["normalized", "adam"])
def test_an_update_follows_the_better_return_merges_statistics_and_survives_a_checkpoint(optimizer):
    def update(evolver, intake):
        intake.begin_epoch(evolver.epoch, 0)
        good, bad = (SOUND._replace(epoch=evolver.epoch, tag=0, noise=key, reward=-1.0 * key) for key in (1, 2))
        for rows in np.split(seen, [30]):
            moments = {"0.normalizer": [len(rows), rows.mean(0), rows.var(0)]}
            intake.add(message(moments=moments, probes={ROOT: rows.astype(np.float32)}))
        intake.add(message(good, bad, good._replace(noise=UNPERTURBED)))
        return evolver.update(intake.take(0))

    seen, keys = (
        np.random.default_rng(0).normal(3, 2, (150, 1)),
        {"optimizer": optimizer, "novelty": True, "zeta_size": 9},
    )
    evolver, intake = build(**keys)
    before = evolver.population.theta()
    update(evolver, intake)
    towards = torch.from_numpy(evolver.noise[1] - evolver.noise[2])
    assert torch.cosine_similarity(evolver.population.theta() - before, towards, dim=0) > 0.75
    normalizer = evolver.policy.inputs[0].normalizer
    assert (normalizer.mean.item(), normalizer.variance.item()) == pytest.approx((seen.mean(), seen.var()))

    resumed, its_intake = build(**keys)
    resumed.load_state_dict(evolver.state_dict())
    torch.testing.assert_close(resumed.state_dict(), evolver.state_dict())
    assert update(resumed, its_intake)["omega"] == update(evolver, intake)["omega"] == pytest.approx(1 / 75)
    assert len(resumed.state_dict()["archive"]) == 3
