"""Whole training runs at equal work, beside the peers and the limit."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from speed import peers
from speed.limit import measure_limit
from speed.ours import has_bf16, training_rate
from speed.peers import SAMPLE_FACTORY, SB3, SBX, Peer
from speed.tables import LIMIT, OURS, Contender, Table, interleave, note
from speed.versions import Version, both
from speed.work import CARTPOLE, HOPPER, INVADERS, PONG, RECIPE, Work

_MLP_PEERS = (SB3, SBX, SAMPLE_FACTORY)
_CNN_PEERS = (SB3, SAMPLE_FACTORY)  # SBX runs its CNN once for the actor and again for the critic: twice the work.
_PONG_MARKS = {1: 2.3, 4: 1.7}


class Race(NamedTuple):
    """Work for us and the peers, and the multiple of the fastest peer's speed that we aim for."""

    title: str
    work: Work
    peers: Sequence[Peer]
    mark: float | None


def mlp(options) -> Iterator[Table]:
    """PPO with small networks on CartPole and Hopper, beside Stable-Baselines3, SBX, Sample Factory and the limit."""
    for race in _mlp_races(options):
        yield _run(options.shortened(2), race)


def pong(options) -> Iterator[Table]:
    """PPO on Pong with the Nature CNN, beside the earlier commit, Stable-Baselines3, Sample Factory and the limit."""
    for race in _pong_races(options):
        yield _run(options, race, options.earlier)


def busy_game(options) -> Iterator[Table]:
    """The same on Space Invaders, whose screens have far fewer repeats for simmaster to skip."""
    yield _run(options, Race("Space Invaders, Nature CNN, 1 epoch", INVADERS.with_epochs(1), _CNN_PEERS, None))


def find_peers_settings(options) -> None:
    """Hold the trials that the `mlp` and `pong` suites would otherwise begin with."""
    for race in (*_mlp_races(options), *_pong_races(options)):
        peers.enter(options, _on_device(options, race.work).job, *race.peers)


def precision(options) -> Iterator[Table]:
    """The Nature CNN in bf16 and in fp32, where the device has instructions for bf16."""
    if not has_bf16(options.device):
        note("The precision suite is left out, since this device has no instructions for bf16.")
        return
    for work in (PONG, INVADERS):
        modes = {name: work.with_epochs(1).but({"run.precision": name}) for name in ("bf16", "fp32")}
        table = _modes(options, f"Precision on {work.game}, Nature CNN, 1 epoch", modes)
        table.compare(*modes)
        yield table


def deterministic(options) -> Iterator[Table]:
    """Pong and CartPole with run.deterministic and without."""
    for work in (RECIPE, *map(PONG.with_epochs, options.epochs), Work("CartPole", "cartpole.yaml", {}), CARTPOLE):
        modes = {"deterministic": work.but({"run.deterministic": True}), "normal": work}
        title = f"Deterministic {work.config}, {work.job['environments']} environments, {_epochs(work.job['epochs'])}"
        table = _modes(options, title, modes)
        table.compare(*modes, at_least=0.85)
        yield table


def _mlp_races(options) -> Iterator[Race]:
    yield Race("64 CartPoles, 10 epochs", CARTPOLE, _MLP_PEERS, 3.5)
    if options.quick:
        return
    yield Race("64 CartPoles, 1 epoch", CARTPOLE.with_epochs(1), _MLP_PEERS, 1.7)
    if find_spec("mujoco"):
        yield Race("64 Hoppers, 10 epochs", HOPPER, _MLP_PEERS, 3)
    else:
        note("Hopper is left out, since it needs the mujoco extra.")


def _pong_races(options) -> Iterator[Race]:
    for epochs in options.epochs:
        yield Race(
            f"Pong, Nature CNN, {_epochs(epochs)}", PONG.with_epochs(epochs), _CNN_PEERS, _PONG_MARKS.get(epochs)
        )


def _run(options, race: Race, earlier: Version | None = None) -> Table:
    work = _on_device(options, race.work)
    contenders = both(earlier, partial(training_rate, work, options.seconds))
    contenders |= peers.enter(options, work.job, *race.peers)
    if options.device == "cpu":
        contenders[LIMIT] = Contender(partial(measure_limit, work.job))
    table = interleave(f"PPO on {race.title}", contenders, options.rounds, "steps a second at equal work")
    table.compare(OURS, *(peer.name for peer in race.peers), at_least=race.mark)
    if earlier:
        table.compare(OURS, earlier.name, at_least=earlier.mark(1))
    table.compare(OURS, LIMIT)
    return table


def _modes(options, title: str, modes: dict[str, Work]) -> Table:
    rates = {name: partial(training_rate, _on_device(options, work), options.seconds) for name, work in modes.items()}
    return interleave(title, {name: Contender(rate) for name, rate in rates.items()}, options.rounds)


def _on_device(options, work: Work) -> Work:
    return work.but({"run.device": options.device})


def _epochs(count: int) -> str:
    return "1 epoch" if count == 1 else f"{count} epochs"
