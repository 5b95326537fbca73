"""Single-state requests served each second: a trivial subclass against the loop that one would write by hand.

The bare loop has tensorpack's design: one thread reads PULL, and another takes replies from a queue to ROUTER.
One load process keeps a request outstanding for each of its clients.
"""

import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import msgpack
import numpy as np
import zmq

from simmaster import SimulatorMaster, dumps
from simmaster.launch.process import Process, stop_all
from simmaster.wire.client import ClientSockets, MasterEndpoint
from simmaster.wire.endpoints import private_pipes

from speed.tables import OURS, Contender, Sample, Table, interleave

CLIENTS = 32
BARE = "bare pyzmq"


class Trivial(SimulatorMaster):
    def _on_state(self, state, ident):
        self.reply(ident, 0)


@contextmanager
def bare_loop(pipe_c2s: str, pipe_s2c: str):
    """It decodes the state, as any real master must, and checks nothing."""

    def as_array(fields: dict):
        return np.frombuffer(fields[b"data"], fields[b"type"]).reshape(fields[b"shape"])

    def serve() -> None:
        with pull, suppress(zmq.ContextTerminated):
            while True:
                ident, *_ = msgpack.unpackb(pull.recv(), object_hook=as_array)
                replies.put([ident, msgpack.packb(0)])
        replies.put(None)

    def send() -> None:
        with router, suppress(zmq.ContextTerminated):
            while reply := replies.get():
                router.send_multipart(reply)

    context, replies = zmq.Context(), queue.Queue(100)
    context.linger = 0
    pull, router = context.socket(zmq.PULL), context.socket(zmq.ROUTER)
    pull.bind(pipe_c2s)
    router.bind(pipe_s2c)
    for job in (serve, send):
        threading.Thread(target=job, daemon=True).start()
    yield
    context.term()


def load(pipes, seconds: float) -> float:
    context = zmq.Context()
    clients = []
    for number in range(CLIENTS):
        ident = b"client-%d" % number
        line = ClientSockets(context, MasterEndpoint(pipes), ident)
        clients.append((line.push, line.dealer, dumps([ident, np.zeros(4, np.float32), 1.0, False])))
    time.sleep(0.5)  # The bare loop loses replies to a DEALER that has not connected yet.
    for push, _, request in clients:
        push.send(request)
    rate = 0.0
    for period in (seconds / 4, seconds):  # The first is the warm-up.
        began, rounds = time.monotonic(), 0
        while time.monotonic() - began < period:
            for push, dealer, request in clients:
                dealer.recv()
                push.send(request)
            rounds += 1
        rate = rounds * CLIENTS / (time.monotonic() - began)
    context.destroy()
    return rate


def measure(master, seconds: float) -> Sample:
    with private_pipes() as pipes, master(*pipes):
        process = Process("load", partial(load, pipes, seconds))
        try:
            if not process.wait(2 * seconds + 60) or process.failure:
                raise RuntimeError(process.failure or "the load got no reply")
            return Sample(process.result)
        finally:
            stop_all([process])


def requests(options) -> Iterator[Table]:
    """One state a message: a trivial subclass, beside a bare pyzmq loop."""
    masters, seconds = {OURS: Trivial, BARE: bare_loop}, options.seconds / 12
    contenders = {name: Contender(partial(measure, master, seconds)) for name, master in masters.items()}
    table = interleave(f"{CLIENTS} plain clients", contenders, 2 * options.rounds + 1, "requests a second")
    table.compare(OURS, BARE, at_least=1)
    yield table
