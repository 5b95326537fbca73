import gc
import multiprocessing
import subprocess
import sys
from contextlib import ExitStack, closing, suppress

import psutil
import pytest
import zmq
from hypothesis import HealthCheck, settings
from support import alive, wait_for

from simmaster.kernels.loading import FAMILIES, Kernels
from simmaster.wire.endpoints import private_pipes

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# With Python 3.14's default, a library's lock would start a process that outlives the test. simmaster uses neither.
multiprocessing.set_start_method("fork", force=True)


@pytest.fixture(autouse=True, scope="session")
def trusting_no_run_of_the_real_users(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True, scope="session")
def kernels_in_the_cache():
    """So that every run takes the path that a user's second run would, whichever test comes first."""
    for family in FAMILIES:
        with closing(Kernels([family])) as kernels:
            kernels.are_ready()
            kernels.wait()
            assert kernels.are_ready()


@pytest.fixture(autouse=True)
def older_objects_frozen():
    """Each run ends with a full garbage collection, which would visit every object of pytest's and of every library."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def in_an_empty_folder_leaving_no_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    wait_for(lambda: not alive(psutil.Process().children(recursive=True)), 10)


class KeepingContext(zmq.Context):
    """Keeps its sockets open until it is destroyed, as simmaster's own code does.

    The garbage collector would drop what a socket has not yet sent. It may also close a monitor before the socket
    that it watches, and ZeroMQ's one I/O thread then waits for ever to report that socket's next event.
    """

    kept: list

    def socket(self, *arguments, **options):
        self.kept.append(super().socket(*arguments, **options))
        return self.kept[-1]


@pytest.fixture
def context():
    context = KeepingContext()
    context.kept = []
    yield context
    context.destroy(linger=0)


@pytest.fixture
def pipes():
    with private_pipes() as addresses:
        yield addresses


@pytest.fixture
def learned(monkeypatch):
    """The batches that reach the learner."""
    from simmaster.learn.learner import Learner

    batches, update = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda self, s, *rest: batches.append(s) or update(self, s, *rest))
    return batches


@pytest.fixture
def states(monkeypatch):
    """The learner's state before each update."""
    from simmaster.learn.learner import Learner

    seen, update = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda self, *rest: seen.append(self.state_dict()) or update(self, *rest))
    return seen


@pytest.fixture
def frequent_reports(monkeypatch):
    monkeypatch.setattr("simmaster.runtime.recorder._REPORT_SECONDS", 0.05)


@pytest.fixture
def serve():
    """Starts a real trainer service, and gives its process, with its `address`."""

    def start(*flags):
        command = [sys.executable, "-m", "simmaster", "serve-trainer", "--port", "0", *map(str, flags)]
        server = servers.enter_context(psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        servers.callback(kill, server)
        server.address = server.stdout.readline().split()[-1]
        return server

    def kill(server):
        with suppress(psutil.NoSuchProcess):
            server.kill()

    with ExitStack() as servers:
        yield start
