from collections import Counter

import numpy as np
import torch
from games import Duel, Shifts, box
from gymnasium import spaces
from support import checkpoint, lines, run_toy

from simmaster.config.schema import PolicyConfig, SelfPlayConfig
from simmaster.master.batch import Batch
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.predictor import Predictor
from simmaster.spaces.description import Spaces
from simmaster.training.self_play import SelfPlayActor


def pool(run_dir):
    tensors = checkpoint(run_dir)[0]
    return {int(key.split(".")[1]): t for key, t in tensors.items() if "/pool." in key and "value_head.weight" in key}


def test_the_pool_is_bounded_and_survives_a_resume():
    settings = {"policies.default.self_play": {"pool": 3, "every_steps": 500}, "run.dir": "out"}
    run_toy(Duel, 2400, settings)
    before = pool("out")
    assert sorted(step // 500 for step in before) == [2, 3, 4]
    assert len({tensor.sum().item() for tensor in before.values()}) == 3
    run_toy(Duel, 2900, settings)
    after = pool("out")
    assert sorted(step // 500 for step in after) == [3, 4, 5]
    assert all(torch.equal(after[step], before[step]) for step in sorted(before)[1:])
    run_toy(Duel, 3400, {"run.dir": "out"})
    torch.testing.assert_close(pool("out"), after, rtol=0, atol=0)


def test_a_side_that_joins_late_takes_its_turn_to_learn():
    result = run_toy(Shifts, 2000, {"policies.default.self_play.latest": 0})
    seats = Counter(line["agent"] for line in lines(result["run_dir"], "episodes"))
    assert min(seats["A"], seats["B"]) > 60


def test_a_snapshots_steps_are_neither_learned_from_nor_scored_and_seats_alternate(learned):
    result = run_toy(Duel, 1600, {"policies.default.self_play.latest": 0})
    seats = Counter(line["agent"] for line in lines(result["run_dir"], "episodes"))
    assert seats.total() == sum(batch.rows for batch in learned) == result["steps"] / 2
    assert 330 < seats["A"] < 470


def test_a_team_is_played_by_one_side():
    shifts = {name: [0, 0] for name in ("red_0", "red_1", "blue_0", "blue_1")}
    settings = {"policies.default.self_play": {"latest": 0, "teams": ["red_*", "blue_*"]}, "env.count": 1}
    agents = [line["agent"] for line in lines(run_toy(Shifts, 200, settings, shifts=shifts)["run_dir"], "episodes")]
    assert set(zip(agents[::2], agents[1::2], strict=True)) == {("red_0", "red_1"), ("blue_0", "blue_1")}


def test_a_game_keeps_the_snapshot_that_it_drew_even_when_that_leaves_the_pool():
    policy = ActorCritic(Spaces(box(), spaces.Discrete(4)), PolicyConfig())
    predictor = Predictor(policy, np.random.default_rng(0))
    opponents = SelfPlayActor(predictor, SelfPlayConfig(pool=2, every_steps=1), {})

    def take_snapshot(step):
        with torch.no_grad():
            policy.heads[0].logits.bias.copy_(100 * torch.eye(4)[step])
        predictor.load(step + 1, list(policy.state_dict().values()))
        opponents.refresh(step)

    def actions(games, first):
        ids, never, chosen = np.arange(3), np.zeros(3, bool), {}
        rows = Batch(ids, ids, {"": np.zeros((3, 1), "f4")}, np.zeros(3), np.array(first), never, never, ~never)
        rows.game = np.array(games)
        opponents.observe(rows)
        for batch, prediction in opponents.predict():
            chosen.update(zip(batch.client.tolist(), prediction.env_action[""].tolist(), strict=True))
        return [chosen[client] for client in range(3)]

    take_snapshot(0)
    take_snapshot(1)
    assert actions([10, 11, 11], [True, True, True]) == [0, 1, 1]
    take_snapshot(2)
    take_snapshot(3)
    assert actions([12, 11, 11], [True, False, True]) == [2, 1, 1]  # The last is an opponent who joins late.
