"""Waiting on conditions, and reading what a run left."""

import json
import time
from pathlib import Path

import psutil
import safetensors


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(0.01)
    return result


def alive(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if running(process)]


def lines(run_dir, log):
    path = Path(run_dir, f"{log}.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def summary(run_dir):
    return json.loads(Path(run_dir, "summary.json").read_text())


def checkpoint(run_dir, name=None):
    """The tensors and facts of the latest checkpoint, or of the named one."""
    folder = Path(run_dir, "checkpoints")
    with safetensors.safe_open(folder / name if name else max(folder.glob("step-*")), "pt") as file:
        assert file.metadata()["format"] == "1"
        return {key: file.get_tensor(key) for key in file.keys()}, json.loads(file.metadata()["run"])  # noqa: SIM118


def trained_policy(run_dir):
    """The policy, rebuilt from the latest checkpoint alone."""
    from simmaster.config.loading import load_config
    from simmaster.config.yaml_text import Document
    from simmaster.policy.policy import Policy
    from simmaster.wire.spaces import Spaces

    tensors, facts = checkpoint(run_dir)
    config = load_config(Document(facts["config"], "checkpoint").value, {"env.id": "unused"})
    policy, prefix = Policy(Spaces.build(facts["spaces"]["default"]), config.policy), "default/policy."
    policy.load_state_dict({key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)})
    return policy.requires_grad_(False)
