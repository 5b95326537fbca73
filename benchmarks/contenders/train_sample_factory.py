"""Sample Factory's APPO, with its own Atari set-up or with MLPs. It normalises only the observations that we do."""

import torch
from progress import read_job, report
from sample_factory.algo.utils.misc import LEARNER_ENV_STEPS
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner
from sf_examples import train_gym_env
from sf_examples.atari import train_atari

if __name__ == "__main__":
    job = read_job()
    options = {
        "experiment": "benchmark",
        "device": "cpu" if job.device == "cpu" else "gpu",
        "train_for_env_steps": 10**10,
        "summaries_use_frameskip": False,
        "decorrelate_experience_max_seconds": 0,
        "decorrelate_envs_on_one_worker": False,
        "normalize_input": job.network == "mlp",
        "use_rnn": False,
        "recurrence": 1,
        "rollout": job.segment_steps,
        "batch_size": job.minibatch_size,
        "num_batches_per_epoch": job.environments * job.segment_steps // job.minibatch_size,
        "num_epochs": job.epochs,
        "num_workers": job.workers,
        "num_envs_per_worker": job.environments // job.workers,
        "worker_num_splits": 1 if job.serial else 2,
        "serial_mode": job.serial,
        "async_rl": not job.serial,
        "batched_sampling": job.batched,
    }
    arguments = [f"--{name}={value}" for name, value in options.items()]
    if job.network != "mlp":
        train_atari.register_atari_components()
        config = train_atari.parse_atari_args([f"--env=atari_{job.game.lower()}", *arguments])
    else:
        network = ["--encoder_mlp_layers", *map(str, job.hidden), "--nonlinearity=tanh"]
        network += ["--actor_critic_share_weights=False", "--adaptive_stddev=False"]
        env_id = job.env_id.replace("Hopper-v5", "Hopper-v4")  # Its Gymnasium has no v5. The robot is the same.
        register_env(env_id, train_gym_env.make_gym_env_func)
        config = train_gym_env.parse_custom_args([f"--env={env_id}", *arguments, *network])
    _, runner = make_runner(config)
    runner.policy_msg_handlers[LEARNER_ENV_STEPS].append(lambda _, message, policy: report(message[LEARNER_ENV_STEPS]))
    runner.init()
    if job.serial:
        torch.set_num_threads(job.threads)
    runner.run()
