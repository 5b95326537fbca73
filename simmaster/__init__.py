"""Actor-learner reinforcement learning: many simulators, one master, a batched predictor.

The names exported here, by `simmaster.service`, `simmaster.window` and `simulators` are the public Python
interface; all else is private. They resolve on first use, so that a simulator process never imports torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_HOMES = {
    "Algorithm": "algorithms.algorithm",
    "BatchedPredictor": "master.batched_predictor",
    "ConfigError": "errors",
    "Distribution": "policy.distributions",
    "MultiprocessingEnv": "envs.multiprocessing.env",
    "OffPolicyAlgorithm": "algorithms.off_policy",
    "PPO": "algorithms.ppo",
    "Policy": "policy.policy",
    "RunError": "errors",
    "SimulatorMaster": "master.master",
    "SimulatorProcess": "simulators.process",
    "SimulatorProcessBase": "simulators.process",
    "SimulatorProcessStateExchange": "simulators.process",
    "TrainingMaster": "training.master",
    "TransitionExperience": "master.hooks",
    "compare": "comparison.compare",
    "dumps": "wire.codec",
    "evaluate": "tools.evaluation",
    "export": "tools.export",
    "launch_simulators": "simulators.startup",
    "load_policy": "tools.standalone",
    "loads": "wire.codec",
    "make_policy": "tools.standalone",
    "sweep": "sweeps.sweep",
    "train": "runtime.train",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
