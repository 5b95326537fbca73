"""How many steps a run holds at once, and their size. No torch, so that it can be asked before anything starts."""

from simmaster.config.schema import Config
from simmaster.spaces.description import Spaces
from simmaster.spaces.layout import Layout
from simmaster.spaces.masks import MaskLayout

WEIGHT_COPIES = 9
"""The learner's, the gradient, Adam's two moments, the predictor's, one in transit, and a checkpoint's three."""
_SCALAR_BYTES = 32  # A row's reward, values, flags and version.


def batch_rows(config: Config) -> int:
    """What `algorithm.batch_size` stands for."""
    settings = config.on_segments
    return config.env.count * settings.segment_steps if settings.batch_size == "auto" else settings.batch_size


def pool_segments(config: Config) -> int:
    """An open segment for each client, and the closed ones of the largest batch. Complete batches are copied out."""
    return config.env.count + 2 * -(-batch_rows(config) // config.on_segments.segment_steps)


def row_bytes(spaces: Spaces) -> int:
    """Of one stored step."""
    return sum(Layout(space, "").row_bytes for space in spaces) + MaskLayout(spaces).width + _SCALAR_BYTES


def stored_bytes(config: Config, spaces: Spaces) -> int:
    """Of the pool, and of the batches that wait for the learner."""
    settings = config.on_segments
    rows = pool_segments(config) * settings.segment_steps + (settings.max_lag + 1) * batch_rows(config)
    return rows * row_bytes(spaces)
