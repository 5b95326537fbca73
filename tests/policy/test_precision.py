import pytest
import torch

from simmaster import ConfigError
from simmaster.config.loading import load_config
from simmaster.policy.devices import uses_bf16


def config(precision, network):
    return load_config({"env.id": "any", "policy.network": network, "run": {"precision": precision, "device": "cpu"}})


@pytest.mark.parametrize(
    ("instructions", "precision", "network", "expected"),
    [
        ("avx512_bf16", "auto", "impala_resnet", True),
        ("amx_bf16", "auto", "impala_resnet", True),
        ("avx2", "auto", "impala_resnet", False),
        ("avx512_bf16", "auto", "nature_cnn", False),
        ("amx_bf16", "auto", "mlp", False),
        ("amx_bf16", "auto", torch.nn.Flatten, False),
        ("amx_bf16", "fp32", "impala_resnet", False),
        ("amx_bf16", "bf16", "mlp", True),
    ],
)
def test_bf16_follows_the_hardware_and_the_network(monkeypatch, instructions, precision, network, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: True})
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    assert uses_bf16(config(precision, network)) is expected


def test_bf16_is_refused_where_it_would_be_emulated(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_bf16": False})
    with pytest.raises(ConfigError, match="Use auto or fp32"):
        uses_bf16(config("bf16", "mlp"))
