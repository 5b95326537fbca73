import os
import pickle
import signal
import time
from contextlib import closing
from pathlib import Path

import pytest

from simmaster.launch.child import ChildError, ChildTimeout, InlineChild, SupervisedChild


def worker_class():
    class Worker:
        def __init__(self, parent=None):
            self.parent, self.total = parent, 0

        def add(self, number):
            self.total += number
            return self.total

        def work(self, seconds):
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                self.parent.heartbeat()
                time.sleep(0.01)

        def hang(self):
            time.sleep(3600)

        def die(self):
            os.kill(os.getpid(), signal.SIGKILL)

        def close(self):
            Path("closed").touch()

    return Worker


@pytest.mark.parametrize("inline", [False, True])
def test_an_object_keeps_its_state_between_calls_and_is_closed_at_the_end(inline):
    with closing(InlineChild(worker_class()()) if inline else SupervisedChild("child", worker_class())) as child:
        assert child.call("add", 2, timeout=60) == 2
        child.submit("add", 3, timeout=60)
        assert child.is_busy != inline
        assert (child.poll(60), child.is_busy, child.poll()) == (5, False, None)
    assert Path("closed").exists()


def test_heartbeats_put_off_the_time_limit_and_silence_is_reported_with_the_stack():
    with closing(SupervisedChild("child", worker_class())) as child:
        child.send(pickle.dumps(("add", 1)))
        assert child.call("add", 1, timeout=60) == 2  # The earlier result is dropped.
        child.call("work", 1.3, timeout=1)
        with pytest.raises(ChildTimeout, match="in hang"):
            child.call("hang", timeout=0.2)


def test_a_frozen_child_cannot_block_a_long_request_and_its_death_is_noticed():
    with closing(SupervisedChild("child", worker_class())) as child:
        os.kill(child.pid, signal.SIGSTOP)
        child.submit("add", bytes(1 << 22))
        assert child.poll() is None
        os.kill(child.pid, signal.SIGKILL)
        for _ in ("during a call", "while it is idle"):
            with pytest.raises(ChildError, match="killed by signal 9") as caught:
                child.poll(60)
            assert caught.value.was_killed


@pytest.mark.parametrize(("method", "cause"), [("die", "killed by signal 9"), ("add", "TypeError")])
def test_a_failure_that_stems_from_a_killed_grandchild_counts_as_a_kill(method, cause):
    worker = worker_class()

    def delegate():
        try:
            SupervisedChild("grandchild", worker).call(method, timeout=60)
        except ChildError as error:
            raise RuntimeError(str(error)) from None

    with closing(SupervisedChild("child", lambda parent: delegate)) as child:
        with pytest.raises(ChildError, match=cause):
            child.call("__call__", timeout=60)
        assert child.was_killed == (method == "die")
