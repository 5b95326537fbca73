"""`simmaster export`: writing a policy's greedy or sampled actions as one ONNX file."""

import contextlib
import copy
import io
import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._export.utils import _disable_aten_to_metadata_assertions

from simmaster.errors import ConfigError, require
from simmaster.files import FilePath, as_strict_json, check_output, write_output
from simmaster.policy.policy import Policy
from simmaster.spaces.layout import Arrays, Layout
from simmaster.spaces.leaves import leaves
from simmaster.tools.standalone import StandalonePolicy, open_policy

_OPSET = 18
_EXAMPLE_ROWS = 2  # The exporter takes a size of 1 for a constant.


class _Exported(nn.Module):
    """The module to export: it maps observation arrays, any action mask and any recurrent state to actions."""

    def __init__(self, policy: Policy, masked: bool, sample: bool) -> None:
        super().__init__()
        self.policy, self._masked, self._sample = policy, masked, sample
        self._paths = [leaf.path for leaf in leaves(policy.actor_space)]

    def forward(self, *arrays: Tensor) -> tuple[Tensor, ...]:
        policy, given = self.policy, iter(arrays)
        observation = {path: _computable(next(given)) for path in self._paths}
        mask = next(given) if self._masked else None
        state = next(given, None)
        noise = torch.zeros(arrays[0].shape[0], policy.noise_size)
        layout = policy.action_layout
        state = noise[:, :0] if state is None else state
        action, state = policy.actor_step(observation, state, mask, layout.noise_like(noise) if self._sample else noise)
        dtypes = {path: getattr(torch, part.leaf.dtype.name) for path, part in layout.by_path.items()}
        outputs = [values.to(dtypes[path]) for path, values in layout.decode(action).items()]
        return (*outputs, state) if policy.actor_state_size else tuple(outputs)


def export(
    run_dir: FilePath | StandalonePolicy,
    onnx: FilePath,
    overrides: Mapping[str, Any] | None = None,
    *,
    best: bool = False,
    policy: str | None = None,
    sample: bool = False,
    trust: bool = False,
) -> dict[str, list[str]]:
    """Write a policy to the file `onnx`, and return its `inputs` and `outputs` with their dtypes and shapes.

    `run_dir` is anything that `load_policy` takes, or a policy that is loaded already. `policy` names one of several.
    The graph gives greedy actions or, with `sample`, draws its own noise and samples them. `overrides`, `best` and
    `trust` are as in `load_policy`.
    """
    require("Exporting to ONNX", "onnx", {"onnx": "onnx", "onnxscript": "onnxscript"})
    if Path(onnx).suffix == ".safetensors":
        raise ConfigError(f"{onnx} is named like a checkpoint, but --onnx names the file to write. Use .onnx.")
    path = check_output(onnx)
    if not isinstance(loaded := run_dir, StandalonePolicy):
        loaded = open_policy(loaded, policy, best, overrides or {}, trust, "Set --policy")
    elif overrides or best or policy:
        raise ConfigError("overrides, best and policy choose what to load, but this policy is loaded already.")
    return _write(copy.deepcopy(loaded.module).cpu().requires_grad_(False), loaded.expects_mask, sample, path)


def _write(policy: Policy, masked: bool, sample: bool, path: Path) -> dict[str, list[str]]:
    inputs, outputs = _example_rows(policy.actor_space, "observation"), _example_rows(policy.spaces.action, "action")
    if masked:
        inputs["action_mask"] = np.ones((_EXAMPLE_ROWS, policy.mask_layout.width), bool)
    if policy.actor_state_size:
        inputs["state"] = outputs["next_state"] = np.zeros((_EXAMPLE_ROWS, policy.actor_state_size), np.float32)
    model = _trace(_Exported(policy, masked, sample).eval(), inputs, list(outputs))
    model.metadata_props.add(key="spaces", value=json.dumps(as_strict_json(policy.spaces.describe())))
    write_output(path, model.SerializeToString())
    return {
        role: [
            f"{key}: {array.dtype}[{', '.join(map(str, ['batch', *array.shape[1:]]))}]" for key, array in arrays.items()
        ]
        for role, arrays in (("inputs", inputs), ("outputs", outputs))
    }


def _example_rows(space: Any, role: str) -> Arrays:
    arrays, named = Layout(space, role).blanks(_EXAMPLE_ROWS), {}
    for leaf in leaves(space):
        if (name := ".".join(map(str, [role, *leaf.keys]))) in named:
            raise ConfigError(f"two parts of the {role} would both be named {name!r}. Rename a key that holds a dot.")
        named[name] = arrays[leaf.path]
    return named


def _computable(tensor: Tensor) -> Tensor:
    """Convert wide unsigned integers to float64, as `as_tensor` does for a policy that acts."""
    return tensor.double() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor


def _trace(module: nn.Module, inputs: Arrays, outputs: list[str]) -> Any:
    batch = torch.export.Dim("batch")
    try:
        # An assertion on a cast would keep unused log-probabilities in the graph, and ONNX has no lgamma for those.
        with _quietly(), _distributions_unchecked(), _disable_aten_to_metadata_assertions():
            program = torch.onnx.export(
                module,
                tuple(map(torch.from_numpy, inputs.values())),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=(tuple({0: batch} for _ in inputs),),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ConfigError(f"torch cannot export this network: {str(error.__cause__ or error)[:2000]}") from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # The exporter's notes hold stack traces, with this machine's paths.
        del node.metadata_props[:]
    return model


@contextlib.contextmanager
def _distributions_unchecked() -> Iterator[None]:
    """Stop `torch.distributions` from checking its arguments, which branches on their values and cannot be traced."""
    before = torch.distributions.Distribution._validate_args
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(before)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter, which warns of libraries that we do not use and may print its progress."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(unread := io.StringIO()),
            contextlib.redirect_stderr(unread),
        ):
            yield
    finally:
        logging.disable(level)
