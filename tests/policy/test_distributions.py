"""Each distribution is held to `torch.distributions`, and its samples to SciPy's cumulative distribution."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from own import Laplace, own
from scipy import integrate, stats
from support import onnx_runner, run_toy
from torch import distributions as reference
from torch.nn.functional import softplus

from simmaster import ConfigError, export, load_policy, make_policy, train
from simmaster.policy.distributions import Beta, Categorical, Gaussian, SquashedGaussian
from simmaster.spaces.leaves import choices

BOUNDED = [Gaussian, SquashedGaussian, Beta, Laplace]
NAMES = ["gaussian", "squashed_gaussian", "beta", own("Laplace")]
SEEN = spaces.Box(-1, 1, (3,))
seeds = st.integers(0, 2**31)


def random_head(kind, seed, size, spread=0.5):
    torch.manual_seed(seed)
    head = kind(4, size)
    for parameter in head.parameters():
        parameter.data.normal_(0, spread)
    return head


def torchs(head, features):
    """The same distribution, in float64."""
    if isinstance(head, Beta):
        beta = reference.Beta(*(1 + softplus(head.concentrations(features))).double().chunk(2, 1))
        return reference.TransformedDistribution(beta, reference.AffineTransform(-1, 2))
    if isinstance(head, Laplace):
        return reference.Laplace(head.mean(features).double(), head.log_scale.double().exp())
    normal = reference.Normal(head.mean(features).double(), head.log_std.double().exp())
    return normal if type(head) is Gaussian else reference.TransformedDistribution(normal, reference.TanhTransform())


def gradients(head, total):
    return torch.autograd.grad(total.sum(), list(head.parameters()), materialize_grads=True, retain_graph=True)


@pytest.mark.parametrize("kind", BOUNDED)
@given(seeds, st.integers(1, 5))
def test_log_probabilities_and_their_gradients_are_torchs(kind, seed, size):
    head, features = random_head(kind, seed, size), torch.randn(16, 4)
    action, acted = (each.detach() for each in head.sample(features, torch.randn(16, head.noise_size)))
    log_prob = head.score(features, action)[0]
    torch.testing.assert_close(log_prob, acted, atol=1e-4, rtol=1e-4)
    inside = (action.abs() < 1 - 1e-6).all(1) | (kind in (Gaussian, Laplace))
    expected = torchs(head, features[inside]).log_prob(action[inside].double()).sum(1)
    torch.testing.assert_close(log_prob[inside], expected.float(), atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(gradients(head, log_prob[inside]), gradients(head, expected), atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("kind", [Gaussian, Beta])
@given(seeds, st.integers(1, 5), st.sampled_from([0.5, 30]))
def test_entropies_are_torchs(kind, seed, size, spread):
    head, features = random_head(kind, seed, size, spread if kind is Beta else 0.5), torch.randn(8, 4)
    expected = torchs(head, features)
    expected = expected.entropy() if kind is Gaussian else expected.base_dist.entropy() + np.log(2)
    torch.testing.assert_close(head.score(features, torch.zeros(8, size))[1], expected.sum(1).float())


@given(st.floats(-4, 4), st.floats(-4, 0.7))
def test_the_squashed_entropy_is_the_integral_of_torchs_density(mean, log_std):
    head = SquashedGaussian(1, 1, log_std)
    head.mean.bias.data.fill_(mean)
    normal, tanh = stats.norm(mean, np.exp(log_std)), reference.TanhTransform()
    grid = np.linspace(*normal.ppf([1e-10, 1 - 1e-10]), 4001)
    slope = tanh.log_abs_det_jacobian(torch.tensor(grid), None).numpy()
    expected = integrate.simpson(normal.pdf(grid) * (slope - normal.logpdf(grid)), x=grid)
    assert head.score(torch.zeros(1, 1), torch.zeros(1, 1))[1].item() == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("kind", BOUNDED)
@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_samples_follow_the_distribution_and_zero_noise_gives_its_median(kind, seed):
    head = random_head(kind, seed, 1, [0.1, 1, 5, 50][seed] if kind is Beta else 0.4)
    features = torch.randn(1, 4)
    samples = head.sample(features.expand(40_000, 4), torch.randn(40_000, head.noise_size))[0].double()
    greedy = head.sample(features, torch.zeros(1, head.noise_size))[0].double()
    if kind is Beta:
        beta = torchs(head, features).base_dist
        cdf = stats.beta(beta.concentration1.item(), beta.concentration0.item(), -1, 2).cdf
    else:
        cdf = torchs(head, features).cdf
    assert stats.kstest(np.ravel(cdf(samples)), "uniform").pvalue > 1e-3
    assert cdf(greedy).item() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("kind", [SquashedGaussian, Beta])
def test_a_saturated_distribution_stays_finite_and_within_bounds(kind):
    head, features = random_head(kind, 0, 3), 1e4 * torch.randn(500, 4)
    action, acted = head.sample(features, 3 * torch.randn(500, head.noise_size))
    log_prob, entropy = head.score(features, action.detach())
    assert action.abs().max() <= 1
    assert torch.equal(log_prob, acted)
    assert all(each.isfinite().all() for each in (log_prob, entropy, *gradients(head, log_prob + entropy)))


@settings(max_examples=20)
@given(seeds, st.lists(st.integers(1, 5), min_size=1, max_size=3))
def test_masked_choices_are_torchs(seed, counts):
    torch.manual_seed(seed)
    head, features = Categorical(4, choices(spaces.MultiDiscrete(counts))), 100 * torch.randn(1, 4)
    mask = torch.cat([(torch.rand(count) < 0.6).index_fill(0, torch.randint(count, (1,)), True) for count in counts])
    logits = head.logits(features[0]).masked_fill(~mask, -np.inf)
    parts, rows = [reference.Categorical(logits=each) for each in logits.split(counts)], 10_000
    noise = torch.from_numpy(np.random.default_rng(seed).gumbel(size=(rows, len(mask)))).float()
    action, acted = head.sample(features.expand(rows, 4), noise, mask.expand(rows, -1))
    log_prob, entropy = head.score(features.expand(rows, 4), action, mask.expand(rows, -1))
    for part, values in zip(parts, action.T, strict=True):
        torch.testing.assert_close(values.bincount(minlength=len(part.probs)) / rows, part.probs, atol=0.025, rtol=0)
    torch.testing.assert_close((log_prob, acted), (sum(map(reference.Categorical.log_prob, parts, action.T)),) * 2)
    torch.testing.assert_close(entropy[0], sum(part.entropy() for part in parts))


@pytest.mark.parametrize("name", ["gaussian", "squashed_gaussian"])
def test_log_std_init_is_the_first_spread_in_units_of_the_bounds(name):
    policy = make_policy(SEEN, spaces.Box(0, 200, (1,)), distribution=name, log_std_init=-3)
    policy.reset(seed=0)
    assert policy.act_batch(np.zeros((5000, 3))).std() == pytest.approx(100 * np.exp(-3), rel=0.05)


@pytest.mark.parametrize(
    ("actions", "keys", "message"),
    [
        (spaces.Box(0, np.inf, (2,)), {"distribution": "beta"}, "beta needs finite bounds, but the action is Box"),
        (spaces.Dict(a=spaces.Box(-3e38, 3e38)), {"distribution": "squashed_gaussian"}, r"the action\['a'\] is"),
        (spaces.Discrete(2), {"distribution": "beta"}, "policy.distribution is for Box actions"),
        (spaces.Discrete(2), {"log_std_init": -1}, "policy.log_std_init is for Box actions"),
        (SEEN, {"distribution": "beta", "log_std_init": -1}, "log_std_init is for a Gaussian"),
        (SEEN, {"distribution": "squashed"}, "Did you mean 'squashed_gaussian'"),
        (SEEN, {"distribution": reference.Normal}, "Normal is not a subclass of simmaster.Distribution"),
    ],
)
def test_a_distribution_that_cannot_apply_is_refused(actions, keys, message):
    with pytest.raises(ConfigError, match=message):
        make_policy(SEEN, actions, **keys)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES[1:], ids=["squashed_gaussian", "beta", "own"])
def test_a_run_resumes_and_exports_both_its_greedy_and_its_sampling_policy(name):
    import onnxruntime

    keys = {"policy.distribution": name, "run.dir": "out", "algorithm.lr": 1e-3}
    assert [run_toy("Pendulum-v1", steps, keys)["steps"] >= steps for steps in (300, 600)] == [True] * 2
    policy, seen = load_policy("out"), np.tile(np.float32([0.6, 0.8, 1]), (5000, 1))
    np.testing.assert_allclose(onnx_runner("out")({"observation": seen})["action"], policy.act_batch(seen, True), 1e-4)
    export(policy, "sampling.onnx", sample=True)
    [sampled] = onnxruntime.InferenceSession("sampling.onnx").run(None, {"observation": seen})
    assert stats.ks_2samp(sampled.ravel(), policy.act_batch(seen).ravel()).statistic < 0.06


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES, ids=[*NAMES[:3], "own"])
def test_each_learns_pendulum(name):
    keys = {"policy.distribution": name, "run.stop_at_return": -300, "run.return_window": 32, "run.steps": 4e5}
    assert train("pendulum.yaml", keys | {"simulators.processes": 0})["stop_reason"] == "stop_at_return"
