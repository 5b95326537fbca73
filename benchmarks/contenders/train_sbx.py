"""SBX's PPO or SAC, which are Stable-Baselines3's on JAX, with an MLP for the actor and one for each critic."""

import os
import sys
from pathlib import Path

import jax
import sbx
import torch
from progress import read_job
from sb3_shared import FOR_EVER, Reporting, ReportingSAC, normalized_envs, ppo_arguments, raw_envs, sac_arguments


class PPO(Reporting, sbx.PPO):
    pass


class SAC(ReportingSAC, sbx.SAC):
    pass


if __name__ == "__main__":
    job = read_job()
    torch.set_num_threads(1)  # Torch only holds its rollouts.
    os.environ["PJRT_NPROC"] = str(job.threads)  # XLA sizes its thread pools by this, when it is first used.
    jax.config.update("jax_cpu_enable_async_dispatch", job.async_dispatch)
    jax.config.update("jax_compilation_cache_dir", str(Path(sys.prefix, "compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if job.algorithm == "sac":
        SAC("MlpPolicy", raw_envs(job), **sac_arguments(job)).learn(FOR_EVER)
    envs = normalized_envs(job)
    model = PPO("MlpPolicy", envs, policy_kwargs={"net_arch": job.hidden}, **ppo_arguments(job))
    # This shape would otherwise be compiled when an episode first meets its time limit, which is in the timed part.
    model.vf.apply(model.policy.vf_state.params, envs.reset()[:1]).flatten()
    model.learn(FOR_EVER)
