import numpy as np
import pytest
import torch
from gymnasium import spaces

from simmaster.config.schema import PolicyConfig
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.cuda.graphs import Graphs
from simmaster.policy.cuda.staging import Staging
from simmaster.policy.predictor import Predictor
from simmaster.spaces.description import Spaces
from simmaster.spaces.layout import Layout
from simmaster.spaces.nests import flatten

SEEN = spaces.Dict(image=spaces.Box(0, 255, (16, 16, 1), np.uint8), room=spaces.Discrete(3, start=5))
BOTH = Spaces(SEEN, spaces.Discrete(4))


def test_batches_are_padded_to_a_few_sizes_with_real_rows_and_results_last(gpu):
    sizes = []

    def scale(rows):
        sizes.append(len(rows))
        return 2 * rows * (rows.min() > 0)

    graphs, batches = Graphs(scale, Staging(torch.device("cuda"))), (1, 16, 3, 17, 1024, 1025)
    results = [graphs(np.arange(rows) + rows) for rows in batches]
    assert [each.tolist() for each in results] == [list(range(2 * rows, 4 * rows, 2)) for rows in batches]
    assert sizes == [16, 16, 32, 32, 1024, 1024, 1025]  # A call warms up, and a second is captured.


@pytest.mark.parametrize("recurrent", ["none", "lstm"])
def test_a_replay_predicts_as_a_plain_call_does_and_follows_new_weights(gpu, recurrent):
    policy, rng = ActorCritic(BOTH, PolicyConfig(recurrent=recurrent)).to("cuda"), np.random.default_rng(0)
    plain, padded = (Predictor(policy, np.random.default_rng(0)) for _ in range(2))
    plain._graphs = None
    for version, rows in enumerate([5, 16, 2, 40, 9], 1):
        observation = Layout(SEEN, "observation").blanks(rows)
        observation = {k: v + rng.integers(3, size=v.shape, dtype=v.dtype) for k, v in observation.items()}
        state = rng.random((rows, policy.state_size), np.float32)
        mask = np.eye(4, dtype=bool)[rng.integers(4, size=rows)] if rows % 2 else None
        expected = plain.predict(observation, state, mask)
        found = padded.predict(dict(sorted(observation.items(), reverse=version % 2 == 0)), state, mask)
        for ours, theirs in zip(*(flatten(tuple(each)).values() for each in (found, expected)), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3)
        torch.nn.init.constant_(policy.value_head.bias, version)
        for predictor in (plain, padded):
            predictor.load(version, list(policy.state_dict().values()))
