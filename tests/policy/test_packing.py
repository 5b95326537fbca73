import numpy as np
import pytest
import torch
from gymnasium import spaces

from simmaster.config.schema import PolicyConfig
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.devices import has_bf16
from simmaster.policy.predictor import Predictor
from simmaster.spaces.description import Spaces

BF16 = pytest.param(True, marks=pytest.mark.skipif(not has_bf16(torch.device("cpu")), reason="no bf16"))


@pytest.mark.parametrize("bf16", [False, BF16])
@pytest.mark.parametrize("shape", [(20, 30, 3), (1, 64, 70), (2, 16, 16, 3)])
def test_acting_computes_what_learning_does_with_each_new_set_of_weights(shape, bf16):
    torch.manual_seed(0)
    both = Spaces(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(3))
    predictor, rng = Predictor(ActorCritic(both, PolicyConfig(), bf16), None), np.random.default_rng(0)
    for version, rows in enumerate([16, 1, 33], 1):
        policy, pixels = ActorCritic(both, PolicyConfig(), bf16), rng.integers(256, size=(rows, *shape), dtype=np.uint8)
        policy.observe({"": torch.from_numpy(rng.permuted(np.repeat(pixels, 4, 0)))})
        predictor.load(version, list(policy.state_dict().values()))
        expected = policy.estimate_value({"": torch.from_numpy(pixels)}, torch.zeros(rows, 0)).detach()
        for each in (predictor, predictor.frozen(predictor.weights())):
            found = each.value({"": pixels}, np.zeros((rows, 0), np.float32))
            np.testing.assert_allclose(found, expected, atol=0.03 if bf16 else 1e-4)
