import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from support import PlainClient

from simmaster import BatchedPredictor, SimulatorMaster


def test_what_waits_is_batched_up_to_the_limit_and_each_gets_its_row():
    sizes, entered, release = [], threading.Event(), threading.Event()

    def fn(states, offsets):
        sizes.append(len(states))
        entered.set()
        release.wait(60)
        return states * 2, states.sum(1) + offsets

    with BatchedPredictor(fn, max_batch_size=4) as predictor:
        futures, called = [predictor.put_task([[0, 0], 100])], []
        entered.wait(60)
        futures += [predictor.put_task([[n, n], 100], called.append) for n in range(1, 7)]
        release.set()
    assert sizes == [1, 4, 2]
    assert [(f.result()[0].tolist(), f.result()[1]) for f in futures] == [([2 * n] * 2, 100 + 2 * n) for n in range(7)]
    assert called == futures[1:]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_module_gets_tensors_of_its_dtype_and_gives_arrays(dtype):
    module = torch.nn.Linear(2, 3, dtype=dtype)
    with BatchedPredictor(module) as predictor:
        row = predictor.put_task([np.array([1.0, 2.0])]).result(60)
    np.testing.assert_allclose(row, module(torch.tensor([[1.0, 2.0]], dtype=dtype))[0].detach().float(), rtol=1e-5)


def test_dict_states_are_stacked_by_key():
    with BatchedPredictor(lambda state: {"sum": state["a"] + state["b"]}) as predictor:
        assert predictor.put_task([{"a": 1, "b": 2}]).result(60) == {"sum": 3}


def test_a_failing_row_fails_alone():
    with BatchedPredictor(lambda states: states @ np.ones(2)) as predictor:
        good, bad, later = (predictor.put_task([np.ones(size)]) for size in (2, 3, 2))
        assert good.result(60) == later.result(60) == 2
        assert isinstance(bad.exception(60), ValueError)


def test_an_output_without_a_row_for_each_is_an_error():
    with BatchedPredictor(lambda states: states.sum()) as predictor, pytest.raises(ValueError, match="given 1 rows"):
        predictor.put_task([[1, 2]]).result(60)


def test_a_callbacks_exception_is_logged_and_raised_by_stop(caplog):
    predictor = BatchedPredictor(lambda states: states)
    predictor.put_task([1], lambda future: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        predictor.stop()
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(RuntimeError, match="stopped"):
        predictor.put_task([1])


def test_a_callbacks_exception_stops_the_master_that_asked(context, pipes):
    predictor = BatchedPredictor(lambda states: states)

    class Asking(SimulatorMaster):
        def _on_state(self, state, ident):
            predictor.put_task([state], lambda future: 1 / 0)

    master = Asking(*pipes)
    master.start()
    PlainClient(context, pipes).send(0, 0, False)
    for ending in (lambda: master.join(60), predictor.stop):
        with pytest.raises(ZeroDivisionError):
            ending()


def test_a_script_may_end_while_the_predictor_is_inside_torch():
    script = (
        "import simmaster, torch\n"
        "big = torch.ones(300, 300)\n"
        "predictor = simmaster.BatchedPredictor(lambda states: (big @ big)[0, :1], max_batch_size=1)\n"
        "[predictor.put_task([0]) for _ in range(100)][0].result()"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=200).returncode == 0
