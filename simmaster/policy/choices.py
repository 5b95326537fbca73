"""Resolving the `auto` settings in `policy:` (network, image layout, normalisation) from the observation space."""

from typing import Any

from gymnasium import spaces

from simmaster.config.schema import PolicyConfig
from simmaster.errors import ConfigError, brief, suggest
from simmaster.policy.images import Image, as_image
from simmaster.policy.networks import FEATURES
from simmaster.spaces.leaves import leaves
from simmaster.spaces.masks import MASK_KEY

_QUICK_SIDE, _NATURE_SIDE = 16, 64


def resolve_policy(settings: PolicyConfig, space: spaces.Space[Any]) -> PolicyConfig:
    """Return the settings with each `auto` resolved, except where parts of the space need different values."""
    images, network = images_in(space, settings).values(), settings.network
    if network == "auto" and settings.class_ is None:
        side = min((image.side for image in images if image.side >= _QUICK_SIDE), default=0)
        network = "nature_cnn" if side >= _NATURE_SIDE else "quick_cnn" if side else "mlp"
    settings = settings.model_copy(update={"network": network, "kind": kind_of(settings)})
    if is_shipped(settings):  # An activation that is given as a class is saved as its name.
        kwargs = {
            key: each.__name__ if isinstance(each, type) else each for key, each in settings.network_kwargs.items()
        }
        settings = settings.model_copy(update={"network_kwargs": kwargs})
    boxes = [leaf.space for leaf in leaves(space) if isinstance(leaf.space, spaces.Box)]
    choices: dict[str, set[Any]] = {
        "image_layout": {image.layout for image in images},
        "normalize_observations": {normalizes(settings, box) for box in boxes},
    }
    if _false_means_raw(settings) and False in choices["normalize_observations"]:
        del choices["normalize_observations"]  # `auto` scales these images, which `false` would not.
    return settings.model_copy(update={key: found.pop() for key, found in choices.items() if len(found) == 1})


def kind_of(settings: PolicyConfig) -> str:
    """Return `settings.kind`. It is still `auto` only where no algorithm has chosen another kind."""
    return "actor_critic" if settings.kind == "auto" else settings.kind


def is_shipped(settings: PolicyConfig) -> bool:
    """Return whether `settings.network` is a built-in network, not the user's. `auto` must be resolved first."""
    return settings.network in ("mlp", *FEATURES)


def shares_network(settings: PolicyConfig) -> bool:
    """Return whether the actor and the critic share a network. `policy.network` must be resolved first."""
    if settings.share_network != "auto":
        return settings.share_network
    return settings.network != "mlp" and not settings.critic_only


def actor_space(space: spaces.Space[Any], settings: PolicyConfig) -> spaces.Space[Any]:
    if not settings.critic_only:
        return space
    if not isinstance(space, spaces.Dict):
        raise ConfigError(f"policy.critic_only names keys of a Dict, but the observations are {brief(space)}.")
    for key in settings.critic_only:
        if key not in space.spaces:
            hint = suggest(str(key), map(str, space.spaces))
            raise ConfigError(f"policy.critic_only: the observation has no key {key!r}. {hint}")
    seen = [(key, part) for key, part in space.spaces.items() if key not in settings.critic_only]
    if not seen or MASK_KEY in settings.critic_only:
        raise ConfigError(f"policy.critic_only must leave the actor something to see, and any {MASK_KEY!r}.")
    return spaces.Dict(seen)


def images_in(space: spaces.Space[Any], settings: PolicyConfig) -> dict[str, Image]:
    """Return the parts of an observation space that are images, keyed by their paths in the space."""
    return {leaf.path: image for leaf in leaves(space) if (image := image_of(leaf.space, settings))}


def image_of(space: spaces.Space[Any], settings: PolicyConfig) -> Image | None:
    """Return an unnested space's image size and layout under these settings, or None if it is not an image."""
    return as_image(space, settings.image_layout, settings.encoding_version)


def is_picture(image: Image | None) -> bool:
    """Return whether an image is large enough that its numbers are taken to be pixels, all in the same units."""
    return image is not None and image.side >= _QUICK_SIDE


def sees_images(space: spaces.Space[Any], settings: PolicyConfig) -> bool:
    """Return whether the network treats any part of an observation as an image. `auto` must be resolved first."""
    return settings.network != "mlp" and bool(images_in(space, settings))


def normalizes(settings: PolicyConfig, box: spaces.Box) -> bool:
    """Return whether to standardise a Box. Under `auto`, large CNNs and user networks get most images only scaled."""
    if settings.normalize_observations != "auto":
        return settings.normalize_observations
    if settings.network in ("mlp", "quick_cnn") or not is_picture(image_of(box, settings)):
        return True
    low, high = float(box.low.min()), float(box.high.max())
    one_factor_fits = low <= 0 <= high and (box.low == low).all() and (box.high == high).all()
    return high - low > 255 or not (one_factor_fits or settings.encoding_version == 1)


def keeps_raw_values(settings: PolicyConfig) -> bool:
    """Return whether the network gets every Box unscaled, even an image, whose numbers may be category codes."""
    return settings.normalize_observations is False and _false_means_raw(settings)


def _false_means_raw(settings: PolicyConfig) -> bool:
    return not is_shipped(settings) and settings.encoding_version > 1
