"""Stable-Baselines3's SAC, or its PPO: with MLPs, on Atari with its usual wrappers and CNN, or as in `atari.yaml`."""

import ale_py  # noqa: F401 (registers the games, in worker processes too)
import stable_baselines3
import torch
from progress import read_job
from sb3_shared import (
    FOR_EVER,
    Reporting,
    ReportingSAC,
    normalized_envs,
    ppo_arguments,
    raw_envs,
    sac_arguments,
    value_at,
    vector_kind,
)
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn


class PPO(Reporting, stable_baselines3.PPO):
    def train(self):
        """Follow the job's schedules. Stable-Baselines3 takes one only for the learning rate."""
        self.ent_coef = value_at(job.entropy_coef, self.num_timesteps)
        self.rollout_buffer.gae_lambda = value_at(job.gae_lambda, self.num_timesteps)
        super().train()


class SAC(ReportingSAC, stable_baselines3.SAC):
    pass


class QuickCNN(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 256)
        maps = nn.Sequential(nn.Conv2d(space.shape[0], 32, 6, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, 2), nn.ReLU())
        size = maps(torch.zeros(1, *space.shape)).numel()
        self.layers = nn.Sequential(maps, nn.Flatten(), nn.Linear(size, 256), nn.ReLU())

    def forward(self, observations):
        return self.layers(observations)


def build(job):
    """Return the environments, the policy's name and its arguments."""
    if job.network == "mlp":
        return normalized_envs(job), "MlpPolicy", {"net_arch": job.hidden}
    name, frames = f"{job.game}NoFrameskip-v4", {"screen_size": job.frame_size}
    games = make_atari_env(name, job.environments, job.seed, wrapper_kwargs=frames, vec_env_cls=vector_kind(job))
    games = vec_env.VecTransposeImage(vec_env.VecFrameStack(games, 4))
    if job.network == "nature_cnn":
        return games, "CnnPolicy", {}
    games = vec_env.VecNormalize(games, norm_reward=False, clip_obs=5, epsilon=25)
    return games, "CnnPolicy", {"features_extractor_class": QuickCNN, "normalize_images": False, "net_arch": []}


if __name__ == "__main__":
    job = read_job()
    torch.set_num_threads(job.threads)
    torch.distributions.Distribution.set_default_validate_args(False)  # These checks only cost it time.
    if job.algorithm == "sac":
        SAC("MlpPolicy", raw_envs(job), **sac_arguments(job)).learn(FOR_EVER)
    envs, policy, network = build(job)
    PPO(policy, envs, policy_kwargs=network, stats_window_size=job.return_window, **ppo_arguments(job)).learn(FOR_EVER)
