"""Choosing between the live dashboard and plain lines."""

import sys

from rich.console import Console

from simmaster.report.dashboard import Dashboard
from simmaster.report.display import Display
from simmaster.report.lines import Lines


def open_display(live: bool) -> Display:
    """Return the dashboard if `live` allows and standard output is a capable terminal, or else plain lines."""
    return Dashboard(console) if live and (console := live_console()) else Lines()


def live_console() -> Console | None:
    """Return standard output as a console, if it is a terminal that can be redrawn."""
    console = Console(highlight=False)
    capable = sys.stdout is not None and sys.stdout.isatty() and not console.is_dumb_terminal
    return console if capable and console.encoding.startswith("utf") else None
