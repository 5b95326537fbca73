"""EnvPool with random actions. With a `batch` below its number of environments, it is asynchronous."""

import envpool
import numpy as np
from progress import read_job, report_for_ever


def step() -> int:
    *_, info = pool.recv()
    pool.send(rng.integers(actions, size=job.batch), info["env_id"])
    return job.batch


if __name__ == "__main__":
    job, rng = read_job(), np.random.default_rng(0)
    name = "Pong-v5" if job.game == "Pong" else f"{job.game}-v1"
    pool = envpool.make_gymnasium(name, num_envs=job.environments, batch_size=job.batch, num_threads=job.threads)
    actions = pool.action_space.n
    pool.async_reset()
    report_for_ever(step)
