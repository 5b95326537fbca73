"""Raising this process's soft limit on open files, which is usually 1,024 on Linux and 256 on macOS."""

import resource
from contextlib import suppress

_ENOUGH = 1 << 18  # Two for each of the most clients that a master serves, and as many again.
_MACOS_OPEN_MAX = 10_240  # macOS reports no hard limit, but may refuse a soft one above this.


def raise_file_limit() -> int:
    """Raise the limit on open files as far as is allowed and useful, and return the limit now in force."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (_ENOUGH, _MACOS_OPEN_MAX):
        allowed = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
        if soft < allowed:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
                return allowed
    return soft
