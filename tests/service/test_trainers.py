"""What a job does, with no socket."""

import tempfile
from collections import deque
from contextlib import contextmanager, nullcontext
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jobs import changed, make_job, policy_for, same
from strategies import any_space
from toys import Toy

from simmaster import ConfigError, dumps, loads
from simmaster.learn.threads import torch_for_run
from simmaster.service import ServiceError, train_external
from simmaster.service.client import _encode
from simmaster.service.protocol import BadJob
from simmaster.service.store import TrainerStore
from simmaster.service.trainers import Trainers

JOB = make_job()
ROWS = JOB["rollouts"]


@pytest.fixture(autouse=True)
def keeping_torchs_settings():
    with torch_for_run(0):
        yield


def new_store():
    return TrainerStore(Path(tempfile.mkdtemp(dir=".")))


def new_trainers():
    return Trainers(new_store())


def run(job, trainers=None, worker="w"):
    return (new_trainers() if trainers is None else trainers).run(worker, job)


def over_the_wire(job):
    return loads(_encode(**job))


def spoilt(column, row, value):
    return [*ROWS[column][:row], value, *ROWS[column][row + 1 :]]


def test_adams_state_outlives_a_job_but_the_weights_are_the_jobs():
    trainers = new_trainers()
    first, second = (run(changed(JOB, "config", minibatch_size=64), trainers)["weights"] for _ in range(2))
    assert not same(first, second)
    for other in ({"uid": "another"}, {}):
        assert same(first, run(changed(JOB, "config", minibatch_size=64) | other, trainers, "v")["weights"])
    still = run(changed(JOB, "config", lr=0), trainers)["weights"]
    assert all(np.array_equal(still[name], JOB["weights"][name]) for name in still if name.endswith(("weight", "bias")))


def test_a_trainer_goes_on_in_another_process_with_its_moments_order_and_schedule():
    job, staying, store = changed(JOB, "config", lr=[[0, 1e-2], [200, 1e-4]]), new_trainers(), new_store()
    for _ in range(3):
        assert same(run(job, Trainers(store))["weights"], run(job, staying)["weights"])


def test_another_network_gets_a_new_trainer():
    trainers, job = new_trainers(), make_job("Acrobot-v1")
    run(JOB, trainers)
    assert same(run(job, trainers)["weights"], run(job)["weights"])


def test_another_optimiser_gets_a_new_trainer():
    run(changed(JOB, "config", optimizer="rmsprop"), trainers := new_trainers())
    assert same(run(JOB, trainers)["weights"], run(JOB)["weights"])


def test_a_trainer_that_was_dropped_for_room_fails_one_job_and_says_so(monkeypatch):
    monkeypatch.setattr("simmaster.service.store._MOST_BYTES", 1)
    trainers = new_trainers()
    first = run(JOB, trainers)
    run(JOB | {"uid": "another"}, trainers)
    with pytest.raises(ServiceError, match="its trainer was dropped"):
        run(JOB, trainers)
    assert same(run(JOB, trainers)["weights"], first["weights"])


def test_a_job_on_a_gpu_is_seeded_and_uses_repeatable_kernels(monkeypatch):
    """The tensors stay on the CPU. Only the choice of a GPU is pretended."""

    @contextmanager
    def seeded(seed):
        seeds.append(seed)
        yield

    seeds, modes = [], []
    monkeypatch.setattr("simmaster.service.trainers.choose_device", lambda *_, **__: torch.device("cuda"))
    monkeypatch.setattr("simmaster.service.trainers.torch_for_run", seeded)
    monkeypatch.setattr("simmaster.policy.policy.Policy.to", lambda self, device: self)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    job = changed(JOB, "config", seed=7, device="cuda")
    new_trainers().run("w", job, lambda: modes.append(torch.are_deterministic_algorithms_enabled()))
    assert (set(modes), seeds, torch.are_deterministic_algorithms_enabled()) == ({True}, [7], False)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (changed(JOB, "rollouts", action_logp=...), "lack the column 'action_logp'"),
        (changed(JOB, "rollouts", truncateds=...), "lack the column 'truncateds'"),
        (changed(JOB, "rollouts", terminateds=..., truncateds=...), "lack the column 'dones'"),
        (changed(JOB, "rollouts", obs=ROWS["obs"][1:]), "'obs' has 63 rows, but 'actions' has 64"),
        (changed(JOB, "rollouts", eps_id=[1]), "'eps_id' has 1 rows"),
        (changed(JOB, "rollouts", rewards=spoilt("rewards", 3, np.nan)), "row 3 of the column 'rewards', nan"),
        (changed(JOB, "rollouts", vf_preds=spoilt("vf_preds", 0, 1e300)), "row 0 of the column 'vf_preds'"),
        (changed(JOB, "rollouts", new_obs=spoilt("new_obs", 5, [0, np.inf, 0, 0])), "row 5 of the column 'new_obs'"),
        (changed(JOB, "rollouts", obs=np.zeros((64, 3))), r"the column 'obs', the observation has shape \(64, 3\)"),
        (changed(JOB, "rollouts", actions=spoilt("actions", 7, 2)), "row 7 of the column 'actions'.*outside Discrete"),
        (changed(JOB, "rollouts", terminateds=spoilt("terminateds", 2, 0.5)), "0.5 is not true or false"),
        (changed(JOB, "rollouts", action_mask=[[1, 0]] * 64), "1 is an action that its action_mask forbids"),
        (changed(JOB, "rollouts", rewards=..., reward=[]), "Is it 'reward'"),
        (changed(JOB, "rollouts", rewards=spoilt("rewards", 7, None)), "row 7 of the column 'rewards', None"),
        (changed(JOB, "rollouts", action_logp=[0.5] * 64), "Give the logarithm"),
        (changed(JOB, "rollouts", rewards=1.0), "'rewards' is 1.0, not a list"),
        (changed(JOB, "weights", **{"value_head.bias": np.zeros(2)}), r"'value_head.bias' is of shape \(2,\)"),
        (changed(JOB, "weights", **{"value_head.bias": [np.nan]}), "'value_head.bias' is not finite"),
        (changed(JOB, "weights", **{"value_head.bias": ...}), "lack 'value_head.bias'"),
        (changed(JOB, "config", policy={"network_kwargs": {"hidden": [3]}}), "config.policy"),
        (changed(JOB, "config", policy={"network_kwargs": {"hidden": [10**12, 64]}}), r"of shape \(1000000000000, 4"),
        (changed(JOB, "config", policy={"network_kwargs": {"hidden": [10**30]}}), "too large"),
        (changed(JOB, "config", policy={"network_kwargs": {"hidden": [1] * 999}}), "hidden has 999 layers"),
        (changed(JOB, "config", policy={"network": "os:getcwd"}), "only the shipped"),
        (changed(JOB, "config", policy={"class": "os:getcwd"}), "only the shipped"),
        (changed(JOB, "config", policy={"distribution": "os:getcwd"}), "only the shipped"),
        (changed(JOB, "config", optimizer="os:getcwd"), "only the named ones"),
        (changed(JOB, "config", policy={"load": "runs/a"}), "cannot `load`"),
        (changed(JOB, "config", policy={"recurrent": "gru"}), "recurrent"),
        (changed(JOB, "config", name="os:getcwd"), "config.name cannot be"),
        (changed(JOB, "config", action_space=...), "config.action_space is required"),
        (changed(JOB, "config", action_space=2), "config.action_space: "),
        (changed(JOB, "config", num_sgd_iter=3), "Did you mean 'config.epochs'"),
        (changed(JOB, "config", max_lag=1), "config.max_lag has no meaning"),
        (changed(JOB, "config", lr=1e30), "not finite"),  # It fails after its first gradient step.
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_job_is_named_and_leaves_the_trainer_as_it_was(job, message):
    disturbed, undisturbed = new_trainers(), new_trainers()
    for trainers in (disturbed, undisturbed):
        run(JOB, trainers)
    with pytest.raises(BadJob, match=message):
        run(job, disturbed)
    assert same(run(JOB, disturbed)["weights"], run(JOB, undisturbed)["weights"])


@pytest.mark.parametrize(
    ("samples", "config", "message"),
    [
        ({"p": {name: deque(rows) for name, rows in ROWS.items()}}, {}, "not a list or an array"),
        (ROWS, {}, "from each policy's name"),
        ({"p": ROWS}, {"adress": "x"}, "Did you mean 'config.address'"),
        ({"p": ROWS}, {"policy": {"recurrent": "gru"}}, "the policy 'p' has 'none'"),
    ],
)
def test_train_external_passes_over_no_mistake(samples, config, message):
    with pytest.raises((ConfigError, BadJob), match=message):
        train_external({"p": policy_for(gymnasium.make("CartPole-v1"))}, samples, {"run_uid": "r"} | config)


@pytest.mark.parametrize(
    ("columns", "returns"),
    [
        ({"dones": [0, 1, 0, 1]}, [1.5, 1, 1.5, 1]),
        ({"dones": [0, 0, 0, 0]}, [4.375, 6.75, 11.5, 21]),  # The last row's own value stands in for the next.
        ({"dones": [0, 0, 0, 1], "eps_id": ["a", "a", "b", "b"]}, [6.5, 11, 1.5, 1]),
        ({"terminateds": [0, 1, 0, 0], "truncateds": [1, 1, 0, 0], "new_obs": [[0]] * 4}, [5, 1, 3.5, 5]),
    ],
)
def test_the_trace_is_cut_and_bootstrapped_where_steps_stop_following(monkeypatch, columns, returns):
    seen, job = [], make_job(Toy(), gamma=0.5, gae_lambda=1)
    monkeypatch.setattr("simmaster.learn.learner._explained_variance", lambda _, given: seen.append(given) or 0)
    job["weights"] |= {"value_head.weight": np.zeros((1, 64)), "value_head.bias": [8]}
    steps = {"obs": [[0]] * 4, "actions": [0] * 4, "action_logp": [-0.7] * 4, "rewards": [1] * 4}
    run(job | {"rollouts": steps | {"vf_preds": [10, 20, 30, 40]} | columns})
    assert seen[0].flatten().tolist() == pytest.approx(returns)


@settings(max_examples=25)
@given(any_space(), any_space())
def test_in_any_spaces_a_policys_own_samples_have_a_ratio_of_one(observations, actions):
    class Anything(Toy):
        observation_space, action_space = observations, actions

        def observe(self):
            return observations.sample()

    observations.seed(0)
    job = make_job(Anything(), steps=5, epochs=1)
    assert run(over_the_wire(job))["info"]["approx_kl"] == pytest.approx(0, abs=1e-5)


def test_the_manuals_layout_of_the_weights_gives_the_policys_numbers():
    weights, observation = run(JOB)["weights"], ROWS["obs"][3]
    (policy := policy_for(gymnasium.make("CartPole-v1"))).set_weights(weights)

    def dense(name, x):
        return weights[f"{name}.weight"] @ x + weights[f"{name}.bias"]

    x = ((observation - weights["inputs.0.normalizer.shift"]) * weights["inputs.0.normalizer.scale"]).clip(-10, 10)
    h, g = (
        np.tanh(dense(f"{side}.encoder.mlp.2", np.tanh(dense(f"{side}.encoder.mlp.0", x))))
        for side in ("actor", "critic")
    )
    logits, (action, step) = dense("heads.0.logits", h), policy.sample(observation)
    value = dense("value_head", g)[0] / weights["returns.scale"] + weights["returns.shift"]
    assert step["action_logp"] == pytest.approx(logits[action] - np.log(np.exp(logits).sum()), abs=1e-5)
    assert step["vf_preds"] == pytest.approx(value, abs=1e-4)


def test_masks_and_unclipped_samples_count():
    class Masked(Toy):
        action_space = spaces.Discrete(3, start=5)

        def info(self):
            return {"action_mask": np.int8([1, 0, 1])}

    info = run(over_the_wire(make_job(Masked(), steps=8, epochs=1)))["info"]
    assert (info["approx_kl"], info["entropy"]) == pytest.approx((0, np.log(2)), abs=1e-3)
    policy = policy_for(gymnasium.make("Pendulum-v1"))
    drawn = np.array([(action, step["actions"]) for action, step in (policy.sample([0, 0, 0]) for _ in range(50))])
    assert np.abs(drawn[:, 1]).max() > 1
    assert np.allclose(drawn[:, 0], 2 * drawn[:, 1].clip(-1, 1))


@pytest.mark.parametrize(
    "form",
    [np.array, tuple, lambda rows: np.array(rows).tolist(), lambda rows: np.array(rows, float).reshape(64, -1)],
)
def test_a_columns_form_changes_nothing(form):
    job = JOB | {"rollouts": {name: form(rows) for name, rows in ROWS.items()} | {"infos": [object()] * 64}}
    assert same(run(over_the_wire(job))["weights"], run(JOB)["weights"])


anything = st.sampled_from(
    [None, "a", b"a", -1, 2**63, np.nan, [], [[]], {}, {"a": [1]}, [None] * 64, np.zeros((64, 0))]
)


@settings(max_examples=150)
@given(st.sampled_from(["rollouts", "config", "weights"]), anything, st.data())
def test_whatever_a_job_holds_it_is_done_or_refused(part, value, data):
    job, more = over_the_wire(JOB), {"rollouts": ["eps_id", "action_mask"], "config": ["seed", "threads", "device"]}
    key = data.draw(st.sampled_from([*job[part], *more.get(part, []), None]))
    assume(key != "epochs")  # Only its deadline would end a job with that many.
    try:
        answer = run(loads(dumps(job | {part: value} if key is None else changed(job, part, **{key: value}))))
    except ServiceError as error:
        answer = {"refused": str(error)}
    assert "refused" in answer or all(np.isfinite(array).all() for array in answer["weights"].values())
