"""What `auto` means in `policy:`, for a given observation space."""

from typing import Any

from gymnasium import spaces

from simmaster.config.schema import PolicyConfig
from simmaster.errors import ConfigError
from simmaster.policy.inputs import image_size, is_image


def resolve_policy(settings: PolicyConfig, space: spaces.Space[Any]) -> PolicyConfig:
    """The settings with each `auto` that matters for this space decided."""
    network, layout, side = settings.network, settings.image_layout, 0
    if is_image(space):
        assert isinstance(space, spaces.Box)
        if layout == "auto":
            layout = "channels_first" if len(space.shape) == 3 and space.shape[0] < space.shape[2] else "channels_last"
        side = min(image_size(space, layout == "channels_first")[:2])
    elif network not in ("auto", "mlp"):
        raise ConfigError(f"policy.network: {network} needs images, but the observations are {space}. Use mlp or auto.")
    if network == "auto":
        network = "nature_cnn" if side >= 64 else "quick_cnn" if side >= 16 else "mlp"
    normalize = settings.normalize_observations
    if normalize == "auto":
        normalize = network != "nature_cnn"
    return settings.model_copy(update={"network": network, "image_layout": layout, "normalize_observations": normalize})
