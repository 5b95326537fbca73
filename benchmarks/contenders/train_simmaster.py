"""simmaster's training, by whichever version of it is first on the path."""

import os

from progress import read_job, report

import simmaster
from simmaster.config.loading import load_config


def tell(run, metrics) -> None:
    report(**metrics | {"steps": metrics["learned_steps"], "taken_steps": metrics["steps"]})


if __name__ == "__main__":
    job = read_job()
    overrides = job.overrides | {"run.dir": f"{os.environ['TMPDIR']}/run"}
    try:
        # An earlier version has no such key, and a config that sets it is left as it is.
        if job.compile_first and getattr(load_config(job.config, overrides).run, "compile", None) == "auto":
            overrides["run.compile"] = True
        simmaster.train(job.config, overrides, tell)
    except (simmaster.ConfigError, simmaster.RunError) as error:
        raise SystemExit(error) from None
