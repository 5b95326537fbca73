import numpy as np
import pytest
import torch

from simmaster.finite_differences.gradient import Omega, estimate_gradient, normalized_step, standardize
from simmaster.finite_differences.keys import FiniteDifferencesConfig
from simmaster.finite_differences.noise import Noise

SIZE, RETURNS, SIGMA = 20, 1000, 0.02
CURVATURE = torch.linspace(0.5, 2, SIZE)


def reward(thetas):
    return -(CURVATURE * thetas.square()).sum(-1)


def true_gradient(theta):
    return -2 * CURVATURE * theta


def batch(seed, ages, lr=0.01, omega=1.0):
    """Returns of these ages, after five epochs of descent: fitness, perturbations, drifts and the true gradient."""
    generator = torch.Generator().manual_seed(seed)
    path = [torch.randn(SIZE, generator=generator)]
    for _ in range(5):
        path.append(path[-1] + normalized_step(true_gradient(path[-1]), lr, omega))
    then = torch.stack([path[5 - ages[index % len(ages)]] for index in range(RETURNS)])
    perturbations = SIGMA * torch.randn(RETURNS, SIZE, generator=generator)
    return standardize(reward(then + perturbations)), perturbations, then - path[5], true_gradient(path[5])


def cosine(a, b):
    return float(torch.cosine_similarity(a, b, dim=0))


def published(fitness, perturbations, drifts):
    displaced = perturbations + drifts
    return (fitness.float() / displaced.square().sum(1)) @ displaced


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("omega", [0, 1])
def test_fresh_and_mixed_returns_give_the_gradient_and_the_displacement_helps(seed, omega):
    fitness, perturbations, drifts, truth = batch(seed, [0], omega=omega)
    fresh = estimate_gradient(fitness, perturbations, drifts, SIGMA)
    assert cosine(fresh, truth) > 0.9
    assert cosine(fresh, published(fitness, perturbations, drifts)) > 0.99
    fitness, perturbations, drifts, truth = batch(seed, range(6), omega=omega)
    mixed, undisplaced = (estimate_gradient(fitness, perturbations, each, SIGMA) for each in (drifts, 0 * drifts))
    assert cosine(mixed, truth) > max(0.9, cosine(undisplaced, truth))


@pytest.mark.parametrize("seed", range(3))
def test_equally_stale_returns_reverse_the_published_formula_but_not_ours(seed):
    fitness, perturbations, drifts, truth = batch(seed, [5])
    assert cosine(published(fitness, perturbations, drifts), truth) < 0
    assert cosine(estimate_gradient(fitness, perturbations, drifts, SIGMA), truth) > 0.9


@pytest.mark.parametrize("value", [0.0, 0.1, 1e20])
def test_equal_returns_are_no_step(value):
    fitness = standardize(torch.full((7,), value, dtype=torch.float64))
    gradient = estimate_gradient(fitness, torch.randn(7, SIZE), torch.randn(7, SIZE), SIGMA)
    assert not normalized_step(gradient, 0.01, 0.5).any()


@pytest.mark.parametrize(("omega", "scale"), [(0, 0.23), (0.5, 0.615), (1, 1)])
def test_a_steps_length_follows_omega_and_not_the_gradient(omega, scale):
    assert normalized_step(torch.arange(16.0), 0.01, omega).norm() == pytest.approx(0.01 * 4 * scale)


@pytest.mark.parametrize("level", [100, -100])
def test_omega_rises_on_a_plateau_falls_with_progress_and_is_restored(level):
    omega, copy = Omega(), Omega()
    for _ in range(30):
        omega.note([level])
        omega.adapt()
    assert omega.value == pytest.approx(30 / 75)
    copy.restore(omega.state())
    for each in (omega, copy):
        each.note([level + 1000])
        each.adapt()
        assert (each.reward, each.value) == pytest.approx((level + 10, 30 / 75 - 1 / 25))
    for _ in range(100):
        omega.adapt()
    assert omega.value == 1


@pytest.mark.parametrize("kind", ["generator", "table"])
def test_noise_is_standard_and_is_rebuilt_from_its_key(kind):
    ours, theirs = (Noise(FiniteDifferencesConfig(noise=kind, noise_table_size=1e5), 3, 5000) for _ in range(2))
    last = ours[ours.keys - 1]
    assert np.array_equal(last, theirs[theirs.keys - 1])
    assert (len(last), last.mean(), last.std(), last @ ours[0] / 5000) == pytest.approx((5000, 0, 1, 0), abs=0.06)
