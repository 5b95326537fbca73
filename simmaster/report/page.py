"""Rendering `report.html`, a run's charts in one file with no script, so that it opens offline."""

import html
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from simmaster.config.yaml_text import undump
from simmaster.report.bottleneck import PARTS, advise
from simmaster.report.chart import Points, Samples, line_chart
from simmaster.report.lines import success_rate
from simmaster.report.text import duration, number, printable

_Lines = Iterable[Mapping[str, Any]]
_SMALL, _WIDE = (330, 190), (1050, 280)
_MOST_VIDEOS = 6
_LARGEST_DRAWN = 1e300  # Beyond it, an axis would overflow.
_RETURNS = {"return_mean", "unperturbed_return", "return_std"}
_SHOWN_ELSEWHERE = {"steps", "seconds", "updates", "learned_steps", "episodes", "return_mean", "steps_per_second"}
_SHOWN_ELSEWHERE |= {"eval_return_mean", "withheld", "dropped_messages", "restarts", *(f"{p}_busy" for p in PARTS)}


def render_page(title: str, summary: Mapping[str, Any], metrics: _Lines, evaluations: _Lines, config: str) -> str:
    """Render `report.html` from the contents of `summary.json`, `metrics.jsonl`, `eval.jsonl` and `config.yaml`."""
    evaluations = list(evaluations)
    evaluated = _series(map(_scores, evaluations))  # At the steps of the weights, which the metrics trail.
    series = evaluated | _series(metrics) | evaluated
    scores, losses = _scores_and_losses(series)
    returns = _figure("return_mean", series, _WIDE) if "return_mean" in series else "<p>No episode has ended.</p>"
    ending = f" (stop reason: {summary['stop_reason']})" if summary["stop_reason"] else ""
    versions = ", ".join(f"{name} {version}" for name, version in summary["versions"].items())
    body = f"""\
<p>{as_text(summary["run_dir"])}{as_text(ending)}</p>
{_headline(summary, success_rate({name: points[-1, 1] for name, points in series.items()}))}
<h2>Returns</h2>
{returns}
{_grid(_figure(name, series) for name in scores)}
{_videos(evaluations)}
<h2>Losses and other metrics</h2>
{_grid(_figure(name, series) for name in losses) or "<p>There has been no update.</p>"}
<h2>Throughput, and where the time went</h2>
{_timing(series, config, summary["device"]) if "steps_per_second" in series else "<p>There has been no update.</p>"}
<h2>Config</h2>
<pre>{as_text(config)}</pre>
<p>On {as_text(summary["device"])}, with {as_text(versions)}. Every chart's horizontal axis is steps.</p>"""
    return as_page(title, body)


def as_page(title: str, body: str) -> str:
    """Return a whole HTML document, with the style that all reports share."""
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{as_text(title)}: simmaster</title>
<style>{Path(__file__).with_suffix(".css").read_text()}</style>
</head>
<body>
<h1>{as_text(title)}</h1>
{body}
</body>
</html>
"""


def _scores(evaluation: Mapping[str, Any]) -> dict[str, Any]:
    policies = evaluation.get("policies", {})
    returns = {f"eval/{name}/return_mean": each["return_mean"] for name, each in policies.items()}
    if len(policies) < 2:
        returns = {"eval/return_mean": evaluation["return_mean"]}
    return {"steps": evaluation["steps"], **returns, **{f"eval/info/{k}": v for k, v in evaluation["info"].items()}}


def _videos(evaluations: Sequence[Mapping[str, Any]]) -> str:
    """Show the first video, the last, and a few between them."""
    if not (filmed := [each for each in evaluations if "video" in each]):
        return ""
    shown = [filmed[index] for index in np.unique(np.linspace(0, len(filmed) - 1, _MOST_VIDEOS).round().astype(int))]
    return "<h2>Evaluation videos</h2>" + _grid(
        f"<figure><figcaption>At {each['steps']:,} steps<span>return {number(each['returns'][0])}</span></figcaption>"
        f'<img src="videos/{as_text(Path(each["video"]).name)}" alt="The first episode of that evaluation"></figure>'
        for each in shown
        if each["returns"]
    )


def _scores_and_losses(names: Iterable[str]) -> tuple[list[str], list[str]]:
    keys = {name: name.split("/", 2)[-1] if name.startswith("policies/") else name for name in names}
    repeated = {key for name, key in keys.items() if name != key}  # The leading policy's, again without its name.
    scores, losses = [], []
    for name, key in keys.items():
        if name in repeated:
            continue
        if key.startswith(("eval/", "info/")) or (key in _RETURNS and name != "return_mean"):
            scores.append(name)
        elif key not in _SHOWN_ELSEWHERE:
            losses.append(name)
    return scores, losses


def _series(metrics: _Lines) -> dict[str, Points]:
    series: dict[str, Samples] = defaultdict(Samples)
    for line in metrics:
        for name, value in line.items():
            if isinstance(value, int | float) and abs(value) < _LARGEST_DRAWN:
                series[name].add(line["steps"], value)
    return {name: samples.points() for name, samples in series.items()}


def _headline(summary: Mapping[str, Any], success: float | None) -> str:
    facts = {
        "Status": summary["status"],
        "Mean return": number(summary["return_mean"]),
        **({} if success is None else {"Success": f"{success:.0%}"}),
        "Steps": f"{summary['steps']:,}",
        "Episodes": f"{summary['episodes']:,}",
        "Time": duration(summary["seconds"]),
        "Steps a second": f"{summary['steps_per_second']:,.0f}",
    }
    if summary.get("restarts"):
        facts["Restarts"] = f"{summary['restarts']:,}"
    cards = "".join(f"<div><dt>{as_text(name)}</dt><dd>{as_text(value)}</dd></div>" for name, value in facts.items())
    return f"<dl>{cards}</dl>" + (f'<pre class="error">{as_text(summary["error"])}</pre>' if summary["error"] else "")


def _timing(series: Mapping[str, Points], config: str, device: str) -> str:
    busy = {part: series[f"{part}_busy"] * [1, 100] for part in PARTS}
    seconds = np.diff(series["seconds"][:, 1], prepend=0) + 1e-9
    shares = {part: float(np.average(points[:, 1], weights=seconds)) for part, points in busy.items()}
    bars = "".join(
        f'<tr><th>{part}</th><td class="s{index}"><div class="bar" style="--share: {share:.0f}%"></div></td>'
        f"<td>{share:.0f} %</td></tr>"
        for index, (part, share) in enumerate(shares.items())
    )
    busiest = max(shares, key=shares.__getitem__)
    remedies = advise(busiest, undump(config), device)
    advice = f"<p>The bottleneck was the {busiest}. {remedies}</p>"
    figures = [
        _figure("steps_per_second", series, from_zero=True),
        f"<figure><figcaption>Share of the run spent busy</figcaption><table>{bars}</table>{advice}</figure>",
        f"<figure><figcaption>The same over time, in %</figcaption>{line_chart(busy, *_SMALL, True)}</figure>",
    ]
    return _grid(figures)


def _figure(name: str, series: Mapping[str, Points], size: tuple[int, int] = _SMALL, from_zero: bool = False) -> str:
    title = as_text(name).replace("/", "/<wbr>")  # A long name wraps there.
    caption = f"<figcaption><div>{title}</div><span>last {number(series[name][-1, 1])}</span></figcaption>"
    kind = ' class="wide"' if size == _WIDE else ""
    return f"<figure{kind}>{caption}{line_chart({printable(name): series[name]}, *size, from_zero)}</figure>"


def _grid(figures: Iterable[str]) -> str:
    return f'<div class="charts">{inner}</div>' if (inner := "".join(figures)) else ""


def as_text(value: object) -> str:
    """Escape a value for HTML."""
    return html.escape(printable(value))
