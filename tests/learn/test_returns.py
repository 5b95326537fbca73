import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from simmaster.learn.returns import gae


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
