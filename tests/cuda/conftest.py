import weakref
from types import SimpleNamespace

import pytest
import torch
from stand_in import plugged_in


@pytest.fixture
def stand_in():
    """The stand-in GPU. A test that means to provoke it must clear its `faults`."""
    if torch.cuda.is_available():
        pytest.skip("the stand-in is for machines without a GPU")
    with plugged_in() as device:
        yield device
    assert device.faults == []


@pytest.fixture
def gpu(request):
    """Makes `cuda` work: on the real GPU if there is one, and otherwise on the stand-in."""
    if not torch.cuda.is_available():
        request.getfixturevalue("stand_in")


@pytest.fixture
def graphs(gpu, monkeypatch):
    """Counts the CUDA graphs that are `made` and their `replays`, and has those that are still `alive`."""
    seen = SimpleNamespace(made=0, replays=0, alive=weakref.WeakSet())

    class Counted(torch.cuda.CUDAGraph):
        def __init__(self):
            super().__init__()
            seen.made += 1
            seen.alive.add(self)

        def replay(self):
            seen.replays += 1
            super().replay()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Counted)
    return seen
