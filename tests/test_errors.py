import pickle
import signal
import tracemalloc

import pytest

from simmaster.errors import Interrupted, brief, brief_name
from simmaster.wire.codec import WireError
from simmaster.wire.messages import parse


def test_a_name_is_shown_as_text_but_other_bytes_are_not():
    assert brief_name([b"alice:bot", b"a\nb", b"\xff"]) == r"['alice:bot', 'a\nb', '\\xff']"
    assert brief(b"hello") == "b'hello'"


def test_naming_a_large_wrong_value_allocates_nothing():
    value = bytes(10_000_000)
    tracemalloc.start()
    with pytest.raises(WireError, match="none of the protocol's forms"):
        parse(value)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1_000_000


def test_an_interruption_can_come_back_from_another_process():
    copy = pickle.loads(pickle.dumps(Interrupted(signal.SIGTERM)))
    assert (copy.signal, str(copy)) == (signal.SIGTERM, "interrupted by SIGTERM")
