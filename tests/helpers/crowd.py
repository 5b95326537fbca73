"""Crowds of connections, and servers that may open only 1,024 files."""

import resource
import socket
from contextlib import ExitStack, contextmanager

import zmq

from simmaster import dumps
from simmaster.config.addresses import Address

LIMIT = 1024


def limit_files(hard=LIMIT):
    """For `preexec_fn`: as after `ulimit -Sn 1024`, with this hard limit."""
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (LIMIT, hard))


def allow_a_crowd():
    """Let this process hold the clients' ends."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8 * LIMIT)), hard))


@contextmanager
def idle_connections(address, count=1040):
    """Connections that never say anything."""
    allow_a_crowd()
    with ExitStack() as connections:
        yield [connections.enter_context(socket.create_connection(Address.parse(address), 60)) for _ in range(count)]


@contextmanager
def plain_clients(pipes, count=520, state=0):
    """The DEALERs of clients that have each sent a first state."""
    allow_a_crowd()
    context, sockets = zmq.Context(), []
    context.set(zmq.MAX_SOCKETS, 3 * count)
    try:
        for number in range(count):
            sockets += (push := context.socket(zmq.PUSH)), (dealer := context.socket(zmq.DEALER))
            dealer.identity = ident = b"plain-%d" % number
            push.connect(pipes[0])
            dealer.connect(pipes[1])
            push.send(dumps([ident, "request", state, None, False]))
        yield sockets[1::2]
    finally:
        context.destroy(linger=0)


def answered(dealers):
    return sum(bool(dealer.poll(0)) for dealer in dealers)
