"""Stable-Baselines3's PPO on Pong, with its standard Atari wrappers. It runs in the peer's own environment.

Takes the job as JSON, and prints steps a second over whole updates, after one to warm up.
"""

import json
import sys
import time

import ale_py  # noqa: F401 (registers the games, in worker processes too)


def main(job: dict) -> None:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common import vec_env
    from stable_baselines3.common.env_util import make_atari_env

    torch.set_num_threads(job["threads"])
    kind = getattr(vec_env, job["vector_env"])
    options = {"start_method": "fork"} if kind is vec_env.SubprocVecEnv else {}  # Or each worker imports torch.
    games = make_atari_env("PongNoFrameskip-v4", job["environments"], seed=0, vec_env_cls=kind, vec_env_kwargs=options)
    model = PPO(
        "CnnPolicy",
        vec_env.VecFrameStack(games, 4),
        n_steps=job["segment_steps"],
        batch_size=job["minibatch_size"],
        n_epochs=job["epochs"],
        learning_rate=job["lr"],
        clip_range=job["clip"],
        ent_coef=0.01,
        device="cpu",
    )
    batch = job["environments"] * job["segment_steps"]
    model.learn(batch)
    began, before = time.monotonic(), model.num_timesteps
    while time.monotonic() - began < job["seconds"]:
        model.learn(batch, reset_num_timesteps=False)
    print((model.num_timesteps - before) / (time.monotonic() - began))
    games.close()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
