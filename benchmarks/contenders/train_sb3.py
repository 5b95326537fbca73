"""Stable-Baselines3's PPO: on Atari with its standard wrappers and CNN, or with those of `atari.yaml`."""

import statistics

import ale_py  # noqa: F401 (registers the games, in worker processes too)
import numpy as np
import torch
from progress import read_job, report
from stable_baselines3 import PPO
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

FOR_EVER = 10**9


class QuickCNN(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 256)
        maps = nn.Sequential(nn.Conv2d(space.shape[0], 32, 6, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, 2), nn.ReLU())
        size = maps(torch.zeros(1, *space.shape)).numel()
        self.layers = nn.Sequential(maps, nn.Flatten(), nn.Linear(size, 256), nn.ReLU())

    def forward(self, observations):
        return self.layers(observations)


class Reporting(PPO):
    def train(self):
        if self.n_epochs:
            super().train()
        scores = [episode["r"] for episode in self.ep_info_buffer]
        report(self.num_timesteps, episodes=len(scores), return_mean=statistics.fmean(scores) if scores else None)


def build(job):
    """The environments, the policy's name and its arguments."""
    kind = getattr(vec_env, job.vector_env)
    options = {"start_method": "fork"} if kind is vec_env.SubprocVecEnv else {}  # Or each worker imports torch.
    shared = {"n_envs": job.environments, "seed": job.seed, "vec_env_cls": kind, "vec_env_kwargs": options}
    if job.game == "CartPole":
        return make_vec_env(f"{job.game}-v1", **shared), "MlpPolicy", {}
    games = make_atari_env(f"{job.game}NoFrameskip-v4", wrapper_kwargs={"screen_size": job.frame_size}, **shared)
    games = vec_env.VecTransposeImage(vec_env.VecFrameStack(games, 4))
    if job.network == "nature_cnn":
        return games, "CnnPolicy", {}
    games = vec_env.VecNormalize(games, norm_reward=False, clip_obs=5, epsilon=25)
    return games, "CnnPolicy", {"features_extractor_class": QuickCNN, "normalize_images": False, "net_arch": []}


if __name__ == "__main__":
    job = read_job()
    torch.set_num_threads(job.threads)
    envs, policy, policy_kwargs = build(job)
    Reporting(
        policy,
        envs,
        policy_kwargs=policy_kwargs,
        n_steps=job.segment_steps,
        batch_size=job.minibatch_size,
        n_epochs=job.epochs,
        learning_rate=lambda remaining: float(np.interp((1 - remaining) * FOR_EVER, *zip(*job.lr, strict=True))),
        clip_range=job.clip,
        gamma=job.gamma,
        gae_lambda=job.gae_lambda,
        ent_coef=job.entropy_coef,
        vf_coef=job.value_coef,
        stats_window_size=job.return_window,
        seed=job.seed,
        device=job.device,
    ).learn(FOR_EVER)
