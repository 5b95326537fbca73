"""`simmaster serve-trainer` and its client: a server that runs PPO updates on rollouts from any framework.

The design is from HumanCompatibleAI's better-adversarial-defenses. `docs/service.md` explains it.
"""

from simmaster.service.client import TrainerClient
from simmaster.service.external import train_external
from simmaster.service.protocol import ServiceError

__all__ = ["ServiceError", "TrainerClient", "train_external"]
