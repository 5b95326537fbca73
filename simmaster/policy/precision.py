"""What `run.precision` means for one policy's resolved config."""

import torch

from simmaster.config.schema import Config
from simmaster.errors import ConfigError
from simmaster.policy.networks import FEATURES
from simmaster.policy.tensors import choose_device


def uses_bf16(config: Config) -> bool:
    """Whether the encoders compute in bfloat16.

    `auto` takes it only for shipped CNNs. An MLP gains no speed, and the user's network may need the bits.
    On the CPU a plain CNN keeps to fp32, where it can skip repeated windows.
    """
    precision, network = config.run.precision, config.policy.network
    if precision == "fp32" or (precision == "auto" and (config.evolves or network not in list(FEATURES))):
        return False
    device = choose_device(config.run.device)  # The run's own, since neither a CNN nor bf16 is kept off a GPU.
    if precision == "bf16" and not has_bf16(device):
        raise ConfigError(f"run.precision is bf16, which this machine's {device} would only emulate. Use auto or fp32.")
    return precision == "bf16" or ((device.type == "cuda" or network == "impala_resnet") and has_bf16(device))


def has_bf16(device: torch.device) -> bool:
    """Whether the device has instructions for bfloat16."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    found = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return found and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # type: ignore[no-untyped-call]
