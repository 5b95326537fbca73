import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from simmaster.algorithms import returns


def on_arrays(function):
    return lambda *args: function(*(torch.from_numpy(a.copy()) if isinstance(a, np.ndarray) else a for a in args))


gae, vtrace = on_arrays(returns.gae), on_arrays(returns.vtrace)


def test_gae_gives_the_figures_published_with_rlax():
    rewards = np.array([[0, 0, 1, 0, -0.5], [0, 0, 0, 0, 1]]).T
    values = np.array([[1, 4, -3, -2, -1, -1], [-3, -2, -1, 0, 5, -1]], float).T
    discounts = np.array([[0.99] * 5, [0.9, 0.9, 0.9, 0, 0.9]]).T
    expected = [[-0.676979, -5.248167, 2.4846, 0.6704, -0.49], [2.2899, 1.73, 1, 0, -4.9]]
    advantages = gae(rewards, values[:-1], values[1:], discounts, discounts > 0, 0.7)
    np.testing.assert_allclose(advantages.T, expected, atol=1e-3)


@given(st.integers(0, 2**32), st.integers(1, 12), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_discounted_sum_of_errors_up_to_the_episodes_end(seed, steps, gamma, lam):
    rng = np.random.default_rng(seed)
    rewards, values, next_values = rng.normal(size=(3, steps, 3))
    terminated, truncated = rng.random((2, steps, 3)) < 0.2

    def literally(start, segment):
        total = 0.0
        for t in range(start, steps):
            bootstrap = 0.0 if terminated[t, segment] else gamma * next_values[t, segment]
            total += (gamma * lam) ** (t - start) * (rewards[t, segment] + bootstrap - values[t, segment])
            if terminated[t, segment] or truncated[t, segment]:
                break
        return total

    advantages = gae(rewards, values, next_values, gamma * ~terminated, ~(terminated | truncated), lam)
    np.testing.assert_allclose(advantages, [[literally(t, s) for s in range(3)] for t in range(steps)], atol=1e-9)


def test_vtrace_gives_the_figures_published_with_rlax():
    behaviour = [[[8.9, 0.7], [5, 1], [0.6, 0.1], [-0.9, -0.1]], [[0.3, -5], [1, -8], [0.3, 1.7], [4.7, 3.3]]]
    target = [[[0.4, 0.5], [9.2, 8.8], [0.7, 4.4], [7.9, 1.4]], [[1, 0.9], [1, -1], [-4.3, 8.7], [0.8, 0.3]]]
    actions = torch.tensor([[0, 1, 0, 0], [1, 0, 0, 1]])[..., None]
    ratios = (torch.tensor(target).softmax(2) / torch.tensor(behaviour).softmax(2)).gather(2, actions)[..., 0].T
    rewards = np.array([[-1.3, -1.3, 2.3, 42], [1.3, 5.3, -3.3, -5]]).T
    discounts = np.array([[0, 0.89, 0.85, 0.99], [0.88, 1, 0.83, 0.95]]).T
    values = np.array([[2.1, 1.1, -3.1, 0, 8.4], [3.1, 0.1, -1.1, 7.4, -1.2]]).T
    expected = [[-1.6155143, -3.4973226, 1.8670533, 50.316002], [1.4662437, 3.6116405, -8.333e-5, -13.54]]
    result = vtrace(rewards, values[:-1], values[1:], discounts, discounts > 0, ratios.double())
    np.testing.assert_allclose((result.returns.numpy() - values[:-1]).T, expected, atol=1e-3)


@given(st.integers(0, 2**32), st.integers(1, 10), st.floats(0, 1), st.floats(0.5, 3), st.floats(0.5, 3))
def test_vtrace_is_its_formula(seed, steps, gamma, rho_clip, c_clip):
    rng = np.random.default_rng(seed)
    rewards, values, next_values, log_ratios = rng.normal(size=(4, steps, 1))
    terminated, truncated = rng.random((2, steps, 1)) < 0.2
    discounts, continues, ratios = gamma * ~terminated, ~(terminated | truncated), np.exp(log_ratios)
    next_values[:-1] = np.where(continues[:-1], values[1:], next_values[:-1])
    rhos, cs = np.minimum(ratios, rho_clip), np.minimum(ratios, c_clip)

    def v(s):
        last = next((t for t in range(s, steps) if not continues[t]), steps - 1)
        errors = rewards + discounts * next_values - values
        return values[s] + sum(np.prod((discounts * cs)[s:t]) * rhos[t] * errors[t] for t in range(s, last + 1))

    next_v = np.array([v(s + 1) if continues[s] and s + 1 < steps else next_values[s] for s in range(steps)])
    result = vtrace(rewards, values, next_values, discounts, continues, ratios, rho_clip, c_clip)
    np.testing.assert_allclose(result.returns, [v(s) for s in range(steps)], atol=1e-9)
    np.testing.assert_allclose(result.advantages, rhos * (rewards + discounts * next_v - values), atol=1e-9)
