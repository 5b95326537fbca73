"""The registry of shipped algorithms: where each one's config keys and implementation are.

An entry holds references and not classes, so that a config can be checked before torch is imported.
"""

import pkgutil
from typing import Any, NamedTuple


class Shipped(NamedTuple):
    keys: str
    """Its `AlgorithmConfig`, which also says what else it needs."""
    implementation: str


ALGORITHMS = {
    "ppo": Shipped("config.algorithms:PPOConfig", "algorithms.ppo:PPO"),
    "impala": Shipped("config.algorithms:ImpalaConfig", "algorithms.impala:Impala"),
    "ba3c": Shipped("config.algorithms:BA3CConfig", "algorithms.ba3c:BA3C"),
    "sac": Shipped("config.off_policy:SACConfig", "algorithms.sac:SAC"),
    "dqn": Shipped("config.off_policy:DQNConfig", "algorithms.dqn:DQN"),
    "finite_differences": Shipped(
        "finite_differences.keys:FiniteDifferencesConfig", "finite_differences.learner:FiniteDifferenceLearner"
    ),
}


def load(reference: str) -> Any:
    """Import the object that `module:name` refers to, where the module is one of simmaster's."""
    return pkgutil.resolve_name(f"simmaster.{reference}")
