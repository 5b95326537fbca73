"""How well the default settings fill the machine, when the environment is slow."""

from collections.abc import Iterator
from functools import partial

from contenders.environments import SLOW_STEP_SECONDS

from simmaster.config.loading import load_config
from simmaster.launch.limits import usable_cores

from speed.ours import training, warm_caches
from speed.tables import OURS, Contender, Sample, Table, interleave
from speed.versions import TODAY
from speed.watching import SCRIPTS

_ALLOWED = "allowed"


def slow_envs(options) -> Iterator[Table]:
    """An environment that sleeps 20 ms a step and one that computes for as long, with only env.id set."""
    for name, verb in (("Sleeping", "sleeps"), ("Computing", "computes for")):
        config = {"env": {"id": f"{SCRIPTS / 'environments.py'}:{name}"}}
        count = load_config(config).env.count
        at_once = count if name == "Sleeping" else min(count, usable_cores())
        contenders = {
            OURS: Contender(partial(_rate, config, count, options.seconds)),
            _ALLOWED: Contender(partial(Sample, at_once / SLOW_STEP_SECONDS), f"{at_once} stepping at once"),
        }
        # One round is enough, since these steps take as long on a slow machine as on a quick one.
        table = interleave(f"An environment that {verb} {1000 * SLOW_STEP_SECONDS:g} ms a step", contenders, rounds=1)
        table.compare(OURS, _ALLOWED, at_least=0.8)
        yield table


def _rate(config: dict, count: int, seconds: float) -> Sample:
    """Count the steps taken between updates, which may be many seconds apart, once every simulator has started."""
    warm_caches(TODAY)
    with training(config, {}, compile_first=False) as run:
        run.wait_for(lambda reports: reports[-1]["clients"] >= count)
        return run.rate_from_now("taken_steps", seconds, fewest_reports=2)
