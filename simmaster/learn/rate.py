"""Adam's rate: a schedule, times a factor that may follow the policy's movement."""

from simmaster.config.values import Scheduled, value_at

_STEP = 1.5
_LOWEST, _HIGHEST = 1e-6, 1e-2


class Rate:
    """With a `kl_target`, the rate falls after an update whose KL is over twice that, and rises if it is under half."""

    def __init__(self, schedule: Scheduled, kl_target: Scheduled | None) -> None:
        self.factor = 1.0
        self._schedule, self._kl_target = schedule, kl_target

    def at(self, steps: int) -> float:
        """The rate once this many rows have been learned from."""
        return float(self.factor * value_at(self._schedule, steps))

    def adapt(self, kl: float, steps: int) -> None:
        """Take note of an update. The factor never carries the rate out of a safe range, or further out."""
        if self._kl_target is None or not (rate := self.at(steps)):
            return
        if kl > 2 * (target := value_at(self._kl_target, steps)):
            self.factor *= min(1.0, max(1 / _STEP, _LOWEST / rate))
        elif kl < target / 2:
            self.factor *= max(1.0, min(_STEP, _HIGHEST / rate))
