"""Choosing the device that a run's policies compute on, and their precision."""

import logging
from collections.abc import Iterable
from functools import cache

import torch

from simmaster.config.schema import Config, PolicyConfig
from simmaster.errors import ConfigError
from simmaster.policy.factory import build_shapes_only
from simmaster.policy.networks import FEATURES
from simmaster.spaces.description import Spaces

SMALL_MLP_WEIGHTS, SMALL_RECURRENT_WEIGHTS = 50_000, 150_000
"""Up to about these sizes an MLP trains faster on the CPU. On a GPU a recurrent one needs kernels for each step."""


def choose_device(name: str, key: str = "run.device", rank: int | None = None) -> torch.device:
    """Resolve a device name such as `auto`. Unless it names one GPU, `rank` picks a GPU round-robin.

    `key` is the setting to name in errors. `auto` picks a GPU only if this build of torch can run a kernel on it.
    """
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    if (device.index or 0) >= (found := torch.cuda.device_count()):
        raise ConfigError(f"{key} is {name}, but torch {torch.__version__} finds {found} GPUs. Use auto or cpu.")
    if device.index is None and rank is not None:
        device = torch.device("cuda", rank % found)
    try:
        torch.ones(1, device=device).add_(1).item()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        problem = f"torch {torch.__version__} cannot compute on {device}: {cause}"
        if name != "auto":
            raise ConfigError(f"{key} is {name}, but {problem}\nUse auto or cpu.") from None
        _warn_once(f"using the CPU, because {problem}")
        return torch.device("cpu")
    return device


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("simmaster").warning(message)


def device_for(
    name: str, policies: Iterable[tuple[PolicyConfig, Spaces]], rank: int | None = None, *, bf16: bool = False
) -> torch.device:
    """Choose a run's device from `run.device`, given each policy's resolved settings and spaces.

    `auto` keeps a run on the CPU if all of its policies are small MLPs, unless the user has asked for `bf16`.
    """
    if name == "auto" and not bf16 and torch.cuda.is_available() and all(_is_small_mlp(*each) for each in policies):
        return torch.device("cpu")
    return choose_device(name, rank=rank)


def _is_small_mlp(settings: PolicyConfig, spaces: Spaces) -> bool:
    if settings.network != "mlp":
        return False
    try:
        outline = build_shapes_only(spaces, settings)
    except ConfigError:  # Building the real policy will raise this again, and can name the policy.
        return False
    most = SMALL_RECURRENT_WEIGHTS if outline.state_size else SMALL_MLP_WEIGHTS
    return sum(parameter.numel() for parameter in outline.parameters()) <= most


def uses_bf16(config: Config) -> bool:
    """Return whether a run's encoders compute in bfloat16.

    `auto` chooses bf16 only for built-in CNNs. An MLP gains no speed, and the user's network may need the precision.
    On the CPU only the ResNet uses it: the other CNNs stay in fp32, where they can skip repeated windows.
    """
    precision, network = config.run.precision, config.policy.network
    if precision == "bf16" and config.policy.class_ is not None:
        raise ConfigError("run.precision=bf16 is for the built-in policy. In a policy.class, use torch.autocast.")
    gains = network in list(FEATURES) and "run.precision=bf16" not in config.needs.unsupported
    if precision == "fp32" or (precision == "auto" and not gains):
        return False
    device = choose_device(config.run.device)  # The run's own, since neither a CNN nor bf16 is kept off a GPU.
    if precision == "bf16" and not has_bf16(device):
        raise ConfigError(f"run.precision is bf16, which this machine's {device} would only emulate. Use auto or fp32.")
    return precision == "bf16" or ((device.type == "cuda" or network == "impala_resnet") and has_bf16(device))


def has_bf16(device: torch.device) -> bool:
    """Return whether the device has bfloat16 instructions."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    found = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return found and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # type: ignore[no-untyped-call]
