import numpy as np
import pytest
import torch
from devices import DEVICES
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from simmaster.policy.cuda.staging import Staging
from simmaster.policy.tensors import as_tensor

DTYPES = st.sampled_from(["?", "u1", "u2", "i1", "i8", "f4", "f8"])


@pytest.mark.parametrize("device", DEVICES)
@given(st.lists(arrays.arrays(DTYPES, arrays.array_shapes(min_side=0)), max_size=6), st.integers(1, 200))
def test_any_arrays_arrive_whole_through_buffers_of_any_size(device, sent, buffer_bytes):
    staging = Staging(torch.device(device), buffer_bytes)
    targets = [torch.empty(array.T.shape, dtype=as_tensor(array).dtype, device=device) for array in sent]
    for array, target in zip(sent, targets, strict=True):
        staging.send(array.T, target)
    for array, received in zip(sent, staging.download(tuple(targets)), strict=True):
        np.testing.assert_array_equal(received, array.T)


def test_a_buffer_is_filled_again_only_after_its_own_copies_have_been_waited_for(monkeypatch):
    history, numbers = [], iter("AB")

    class Event:
        def __init__(self):
            self.name = next(numbers)

        def record(self, stream):
            history.append(f"mark {self.name}")

        def synchronize(self):
            history.append(f"wait {self.name}")

    monkeypatch.setattr(torch.cpu, "Event", Event)
    Staging(torch.device("cpu"), 4).send(np.arange(16, dtype=np.uint8), torch.empty(16, dtype=torch.uint8))
    assert history == ["mark A", "mark B", "wait A", "mark A", "wait B"]


def test_buffers_serve_in_inference_mode_and_out_of_it_and_take_any_view():
    staging, target = Staging(torch.device("cpu")), torch.zeros(1, dtype=torch.int64)
    with torch.inference_mode():
        staging.send(np.array(3)[None], target)
    staging.send(np.array([[4, 5]])[:, 1], target)
    assert target.item() == 5
