"""simmaster's simulators and a master that does not learn. Its actions are random, or the policy's."""

import time
from contextlib import nullcontext

import numpy as np
import psutil
from progress import read_job, report

from simmaster import SimulatorMaster, launch_simulators
from simmaster.config.loading import load_config
from simmaster.launch.allocator import freed_memory_kept
from simmaster.launch.ranks import Rank
from simmaster.runtime.listening import pipes_at
from simmaster.segments import ActionColumns, OutcomeColumns
from simmaster.spaces.leaves import ROOT
from simmaster.training.rollout_buffer import RolloutBuffer
from simmaster.wire.endpoints import private_pipes


class Sampler(SimulatorMaster):
    """With a `buffer` it stores each step and cuts batches, as it would for a learner."""

    steps, choose, buffer = 0, None, None

    def _on_batch(self, batch):
        self.steps += len(batch)
        self.reply_batch(batch, action := self.choose(batch))
        if self.buffer is not None:
            self.store(batch, action)

    def store(self, batch, action):
        zeros, acted = np.zeros(len(batch), np.float32), batch.select(batch.acted)
        if len(acted):
            outcomes = OutcomeColumns(acted.reward, acted.terminated, acted.truncated, {}, zeros[: len(acted)])
            self.buffer.record_outcomes(acted.client, outcomes)
        version = np.zeros(len(batch), np.int64)
        columns = ActionColumns(batch.observation, batch.first, None, {ROOT: action}, zeros, zeros, version)
        self.buffer.record_actions(batch.client, columns, np.zeros((len(batch), 0), np.float32))
        if self.buffer.closed_rows >= 1024:
            self.buffer.take(1024)


def by_policy(config, spaces):
    from simmaster.learn.threads import prepare_thread
    from simmaster.policy.actor_critic import ActorCritic
    from simmaster.policy.predictor import Predictor

    prepare_thread()
    predictor = Predictor(ActorCritic(spaces, config.policy), np.random.default_rng(0))
    return lambda batch: predictor.predict(batch.observation, np.zeros((len(batch), 0), "f4"), None).env_action[ROOT]


def at_random(config, spaces):
    rng = np.random.default_rng(0)
    return lambda batch: rng.integers(spaces.action.n, size=len(batch))


if __name__ == "__main__":
    job = read_job()
    config = load_config(job.config)
    env = config.env.model_dump(exclude_unset=True)
    with (
        nullcontext(pipes_at("tcp://127.0.0.1:0", Rank())) if job.keys else private_pipes() as pipes,
        launch_simulators(env, job.environments, *pipes, processes=job.processes, keys=job.keys) as spaces,
    ):
        master = Sampler(*pipes, keys=job.keys)
        master.choose = (by_policy if job.with_policy else at_random)(config, spaces)
        master.buffer = RolloutBuffer(32, 2 * job.environments) if job.stores else None
        with freed_memory_kept(), master:
            while master.is_alive():
                time.sleep(0.25)
                if master.steps and len(master.clients) == job.environments:  # Some simulators start later.
                    sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent  # Both ways, with TCP's headers.
                    report(master.steps, master_seconds=time.process_time(), loopback_bytes=sent)
