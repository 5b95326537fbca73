"""Choosing between the live dashboard and plain lines."""

import sys

from rich.console import Console

from simmaster.report.dashboard import Dashboard
from simmaster.report.display import Display
from simmaster.report.lines import Lines


def open_display(live: bool) -> Display:
    """Return the dashboard if `live` allows and standard output is a capable terminal, or else plain lines."""
    console = Console(highlight=False)
    capable = sys.stdout is not None and sys.stdout.isatty() and not console.is_dumb_terminal
    return Dashboard(console) if live and capable and console.encoding.startswith("utf") else Lines()
