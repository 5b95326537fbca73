"""What Stable-Baselines3 and SBX have in common: vector environments, the algorithms' arguments and reports."""

import statistics
from functools import partial

import gymnasium
import numpy as np
from progress import report
from stable_baselines3.common import vec_env

FOR_EVER = 10**9


class Reporting:
    """A mixin for PPO that reports after each update. With no epochs it only acts."""

    def train(self):
        if self.n_epochs:
            super().train()
        scores = [episode["r"] for episode in self.ep_info_buffer]
        report(self.num_timesteps, episodes=len(scores), return_mean=statistics.fmean(scores) if scores else None)


class ReportingSAC:
    """A mixin for SAC that reports after each round of updates."""

    def train(self, *arguments, **keywords):
        super().train(*arguments, **keywords)
        report(self.num_timesteps)


def vector_kind(job):
    """Return the job's class of vector environment. Its workers are forks, or each would import torch."""
    kind = getattr(vec_env, job.vector_env)
    return partial(kind, start_method="fork") if kind is vec_env.SubprocVecEnv else kind


def normalized_envs(job):
    """Return environments with no images, whose observations are standardised as simmaster's are."""
    return vec_env.VecNormalize(raw_envs(job), norm_reward=False)


def raw_envs(job):
    make = partial(gymnasium.make, job.env_id, disable_env_checker=True)
    return vec_env.VecMonitor(vector_kind(job)([make] * job.environments))


def value_at(schedule, step) -> float:
    return float(np.interp(step, *zip(*schedule, strict=True)))


def ppo_arguments(job) -> dict:
    return {
        "n_steps": job.segment_steps,
        "batch_size": job.minibatch_size,
        "n_epochs": job.epochs,
        "learning_rate": lambda remaining: value_at(job.lr, (1 - remaining) * FOR_EVER),
        "clip_range": job.clip,
        "gamma": job.gamma,
        "gae_lambda": value_at(job.gae_lambda, 0),
        "ent_coef": value_at(job.entropy_coef, 0),
        "vf_coef": job.value_coef,
        "seed": job.seed,
        "device": job.device,
    }


def sac_arguments(job) -> dict:
    """One update for each step, in rounds as long as simmaster's."""
    return {
        "policy_kwargs": {"net_arch": job.hidden},
        "batch_size": job.minibatch_size,
        "train_freq": job.update_every // job.environments,
        "gradient_steps": job.update_every,
        "learning_starts": job.learning_starts,
        "seed": job.seed,
        "device": job.device,
    }
