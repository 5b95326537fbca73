"""Formatting numbers, times and untrusted text for a terminal."""

import re
from collections.abc import Sequence

import numpy as np

from simmaster.config.yaml_text import UNSAVED
from simmaster.errors import name_of

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BARS = "▁▂▃▄▅▆▇█"


def printable(text: object) -> str:
    """Escape control characters, so that untrusted text cannot send escape sequences to the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def duration(seconds: float) -> str:
    """Format seconds as 4:05 or 1:04:05."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def brief_time(seconds: float) -> str:
    """Format a short time to two figures: 14 µs, 1.5 ms or 2 s."""
    seconds = float(f"{seconds:.2g}")
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:g} {unit}"


def number(value: float | None) -> str:
    """Format a number to about four figures."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def setting(value: object) -> str:
    """Format a config's value briefly, with no folders in front of a reference."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(setting, value))}]"
    if isinstance(value, dict) and isinstance(value.get("id"), str):  # A wrapper or a callback.
        arguments = ", ".join(f"{name}={setting(item)}" for name, item in (value.get("kwargs") or {}).items())
        return str(value["id"].rpartition(":")[2]) + (f"({arguments})" if arguments else "")
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {setting(item)}" for name, item in value.items()) + "}"
    if isinstance(value, str) and value.startswith(f"{UNSAVED}: "):  # A Python object.
        return value.removeprefix(f"{UNSAVED}: ").removesuffix(">").rpartition("<locals>.")[2]
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else name_of(str(value))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: int) -> str:
    """Format a number of bytes: 0.1 MiB at the least, 12 MiB or 1.5 GiB."""
    if count >= 2**30:
        return f"{count / 2**30:,.1f} GiB"
    mebibytes = max(0.1, count / 2**20)
    return f"{mebibytes:.1f} MiB" if mebibytes < 8 else f"{mebibytes:.0f} MiB"


def rounded(value: float, figures: int = 3) -> str:
    """Format a number for an axis: 0.25, 1.5k or 2M."""
    size, unit = next(((s, u) for s, u in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if s <= abs(value) < 1e12), (1, ""))
    return f"{value / size:.{figures}g}{unit}"


def sparkline(values: Sequence[float], width: int) -> str:
    """Draw a whole series in at most `width` bars."""
    if not values or width < 1:
        return ""
    means = np.array([part.mean() for part in np.array_split(np.array(values), min(width, len(values)))])
    heights = (means - means.min()) / (np.ptp(means) or 1.0) * (len(_BARS) - 1)
    return "".join(_BARS[round(height)] for height in heights)
