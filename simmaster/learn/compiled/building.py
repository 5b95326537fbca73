"""The child process's job: proving that a loss is pure, tracing it with its gradients, and building it by AOTInductor.

Torch's compiler takes seconds to import, so it is imported inside the functions, which only the child calls.
"""

import gc
import hashlib
import os
import pickle
import platform
import random
import shutil
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from simmaster.algorithms.minibatch import StepsWithTargets, select_segments
from simmaster.learn.compiled.constants import Constants, NotCompilable, constants_of, difference
from simmaster.learn.compiled.graph import Graph, GraphFile, graph_inputs
from simmaster.learn.objective import Objective
from simmaster.spaces.nests import map_arrays

_LIBRARY = "graph.so"
_MOST_OPERATIONS = 2500  # An unrolled recurrence has more, and would take many minutes.
_OPTIONS = {
    "aot_inductor.precompile_headers": False,  # They repay their time only in a second compilation.
    "compile_threads": 1,
    "cpp.threads": 1,
    "cpp.vec_isa_ok": True,  # Trial builds would double the time. A run of the result tests the same.
}


class Trace(NamedTuple):
    """A gradient step as a graph of torch's operations, with sample inputs and the names of its outputs."""

    module: GraphModule
    inputs: list[Tensor]
    terms: list[str]
    gradients: list[str]


def build_in_child(job: bytes, folder: Path) -> GraphFile | str:
    """Build the graph of a pickled job in `folder`, printing nothing. Return it, or the reason why there is none."""
    with Path(os.devnull).open("w") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    with suppress(OSError):  # If RAM runs out, the kernel should end this process and not the run.
        Path("/proc/self/oom_score_adj").write_text("1000")
    tempfile.tempdir = os.environ["TMPDIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    try:
        return _build(folder, *pickle.loads(job))
    except Exception as error:
        return summary(error)


def summary(error: Exception) -> str:
    """Say in one line what went wrong."""
    line = str(error).strip().partition("\n")[0][:300].rstrip(".")
    return line if isinstance(error, NotCompilable) else f"{type(error).__name__}: {line}"


def _build(
    folder: Path, objective: Objective, batch: StepsWithTargets, index: Tensor, constants: Constants
) -> GraphFile:
    _unname_copied_globals()
    traced = trace(objective, batch, index)
    if path := difference(constants, constants_of(objective, graph_inputs(objective, batch))):
        raise NotCompilable(f"it changes {path}, or that cannot be copied to the compiler's process")
    cached = _place_in_cache(traced)
    built = cached if cached and cached.exists() else _compile(traced, folder)
    file = GraphFile(built / _LIBRARY, traced.terms, traced.gradients)
    _try_out(Graph(file), objective, traced.inputs)
    if cached and not cached.exists():
        _store(built, cached)
    return file


def _unname_copied_globals() -> None:
    """Make dynamo read the globals that came with pickled functions, not this process's module of the same name."""
    for namespace in [each.__globals__ for each in gc.get_objects() if type(each) is FunctionType]:
        if namespace is not getattr(sys.modules.get(namespace.get("__name__", "")), "__dict__", None):
            namespace.pop("__name__", None)


def trace(objective: Objective, batch: StepsWithTargets, index: Tensor) -> Trace:
    """Trace a gradient step, or raise `NotCompilable`. The objective's scheduled keys become tensors."""
    from torch.fx.experimental.proxy_tensor import make_fx

    # The tracer knows an input by its identity, so the loss must find these very tensors, and no two may be one.
    for key in objective.algorithm._scheduled_keys:
        setattr(objective.algorithm, key, torch.tensor(float(getattr(objective.algorithm, key))))
    batch = StepsWithTargets(**map_arrays(lambda column: column.contiguous().clone(), vars(batch)))
    inputs = [*graph_inputs(objective, batch), index.clone()]
    trained = {name: parameter for name, parameter in objective.named_parameters() if parameter.requires_grad}
    terms: list[str] = []
    reached: list[str] = []

    def step(*arguments: Tensor) -> list[Tensor]:
        with _RefusingEscapes():
            report = objective.forward(select_segments(batch, arguments[-1]))
        found = zip(trained, torch.autograd.grad(report.loss, list(trained.values()), allow_unused=True), strict=True)
        # Adam needs each gradient laid out as its parameter is.
        gradients = {name: torch.empty_like(trained[name]).copy_(each) for name, each in found if each is not None}
        terms[:], reached[:] = report.terms, gradients
        total = torch.stack([gradient.sum().float() for gradient in gradients.values()]).sum()
        return [total, report.loss.detach(), report.approx_kl, *report.terms.values(), *gradients.values()]

    _check_python(objective, select_segments(batch, index))
    generators, tensors = _generator_states(), _contents(inputs)
    module = make_fx(step)(*inputs)
    if _generator_states() != generators:
        raise NotCompilable("it draws random numbers")
    changes_tensors = _contents(inputs) != tensors

    # Tracing again with no data leaves only the writes to inputs, and shows which sizes came from the data.
    inputs = [tensor.detach().clone() for tensor in inputs]
    module = make_fx(torch.func.functionalize(module), tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)
    operations = [node.target for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    if changes_tensors or any(operation._schema.is_mutable for operation in operations):
        raise NotCompilable("it changes a parameter, a buffer or another lasting tensor")
    if any("unbacked_bindings" in node.meta for node in module.graph.nodes):
        raise NotCompilable("the size of one of its tensors depends on the data")
    module.graph.eliminate_dead_code()
    module.recompile()
    if (size := len(module.graph.nodes)) > _MOST_OPERATIONS:
        raise NotCompilable(f"its {size:,} operations would take too long to compile")
    return Trace(module, inputs, terms, reached)


class _RefusingEscapes(TorchFunctionMode):
    """Refuses the ways of reading a tensor that dynamo allows, and whose results the trace would hold as constants."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in ("item", "tolist", "numpy", "grad", "__array__", "__float__", "__int__"):
            raise NotCompilable(f"it uses Tensor.{name}")
        return function(*args, **kwargs or {})


class _Captured(BaseException):
    """Dynamo has read the whole loss. Raised so that it is not run."""


def _check_python(objective: Objective, steps: StepsWithTargets) -> None:
    """Have dynamo read the loss without running it, and refuse all Python that does more than compute tensors."""
    from torch._dynamo import config

    def stop(*_: Any) -> NoReturn:
        raise _Captured

    try:
        with config.patch(side_effect_replay_policy="error"):
            torch.compile(objective.forward, fullgraph=True, dynamic=False, backend=lambda *_: stop)(steps)
    except _Captured:
        return
    except Exception as error:
        problem = str(error).strip().partition("\n")[0].rstrip(".")
        if "side effects" in problem:
            raise NotCompilable(f"it changes Python objects: {problem.rpartition(': ')[2]}") from error
        frames = getattr(error, "real_stack", None)
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise NotCompilable(f"torch cannot trace it{where}: {problem}") from error
    raise NotCompilable("torch's compiler is turned off")


def _generator_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))  # noqa: NPY002


def _contents(tensors: list[Tensor]) -> list[tuple[int, bytes]]:
    return [(tensor.data_ptr(), _digest(tensor)) for tensor in tensors]


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.detach().flatten().contiguous().view(torch.uint8).numpy().data).digest()


def _compile(traced: Trace, folder: Path) -> Path:
    """Build the library, and return a new folder inside `folder` that holds only what is needed to load it."""
    from torch._inductor import aot_compile

    work, built = folder / "work", folder / "built"
    options = {**_OPTIONS, "aot_inductor.output_path": str(work / _LIBRARY)}
    aot_compile(traced.module, tuple(traced.inputs), options=options)
    built.mkdir(0o700)
    (work / _LIBRARY).rename(built / _LIBRARY)
    for calls in work.glob("*.wrapper.json"):  # The operations that the library leaves to torch, if there are any.
        calls.rename((built / _LIBRARY).with_suffix(".json"))
    return built


def _try_out(graph: Graph, objective: Objective, inputs: list[Tensor]) -> None:
    """Run the library once, so that a crash ends only this process, and check that Adam can use its gradients."""
    if (result := graph.run(inputs[:-1], inputs[-1])) is None:
        raise NotCompilable("the compiled results are not finite")
    gradients = result.gradients
    is_shared = len({gradient.data_ptr() for gradient in gradients.values()}) < len(gradients)
    for name, gradient in gradients.items():
        strides = zip(gradient.shape, gradient.stride(), objective.get_parameter(name).stride(), strict=True)
        if is_shared or any(size > 1 and ours != theirs for size, ours, theirs in strides):
            raise NotCompilable("the compiler laid its gradients out differently")


def _place_in_cache(traced: Trace) -> Path | None:
    """Return the folder for this graph in the user's cache, or None if there is no cache that only they can write."""
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "simmaster/graphs").resolve()
        cache.mkdir(0o700, parents=True, exist_ok=True)
        if cache.stat().st_mode & 0o077 or not all(map(_is_safe_from_others, [cache, *cache.parents])):
            return None
        cpu = {line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith(("flags", "Feat"))}
    except (OSError, RuntimeError, KeyError):  # The last two are for a user with no home or no name.
        return None
    module, inputs, *_ = traced
    constants = [getattr(module, str(node.target)) for node in module.graph.find_nodes(op="get_attr")]
    layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs + constants]
    machine = torch.__version__, platform.libc_ver(), sorted(cpu)
    key = repr((module.code, layouts, list(map(_digest, constants)), _OPTIONS, machine))
    return cache / hashlib.sha256(key.encode()).hexdigest()[:32]


def _is_safe_from_others(folder: Path) -> bool:
    status = folder.stat()
    others_may_write = stat.S_IWOTH if folder.group() == folder.owner() else stat.S_IWOTH | stat.S_IWGRP
    is_sticky = bool(status.st_mode & stat.S_ISVTX)
    return status.st_uid in (0, os.getuid()) and (is_sticky or not status.st_mode & others_may_write)


def _store(built: Path, cached: Path) -> None:
    """Copy a folder into the cache, whole or not at all. Another run may get there first, or the disk be full."""
    with suppress(OSError), tempfile.TemporaryDirectory(dir=cached.parent) as staging:
        shutil.copytree(built, Path(staging, "copy")).rename(cached)
