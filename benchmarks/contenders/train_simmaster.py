"""simmaster's training, as the command does it."""

import os

from progress import read_job, report

import simmaster

if __name__ == "__main__":
    job = read_job()
    overrides = job.overrides | {"run.dir": f"{os.environ['TMPDIR']}/run"}
    try:
        simmaster.train(job.config, overrides, lambda run, now: report(**now | {"steps": now["learned_steps"]}))
    except (simmaster.ConfigError, simmaster.RunError) as error:
        raise SystemExit(error) from None
