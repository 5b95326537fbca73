"""Logging to Weights & Biases, offline. Nothing leaves this machine until you run `wandb sync`.

pip install wandb
python examples/wandb_logging.py
"""

import os

import simmaster

os.environ["WANDB_ERROR_REPORTING"] = "false"  # It is read on import.

import wandb

with wandb.init(project="simmaster", mode="offline") as board:

    def log(run, metrics):
        board.config.setdefaults(run.config)
        board.log(metrics, step=metrics["steps"])

    board.summary.update(simmaster.train("cartpole.yaml", {"run.steps": 5000}, [log]))
