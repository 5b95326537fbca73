"""Each optimiser takes the steps that torch's own would, and carries on from its checkpoint."""

import copy
from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from own import Counting, own
from support import checkpoint, run_toy

from simmaster import PPO, ConfigError, load_policy, make_policy
from simmaster.config.algorithms import PPOConfig
from simmaster.config.loading import load_config
from simmaster.learn.objective import Objective
from simmaster.learn.optimizer import Adam
from simmaster.learn.torch_optimizer import build_optimizer

ADAMW = {"weight_decay": 0.5, "betas": [0.8, 0.9]}
GROUPS = [{"params": "*.bias", "weight_decay": 0}, {"params": ["critic", "value_head"], "lr": [[0, 0.1], [100, 0]]}]


def objective_for(space=None, **keys):
    torch.manual_seed(0)
    policy = make_policy(space or spaces.Box(-1, 1, (3,)), spaces.Discrete(2)).module
    settings = PPOConfig.model_validate(keys)
    return Objective(policy, PPO(settings)), settings


def set_gradients(module, seed):
    generator = torch.Generator().manual_seed(seed)
    for each in module.parameters():
        each.grad = torch.empty_like(each).copy_(torch.randn(each.shape, generator=generator))


def step_and_reload(objective, settings, steps=4):
    """Each step is a new optimiser's, which has only the saved state of the one before."""
    state = {}
    for seed in range(steps):
        optimizer = build_optimizer(objective, settings)
        optimizer.load_state_dict(state)
        optimizer.advance_to(50, 1.0)
        set_gradients(objective, seed)
        assert optimizer.clip_and_step(0.01, 2.0, torch.tensor(torch.nan), False)[1]
        assert not optimizer.clip_and_step(0.01, 2.0, torch.tensor(1.0), False)[1]
        state = {name: each.contiguous().clone() for name, each in optimizer.state_dict().items()}
    return optimizer


def step_plainly(module, optimizers, steps=4):
    for seed in range(steps):
        set_gradients(module, seed)
        torch.nn.utils.clip_grad_norm_(module.parameters(), 2.0)
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize(
    ("name", "kwargs", "kind", "implied"),
    [
        ("adamw", ADAMW, torch.optim.AdamW, {"eps": 1e-5}),
        ("adamw", {}, torch.optim.AdamW, {"eps": 1e-5}),
        ("adamw", {"amsgrad": True, "fused": True}, torch.optim.AdamW, {"eps": 1e-5}),
        ("adam", {"weight_decay": 0.5}, torch.optim.Adam, {"eps": 1e-5}),
        ("rmsprop", {"momentum": 0.5, "eps": 1e-5}, torch.optim.RMSprop, {}),
        ("sgd", {"momentum": 0.9, "nesterov": True}, torch.optim.SGD, {}),
        ("sgd", {}, torch.optim.SGD, {}),
        ("torch.optim:NAdam", {"eps": 1e-5}, torch.optim.NAdam, {}),
        ("torch.optim:Adafactor", {}, torch.optim.Adafactor, {}),
        (own("Counting"), {"shrink": 0.5}, Counting, {}),
    ],
)
def test_it_takes_torchs_steps_through_saves_and_skipped_steps(name, kwargs, kind, implied):
    pictures = spaces.Box(0, 1, (16, 16, 2))
    objective, settings = objective_for(pictures, optimizer=name, optimizer_kwargs=kwargs)
    twin = copy.deepcopy(objective)
    optimizer = step_and_reload(objective, settings)
    step_plainly(twin, [kind(twin.parameters(), lr=0.01, **kwargs, **implied)])
    torch.testing.assert_close(objective.state_dict(), twin.state_dict())
    assert isinstance(optimizer, Adam) == (name == "adamw" and "amsgrad" not in kwargs)


def test_each_parameter_takes_the_options_and_the_schedule_of_the_first_group_that_names_it():
    objective, settings = objective_for(lr=0.01, optimizer="adamw", optimizer_kwargs=ADAMW, parameter_groups=GROUPS)
    twin = copy.deepcopy(objective)
    step_and_reload(objective, settings)
    groups = [
        {
            "params": [each],
            **({"weight_decay": 0} if "bias" in name else {"lr": 0.05} if "critic" in name or "value" in name else {}),
        }
        for name, each in twin.named_parameters()
    ]
    step_plainly(twin, [torch.optim.AdamW(groups, 0.01, eps=1e-5, **ADAMW)])
    torch.testing.assert_close(objective.state_dict(), twin.state_dict())


def test_muon_steps_hidden_matrices_and_filters_and_adamw_all_else():
    objective, settings = objective_for(spaces.Box(0, 1, (16, 16, 2)), optimizer="muon")
    twin = copy.deepcopy(objective)
    step_and_reload(objective, settings, steps=1)
    set_gradients(twin, 0)
    torch.nn.utils.clip_grad_norm_(twin.parameters(), 2.0)
    for (name, ours), theirs in zip(objective.named_parameters(), twin.parameters(), strict=True):
        if is_hidden := "actor" in name and "weight" in name:
            gradient, theirs = theirs.grad.flatten(1), theirs.detach().flatten(1).clone()
            theirs.grad = gradient
            torch.optim.Muon([theirs], 0.01, adjust_lr_fn="match_rms_adamw").step()
        else:
            torch.optim.AdamW([theirs], 0.01, eps=1e-5, weight_decay=0.1).step()
        torch.testing.assert_close(ours, theirs.reshape(ours.shape), atol=3e-4 if is_hidden else 1e-6, rtol=0)


@pytest.mark.parametrize("compile", [False, True], ids=["torch", "kernels"])
def test_a_deterministic_run_with_adamw_equals_torchs_updates_across_a_resume(monkeypatch, compile):
    """The reference is one `torch.optim.AdamW` that lives through both halves of the run."""
    reference = []

    def step(self, lr, divisor, skip):
        if not reference:
            copies = [each.detach().clone() for each in self.parameters.values()]
            reference.append(torch.optim.AdamW(copies, eps=1e-5, **ADAMW))
        [group] = reference[0].param_groups
        group["lr"] = lr
        for theirs, ours in zip(group["params"], self.parameters.values(), strict=True):
            theirs.grad = ours.grad / divisor
        reference[0].step()
        torch._foreach_copy_([each.data for each in self.parameters.values()], group["params"])

    def weights(folder, compile):
        keys = {"optimizer": "adamw", "optimizer_kwargs": ADAMW, "lr": [[0, 5e-3], [1000, 1e-3]]}
        settings = {"algorithm": keys, "run.deterministic": True, "run.compile": compile, "run.dir": folder}
        assert [run_toy("CartPole-v1", steps, settings)["updates"] for steps in (384, 768)] == [3, 6]
        return load_policy(folder).module.state_dict()

    ours = weights("ours", compile)
    assert checkpoint("ours")[0]["default/optimizer.policy.value_head.weight.step"] == 24
    monkeypatch.setattr(Adam, "step", step)
    torch.testing.assert_close(ours, weights("torch", False), atol=2e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["muon", "rmsprop", own("Counting")], ids=["muon", "rmsprop", "own"])
def test_a_run_resumes_with_the_state_that_it_saved(states, name):
    settings = {"algorithm.optimizer": name, "algorithm.parameter_groups": GROUPS[1], "run.dir": "out"}
    run_toy("CartPole-v1", 256, settings)
    saved = {key.removeprefix("default/"): each for key, each in checkpoint("out")[0].items() if "/optimizer." in key}
    states.clear()
    run_toy("CartPole-v1", 512, settings)
    assert saved.keys() == {key for key in states[0] if key.startswith("optimizer.")}
    assert all(torch.equal(each, states[0][key]) for key, each in saved.items())
    assert not all(torch.equal(each, states[-1][key]) for key, each in saved.items())


def test_a_resume_may_change_the_arguments_but_not_what_the_optimiser_keeps():
    settings = {"algorithm.optimizer": "adamw", "run.dir": "out"}
    run_toy("Toy", 128, settings)
    assert run_toy("Toy", 256, settings | {"algorithm.parameter_groups": GROUPS})["updates"] == 2
    assert checkpoint("out")[0]["default/optimizer.policy.value_head.bias.step"] == 8
    with pytest.raises(ConfigError, match="now keeps max_exp_avg_sq, which was not saved"):
        run_toy("Toy", 512, settings | {"algorithm.optimizer_kwargs.amsgrad": True})
    with pytest.raises(ConfigError, match=r"changes algorithm\.optimizer from 'adamw' to 'sgd'"):
        run_toy("Toy", 512, settings | {"algorithm.optimizer": "sgd"})


class KeepsAnObject(Counting):
    def step(self):
        super().step()
        for state in self.state.values():
            state["thing"] = object()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizer": "adamv"}, "Did you mean 'adamw?'"),
        ({"optimizer": "torch.optim.NAdam"}, "Did you mean 'torch.optim:NAdam'"),
        ({"optimizer": "torch.optim:Muon"}, "Write `muon`"),
        ({"weight_decay": 0.1}, "Did you mean 'algorithm.optimizer_kwargs'"),
        ({"optimizer_kwargs": {"lr": 1}}, "Set algorithm.lr"),
        ({"optimizer_kwargs": {"weight_decy": 1}}, "building Adam failed: .*Did you mean 'weight_decay'"),
        ({"optimizer_kwargs": {"betas": [0.9, 1]}}, r"algorithm\.optimizer_kwargs\.betas\.1 must be less than 1"),
        ({"optimizer": "sgd", "optimizer_kwargs": {"momentum": -1}}, "building SGD failed: Invalid momentum"),
        ({"optimizer": "torch.optim:LBFGS"}, r"LBFGS.step\(\) failed. It is called with no closure"),
        ({"optimizer": "builtins:dict"}, "building dict failed|not a torch.optim.Optimizer"),
        ({"optimizer": KeepsAnObject}, "its state cannot be saved without pickle"),
        ({"parameter_groups": [{"params": "critik"}]}, "no parameter has a name like 'critik'. Did you mean"),
        ({"parameter_groups": [{"params": "critic", "wieght_decay": 0}]}, "Did you mean 'weight_decay'"),
        ({"parameter_groups": [{"params": "critic", "weight_decay": -1}]}, "Invalid weight_decay"),
        ({"parameter_groups": [{"params": "*"}, {"params": "critic"}]}, "earlier groups have taken all of"),
        ({"parameter_groups": [{"lr": 0.1}]}, r"parameter_groups\.0\.params is required"),
    ],
)
def test_a_bad_optimiser_is_refused_before_training(keys, message):
    with pytest.raises(ConfigError, match=message):
        run_toy("Toy", 128, {"algorithm": keys})


def test_a_groups_option_that_yaml_leaves_ambiguous_is_refused():
    Path("mine.yaml").write_text("env.id: CartPole-v1\nalgorithm.parameter_groups: [{params: critic, amsgrad: no}]")
    with pytest.raises(ConfigError, match=r"ambiguous amsgrad: no\. Write false"):
        load_config("mine.yaml")
