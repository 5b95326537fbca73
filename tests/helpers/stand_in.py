"""A stand-in for a GPU, on which a torch without CUDA runs our CUDA path and finds its mistakes.

Tensors stay on the CPU, but their storages are tagged, and they say that they are on `cuda:0`. As a GPU does, the
stand-in refuses to mix devices, to give NumPy its memory, and to wait during a capture. Unlike a GPU, it also refuses
every race: two streams that touch the same bytes, one of them writing, with no wait between them.
It cannot show what real kernels, the caching allocator or NCCL do.
"""

import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import pytest
import torch
from torch import Tag, Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
gpu = None  # The `StandIn` that is plugged in.


class Memory:
    """The tag of a storage that is on the GPU, or is pinned. It has the accesses that may not have finished."""

    def __init__(self, on_gpu):
        self.on_gpu, self.accesses = on_gpu, {}  # From (stream, writes, first byte, end) to a time on that stream.


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        while _functorch.is_functorch_wrapped_tensor(tensor):
            tensor = _functorch.get_unwrapped(tensor)
        return tensor if tensor.is_mkldnn else tensor.untyped_storage()  # Packed weights hide their storage.


def memory_of(tensor):
    return getattr(storage_of(tensor), "memory", None)


def is_on_gpu(tensor):
    return getattr(memory_of(tensor), "on_gpu", False)


def tensors_in(nest):
    found = []
    for item in nest if isinstance(nest, (list, tuple)) else [nest]:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += tensors_in(item)
    return found


class Stream:
    """Its `clock` counts, for each stream, the operations that its next one is sure to follow."""

    def __init__(self, device=None, priority=0):
        self.clock = Counter()

    def wait_stream(self, other):
        with gpu.lock:
            self.clock |= other.clock

    def synchronize(self):
        gpu.wait(self.clock)


class Event:
    def __init__(self):
        self.clock = Counter()

    def record(self, stream=None):
        self.clock = (stream or gpu.stream).clock.copy()

    def synchronize(self):
        gpu.wait(self.clock)


class Graph:
    """The operations of a capture. A replay repeats them on the same tensors, and runs none of the Python between."""

    def __init__(self):
        self.operations, self.is_spoilt = [], False
        self.overwritten = []  # A real capture runs nothing, so what this one writes is put back when it ends.

    def pool(self):
        return None

    def replay(self):
        with torch.no_grad():
            for operation, outputs in self.operations:
                for output, result in zip(outputs, tensors_in(operation()), strict=True):
                    if storage_of(output) is not storage_of(result):
                        output.copy_(result)

    def reset(self):
        if self.operations and gpu is not None and gpu.capture not in (None, self):
            gpu.capture.is_spoilt = True
        self.operations = []

    __del__ = reset


class StandIn:
    """The state of the device. `faults` keeps each refusal, in case the code under test swallows the exception."""

    def __init__(self):
        self.lock, self.thread = threading.RLock(), threading.local()
        self.default_stream = Stream()
        self.queued, self.finished = Counter(), Counter()  # Each stream's operations, and those waited for.
        self.generator, self.faults = torch.Generator(), []
        self.capture = self.capturing_stream = None
        self.has_kernels, self.free_bytes = True, 1 << 29

    @property
    def stream(self):
        return getattr(self.thread, "stream", self.default_stream)

    @property
    def is_capturing(self):
        return self.stream is self.capturing_stream

    def refuse(self, fault):
        self.faults.append(fault)
        raise RuntimeError(f"stand-in GPU: {fault}")

    def wait(self, clock):
        if self.is_capturing:
            self.capture.is_spoilt = True
            self.refuse("a wait during a capture")
        with self.lock:
            self.finished |= clock

    def touch(self, tensor, stream, writes, name):
        """Note an access by a stream, or by the host if that is None, and refuse it if it races an earlier one."""
        if (memory := memory_of(tensor)) is None or not tensor.numel():
            return
        first = tensor.storage_offset() * tensor.itemsize
        end = first + tensor.nbytes if tensor.is_contiguous() else storage_of(tensor).nbytes()
        memory.accesses = {key: time for key, time in memory.accesses.items() if time > self.finished[key[0]]}
        for (other, wrote, start, stop), time in memory.accesses.items():
            if (writes or wrote) and start < end and first < stop and not (stream and stream.clock[other] >= time):
                self.refuse(f"a race: {name} touches a tensor {list(tensor.shape)} that another stream is still using")
        if stream is not None:
            memory.accesses[stream, writes, first, end] = stream.clock[stream]

    @contextmanager
    def drawing(self):
        """Make an operation draw from the GPU's generator. In torch 2.11, a capture has that to itself."""
        if self.capture is not None and not self.is_capturing:
            self.refuse("a random draw during another thread's capture")
        state = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        yield
        self.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(state)

    @contextmanager
    def on_stream(self, stream):
        before, self.thread.stream = self.stream, stream
        try:
            yield
        finally:
            self.thread.stream = before

    @contextmanager
    def capturing(self, graph, pool, stream, capture_error_mode):
        with self.lock:
            if self.capture is not None or stream is self.default_stream:
                self.refuse("a capture during another, or on the default stream")
            self.wait(self.queued)  # As torch does, for the whole device.
            self.capture, self.capturing_stream = graph, stream
        try:
            with self.on_stream(stream):
                yield
        finally:
            self.capture = self.capturing_stream = None
            with self.on_stream(stream), torch.no_grad():
                while graph.overwritten:
                    Tensor.copy_(*graph.overwritten.pop())
            self.wait(stream.clock)  # A real capture runs nothing, so it leaves nothing to race with.
            if graph.is_spoilt:
                self.refuse("the capture was spoilt")


class Placement(TorchFunctionMode):
    """Torch's Python interface: it says where tensors are, and turns requests for the GPU into ones for the CPU."""

    ANSWERS = {Tensor.device.__get__: CUDA, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        on_gpu = any(map(is_on_gpu, tensors_in([*args, *kwargs.values()])))
        if on_gpu and function in self.ANSWERS:
            return self.ANSWERS[function]
        if function in (Tensor.numpy, Tensor.__array__, Tensor.tolist):
            if on_gpu and function is not Tensor.tolist and not kwargs.get("force"):
                gpu.refuse("a misplaced tensor: NumPy cannot read the GPU's memory")
            args = moved(args[0], CPU), *args[1:]
            with gpu.lock:
                gpu.touch(args[0], None, False, "the host")
            return function(*args, **kwargs)
        if function in (Tensor.cpu, Tensor.cuda):
            return moved(args[0], CPU if function is Tensor.cpu else CUDA)
        if function is Tensor.to:
            return self.to(*args, **kwargs)
        if function is Tensor.__deepcopy__ and on_gpu:
            return args[0].detach().clone()
        if function is torch._C._nn._parse_to:
            return function(*args, **kwargs)
        pinned, device = kwargs.pop("pin_memory", False), kwargs.get("device")
        if device is not None and (on_gpu := torch.device(device).type == "cuda"):
            kwargs["device"] = CPU
        if function in (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor):  # They copy from the host.
            return moved(function(*args, **kwargs), CUDA if on_gpu else CPU)
        with creating_on(on_gpu):
            result = function(*args, **kwargs)
        if pinned:
            storage_of(result).memory = Memory(on_gpu=False)
        return result

    def to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            device = CUDA if is_on_gpu(args[0]) else CPU
        result = tensor if device is None else moved(tensor, device, non_blocking)
        return result.to(dtype=dtype, copy=copy, memory_format=layout or torch.preserve_format)


@contextmanager
def creating_on(on_gpu):
    """Say where new tensors belong, since the operators below the Python interface are only ever told `cpu`."""
    before, gpu.thread.creates_on_gpu = getattr(gpu.thread, "creates_on_gpu", None), on_gpu
    try:
        yield
    finally:
        gpu.thread.creates_on_gpu = before


def moved(tensor, device, non_blocking=False):
    if is_on_gpu(tensor) == (device.type == "cuda"):
        return tensor
    with creating_on(device.type == "cuda"):
        target = torch.empty_strided(tensor.shape, torch.empty_like(tensor).stride(), dtype=tensor.dtype)
    if non_blocking and device.type == "cpu":
        storage_of(target).memory = Memory(on_gpu=False)
    return target.copy_(tensor, non_blocking)


class Kernels(TorchDispatchMode):
    """Torch's operators, backward ones included: it checks each one, runs it, and tags what it makes."""

    NEED_NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.copy_}
    MAY_MIX = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        run, inputs = partial(operator, *args, **kwargs), tensors_in([*args, *kwargs.values()])
        on_gpu = any(map(is_on_gpu, inputs)) if inputs else getattr(gpu.thread, "creates_on_gpu", False)
        if on_gpu and not gpu.has_kernels and operator.overloadpacket not in self.NEED_NO_KERNEL:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        if on_gpu and operator.overloadpacket not in self.MAY_MIX and any(t.dim() and not is_on_gpu(t) for t in inputs):
            gpu.refuse(f"a misplaced tensor: {operator} was given tensors on both devices")
        names, written_names, tags = signature_of(operator)
        given = dict(zip(names, args, strict=False)) | kwargs
        written = tensors_in([given.get(name) for name in written_names])
        if operator.overloadpacket is aten.native_batch_norm and given["training"]:  # Its schema does not say so.
            written += tensors_in([given["running_mean"], given["running_var"]])
        with gpu.lock, gpu.drawing() if on_gpu and Tag.nondeterministic_seeded in tags else nullcontext():
            if on_gpu and gpu.is_capturing:
                gpu.capture.overwritten += [(each, each.clone()) for each in written if is_on_gpu(each)]
            result = run()
            outputs, old = tensors_in(result), [storage_of(tensor) for tensor in inputs]
            new = [tensor for tensor in outputs if not any(storage_of(tensor) is storage for storage in old)]
            if Tag.inplace_view in tags or (outputs and not new and not written):
                return result  # A view launches no kernel.
            if on_gpu:
                gpu.stream.clock[gpu.stream] += 1
                gpu.queued[gpu.stream] += 1
                for tensor in new:
                    storage_of(tensor).memory = Memory(on_gpu=True)
            for tensors, writes in ((inputs, False), (written + new, True)):
                for tensor in tensors:
                    gpu.touch(tensor, gpu.stream if on_gpu else None, writes, operator)
            if on_gpu and makes_the_host_wait(operator, given):
                gpu.stream.synchronize()
            if on_gpu and gpu.is_capturing:
                gpu.capture.operations.append((run, outputs))
        return result


@cache
def signature_of(operator):
    """The names of its arguments, those of the ones that it writes, and its tags. Torch is slow to give them."""
    arguments = operator._schema.arguments
    return [each.name for each in arguments], [each.name for each in arguments if each.is_write], {*operator.tags}


def makes_the_host_wait(operator, given):
    if operator.overloadpacket is aten.copy_:
        return is_on_gpu(given["self"]) != is_on_gpu(given["src"]) and not given.get("non_blocking")
    if operator.overloadpacket is aten.index:
        return any(index.dtype == torch.bool or not is_on_gpu(index) for index in tensors_in(given["indices"]))
    *_, tags = signature_of(operator)
    has_answer = Tag.data_dependent_output in tags or operator.overloadpacket is aten.is_nonzero
    return has_answer or Tag.dynamic_output_shape in tags


def cuda_functions():
    """What takes the place of `torch.cuda`'s own."""
    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "device": nullcontext,
        "get_device_capability": lambda device=None: (9, 0),
        "mem_get_info": lambda device=None: (gpu.free_bytes, 1 << 30),
        "memory_reserved": lambda device=None: 1 << 20,
        "Stream": Stream,
        "Event": Event,
        "default_stream": lambda device=None: gpu.default_stream,
        "current_stream": lambda device=None: gpu.stream,
        "set_stream": partial(setattr, gpu.thread, "stream"),
        "stream": gpu.on_stream,
        "synchronize": lambda device=None: gpu.wait(gpu.queued),
        "CUDAGraph": Graph,
        "graph": gpu.capturing,
        "is_current_stream_capturing": lambda: False,  # Only torch's optimisers ask, and they are never captured.
        "manual_seed_all": gpu.generator.manual_seed,
        "get_rng_state": lambda device=None: gpu.generator.get_state(),
        "set_rng_state": lambda state, device=None: gpu.generator.set_state(state),
        "get_rng_state_all": lambda: [gpu.generator.get_state()],
        "set_rng_state_all": lambda states: [gpu.generator.set_state(state) for state in states],
    }


@contextmanager
def plugged_in():
    """Give this thread the stand-in, and every thread that starts in the block. Other processes do not have it."""
    global gpu
    gpu, bootstrap, autocast = StandIn(), threading.Thread._bootstrap_inner, torch.autocast

    def bootstrap_with_the_stand_in(thread):
        with Placement(), Kernels():
            bootstrap(thread)

    with pytest.MonkeyPatch.context() as patch, Placement(), Kernels():
        for name, function in cuda_functions().items():
            patch.setattr(torch.cuda, name, function)
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)  # A CUDA build would seek a driver.
        patch.setattr(torch, "autocast", lambda device_type, *args, **kwargs: autocast("cpu", *args, **kwargs))
        patch.setattr(threading.Thread, "_bootstrap_inner", bootstrap_with_the_stand_in)
        yield gpu
