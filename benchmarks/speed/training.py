"""Whole training runs, at equal work."""

from collections.abc import Iterator
from functools import partial

from speed import peers
from speed.limit import measure_limit
from speed.ours import has_bf16, training_rate
from speed.peers import SAMPLE_FACTORY, SB3
from speed.tables import LIMIT, OURS, Contender, Table, interleave
from speed.work import CARTPOLE, INVADERS, PONG, RECIPE, Work

_BF16 = f"{OURS}, bf16"
_PONG_MARKS = {1: 2.3, 4: 1.7}


def training(options) -> Iterator[Table]:
    """PPO on Pong and on CartPole, beside Stable-Baselines3, Sample Factory and the limit."""
    for epochs in options.epochs:
        title = f"Training on Pong, Nature CNN, {epochs} epoch{'s' * (epochs > 1)}"
        yield _compare(options, title, PONG.but({"algorithm.epochs": epochs}), _PONG_MARKS.get(epochs), 0.9)
    options = options.shortened(2)
    yield _compare(options, "Training on 64 CartPoles, 1 epoch", CARTPOLE, 2, None)
    if not options.quick:
        work = CARTPOLE.but({"env.count": 512, "algorithm.segment_steps": 4})  # The batch is the same.
        yield _compare(options, "Training on 512 CartPoles, 1 epoch", work, 2, None)


def busy_game(options) -> Iterator[Table]:
    """The same on Space Invaders, whose screens have far fewer repeats for simmaster to skip."""
    work = INVADERS.but({"algorithm.epochs": 1})
    yield _compare(options, "Training on Space Invaders, Nature CNN, 1 epoch", work, None, None)


def deterministic(options) -> Iterator[Table]:
    """Pong with run.deterministic and without."""
    for work in (RECIPE, *(PONG.but({"algorithm.epochs": epochs}) for epochs in options.epochs)):
        modes = {"deterministic": work.but({"run.deterministic": True}), "normal": work}
        title = f"Deterministic {work.config}, epochs={work.job['epochs']}"
        table = interleave(title, {mode: _ours(options, each) for mode, each in modes.items()}, options.rounds)
        table.compare("deterministic", "normal", at_least=0.85)
        yield table


def _compare(options, title: str, work: Work, lead: float | None, share: float | None) -> Table:
    work = work.but({"run.device": options.device})
    contenders = {OURS: _ours(options, work, work.observation), **peers.enter(options, work.job, SB3, SAMPLE_FACTORY)}
    if options.device == "cpu":
        contenders[LIMIT] = Contender(partial(measure_limit, work, work.job["epochs"], options.seconds / 6))
    if work.game != "CartPole" and not options.quick and has_bf16(options.device):
        contenders[_BF16] = _ours(options, work.but({"run.precision": "bf16"}), work.observation)
    table = interleave(title, contenders, options.rounds)
    table.compare(OURS, SB3.name, SAMPLE_FACTORY.name, at_least=lead)
    table.compare(OURS, LIMIT, at_least=share)
    if _BF16 in contenders:
        table.compare(_BF16, OURS)
    return table


def _ours(options, work: Work, observation: object = None) -> Contender:
    overrides = work.overrides | {"run.device": options.device}
    return Contender(partial(training_rate, work.config, overrides, options.seconds, observation))
