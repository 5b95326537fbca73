"""Show how much of their speed eight plain clients keep while a ninth floods the master with valid messages.

python benchmarks/flood.py [--seconds 3] [--rounds 3] [--masters hooks batches training]

Each kind of master is measured with each kind of flood, in turns with no flood. It exits with status 1 if the clients
keep less than half of their steps a second.
"""

import argparse
import itertools
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.synchronize import Event

import numpy as np
import zmq
from live_run import LiveRun

from simmaster import SimulatorMaster, dumps

CLIENTS = 8
STATE = [0.0] * 4
FLOODS = {
    "states": [["request", STATE, 0.0, False]],
    "episodes": [["request", STATE, 0.0, False], ["request", STATE, 1.0, True]],
    "feeds": [["request", STATE, 0.0, False], *[["feed", 0, 1.0, 0.0, 0.0]] * 99],
}
MASTERS = ("hooks", "batches", "training")
SPAWN = multiprocessing.get_context("spawn")


class Hooks(SimulatorMaster):
    def _on_state(self, state, ident):
        self.reply(ident, 0)

    def _on_episode_over(self, ident):
        pass

    def _window_sample(self, *feed):
        pass


class Batches(Hooks):
    def _on_batch(self, batch):
        self.reply_batch(batch, np.zeros(len(batch), int))


def serve(kind: type[SimulatorMaster], pipes: tuple[str, str]) -> None:
    with kind(*pipes) as master:
        master.join()


def flood(pipes: tuple[str, str], messages: list[list], switch: Event) -> None:
    """Send as fast as the master reads, whenever the switch is on."""
    context = zmq.Context()
    push, dealer = context.socket(zmq.PUSH), context.socket(zmq.DEALER)
    push.sndhwm, push.sndbuf, dealer.identity = 64, 4096, b"flood"  # So that a flood ends soon after it is stopped.
    push.connect(pipes[0])
    dealer.connect(pipes[1])
    for message in itertools.cycle([dumps([b"flood", *fields]) for fields in messages]):
        switch.wait()
        push.send(message)


@contextmanager
def background(function, *arguments) -> Iterator[None]:
    process = SPAWN.Process(target=function, args=arguments)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


@contextmanager
def master_of(kind: str) -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        if kind == "training":
            with LiveRun(folder, "simulators.launcher=none", "run.stop_at_return=null") as run:
                host, _, port = run.address.rpartition(":")
                yield run.address, f"{host}:{int(port) + 1}"
        else:
            pipes = f"ipc://{folder}/c2s", f"ipc://{folder}/s2c"
            with background(serve, {"hooks": Hooks, "batches": Batches}[kind], pipes):
                yield pipes


class Clients:
    """Plain clients that each wait for an action before they send another state."""

    def __init__(self, context: zmq.Context, pipes: tuple[str, str]) -> None:
        self._poller, self._lines = zmq.Poller(), {}
        for number in range(CLIENTS):
            push, dealer = context.socket(zmq.PUSH), context.socket(zmq.DEALER)
            dealer.identity = ident = b"client-%d" % number
            push.connect(pipes[0])
            dealer.connect(pipes[1])
            self._poller.register(dealer, zmq.POLLIN)
            self._lines[dealer] = push, dumps([ident, "request", STATE, 1.0, False])
            push.send(self._lines[dealer][1])
        if not self._poller.poll(120_000):
            sys.exit("the master never answered")

    def steps_per_second(self, seconds: float) -> float:
        steps, deadline = 0, time.monotonic() + seconds
        while time.monotonic() < deadline:
            for dealer, _ in self._poller.poll(100):
                dealer.recv()
                push, request = self._lines[dealer]
                push.send(request)
                steps += 1
        return steps / seconds


def measure(clients: Clients, switch: Event, seconds: float, rounds: int) -> tuple[float, float]:
    """The median steps a second without the flood, and with it."""
    calm, flooded = [], []
    for _ in range(rounds):
        for rates, flip in ((calm, switch.clear), (flooded, switch.set)):
            flip()
            clients.steps_per_second(seconds / 2)
            rates.append(clients.steps_per_second(seconds))
    return statistics.median(calm), statistics.median(flooded)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=3, help="for each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--masters", nargs="+", choices=MASTERS, default=MASTERS)
    options, ratios = parser.parse_args(), []
    print(f"{'master':10}{'flood':10}{'calm':>10}{'flooded':>10}{'kept':>7}")
    for kind, (name, messages) in itertools.product(options.masters, FLOODS.items()):
        switch = SPAWN.Event()
        with master_of(kind) as pipes, background(flood, pipes, messages, switch), zmq.Context() as context:
            context.linger = 0
            clients = Clients(context, pipes)
            calm, flooded = measure(clients, switch, options.seconds, options.rounds)
        ratios.append(flooded / calm)
        print(f"{kind:10}{name:10}{calm:10,.0f}{flooded:10,.0f}{ratios[-1]:7.2f}", flush=True)
    if min(ratios) < 0.5:
        sys.exit(1)


if __name__ == "__main__":
    main()
