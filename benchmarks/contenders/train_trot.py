"""PPO on `simmaster/Trot-v0` with `legged.yaml`, by simmaster or by rsl_rl. The environment keeps both scores."""

import runpy
from pathlib import Path

import torch
from progress import read_job, report

# By its path, since simmaster is not installed beside rsl_rl.
Trot = runpy.run_path(str(Path(__file__).parents[2] / "simmaster" / "tensor_envs" / "trot.py"))["Trot"]


class ScoredTrot(Trot):
    """After each rollout, it reports the mean return of the episodes that ended in it, but for each copy's first."""

    def __init__(self, num_envs, device):
        super().__init__(num_envs, device)
        self.time, self.totals = 0, torch.zeros(2, device=device)
        self.returns, self.counts = torch.zeros(2, num_envs, device=device)

    def step(self, action):
        _, reward, fell, is_late, _ = result = super().step(action)
        ended, returns = fell | is_late, self.returns + reward
        self.totals = self.totals + torch.stack([returns, self.counts]) @ (ended * self.counts)
        self.returns, self.counts, self.time = returns * ~ended, self.counts.maximum(ended), self.time + 1
        if self.time % job.segment_steps == 0:
            (total, episodes), self.totals = self.totals.tolist(), self.totals * 0
            report(self.time * self.num_envs, score=total / max(1, episodes))
        return result


def with_simmaster():
    import simmaster

    settings = {"env.id": ScoredTrot, "run.steps": 10**12, "run.compile": True}
    simmaster.train("legged.yaml", settings | {"run.seed": job.seed, "run.device": job.device})


def with_rsl_rl():
    from rsl_rl.env import VecEnv
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    class Adapted(VecEnv, ScoredTrot):
        cfg, num_actions = {}, 8

        def get_observations(self):
            return TensorDict(self._observe(), [self.num_envs])

        def step(self, actions):
            groups, reward, fell, is_late, _ = ScoredTrot.step(self, actions)
            return TensorDict(groups, [self.num_envs]), reward, fell | is_late, {"time_outs": is_late & ~fell}

    torch.set_num_threads(job.threads)
    torch.manual_seed(job.seed)
    model = {"class_name": "MLPModel", "hidden_dims": job.hidden, "activation": "elu", "obs_normalization": True}
    algorithm = {
        "class_name": "PPO",
        "num_learning_epochs": job.epochs,
        "num_mini_batches": job.environments * job.segment_steps // job.minibatch_size,
        "learning_rate": job.lr[0][1],
        "entropy_coef": job.entropy_coef[0][1],
        "value_loss_coef": job.value_coef,
    }  # Its other defaults are the config's too.
    settings = {
        "num_steps_per_env": job.segment_steps,
        "obs_groups": {"actor": ["policy"], "critic": ["policy", "critic"]},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 1.0}},
        "critic": model,
        "algorithm": algorithm,
    }
    runner = OnPolicyRunner(Adapted(job.environments, job.device), settings, device=job.device)
    runner.learn(10**9, init_at_random_ep_len=True)


if __name__ == "__main__":
    job = read_job()
    (with_rsl_rl if "threads" in vars(job) else with_simmaster)()
