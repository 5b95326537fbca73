from pathlib import Path

from simmaster.report.display import Plan
from simmaster.report.text import duration, printable, sparkline


def test_a_sparkline_covers_the_whole_series_in_its_width():
    assert sparkline(list(range(80)), 8) == "▁▂▃▄▅▆▇█"
    assert sparkline([3.0, 3.0], 8) == "▁▁"


def test_time_left_is_the_nearer_limit():
    assert Plan(Path(), "", 1000, None, None).seconds_left(250, 10) == 30
    assert Plan(Path(), "", 1000, 15, None).seconds_left(250, 10) == 5
    assert [duration(seconds) for seconds in (59.6, 3725)] == ["1:00", "1:02:05"]


def test_control_characters_are_spelt_out():
    assert printable("a\x1b[2J\rb\né") == "a\\x1b[2J\\rb\né"
