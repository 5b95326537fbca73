"""Formatting the findings of `simmaster check` as text."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from simmaster.config.algorithms import needs_of_saved
from simmaster.errors import name_of
from simmaster.report.text import counted, number, size

_INDENT, _WIDTH = 16, 116
_SHOWN_KEYS = ["variant", "lr", "gamma", "batch_size", "minibatch_size", "epochs", "noise_std", "novelty"]
_SHOWN_KEYS += ["updates_per_step", "replay_size", "learning_starts", "n_step", "prioritized", "hindsight"]


def describe_findings(findings: Mapping[str, Any]) -> str:
    rows = [*_rows(findings), *(("Warning", text[0].upper() + text[1:]) for text in findings["warnings"])]
    indent, count = " " * _INDENT, len(findings["warnings"])
    lines = [
        textwrap.fill(text, _WIDTH, initial_indent=heading.ljust(_INDENT), subsequent_indent=indent)
        for heading, text in rows
    ]
    verdict = f"Ready to train, with {counted(count, 'warning')}." if count else "Ready to train."
    return "\n".join([*lines, verdict])


def _rows(findings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    environment, ram, config = findings["environment"], findings["memory_bytes"], findings["config"]
    if "policies" in findings:
        yield from _environment(environment | {"episodes": 0})
        for name, own in findings["policies"].items():
            yield "Policy", f"{name}{'' if own['train'] else ' (frozen)'}, which plays {own['agents']}"
            played = [("Random play", text) for _, text in _episodes(own["random_play"])]
            rows = [*_spaces(own), *played, *_network(own)]
            rows += [_algorithm(own["algorithm"], config)] if own["train"] else []
            yield from ((f"  {heading}", text) for heading, text in rows)
    else:
        yield from _spaces(findings)
        yield from _environment(environment) if environment else ()
        yield from _network(findings)
        yield _algorithm(config["algorithm"], config)
    if findings["updates"] is not None:
        yield "Budget", f"{counted(config['run']['steps'], 'step')} buy about {counted(findings['updates'], 'update')}"
    if config["demonstrations"]:
        yield "Demonstrations", config["demonstrations"]["dataset"]
    if findings["simulators"]:
        yield "Simulators", findings["simulators"]["summary"]
    names = needs_of_saved(config["algorithm"]).ram_parts
    parts = ", ".join(f"{name} {size(ram[key])}" for key, (name, _) in names.items() if key in ram)
    yield "RAM", f"about {size(ram['total'])} of the {size(ram['available'])} available: {parts}"


def _spaces(found: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Observations", textwrap.shorten(found["observation_space"], 600)
    yield "Actions", textwrap.shorten(found["action_space"], 600)


def _network(found: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    network = found["network"]
    frozen = f", of which {network['frozen']:,} are frozen" if network["frozen"] else ""
    yield "Network", f"{network['summary']}; {network['parameters']:,} parameters{frozen}"
    for part, layers in network["layers"].items():
        yield "", f"{part}: {', '.join(layers)}"


def _algorithm(settings: Mapping[str, Any], config: Mapping[str, Any]) -> tuple[str, str]:
    shown = ", ".join(f"{key} {str(settings[key]).lower()}" for key in _SHOWN_KEYS if key in settings)
    if settings.get("optimizer", "adam") != "adam" or settings.get("parameter_groups"):
        groups = len(settings.get("parameter_groups", ()))
        shown += f", optimizer {name_of(settings['optimizer'])}" + (
            f" with {counted(groups, 'parameter group')}" if groups else ""
        )
    return "Algorithm", f"{name_of(settings['name'])} on {config['env']['count']} environments: {shown}"


def _episodes(found: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if found["episodes"]:
        means = f"mean return {number(found['return_mean'])}, mean length {number(found['length_mean'])}"
        yield "", f"{counted(found['episodes'], 'episode')}: {means}"


def _environment(found: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if found["action_masks"]:
        yield "Masks", f"in the {found['action_masks']}"
    low, high = map(number, found["reward_range"])
    yield "Random play", f"{found['steps']:,} steps, all finite and of the right shape; rewards from {low} to {high}"
    yield from _episodes(found)
    if found["info_numbers"]:
        yield "", f"logged from each last info: {', '.join(found['info_numbers'])}"
    if found["repeatable"] is None:  # It is a tensor environment.
        yield "Step time", f"{number(1 / found['step_seconds'])} steps a second over all the copies, with these checks"
        return
    other = "another gives other results" if found["seeds_matter"] else "another gives the same results"
    yield "Seeding", f"the same seed repeats, and {other}" if found["repeatable"] else "the same seed does not repeat"
    seconds = found["step_seconds"]
    time = f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{number(round(seconds * 1e3, 1))} ms"
    yield (
        "Step time",
        f"{time} for one environment alone with a simulator's checks, or {number(1 / seconds)} steps a second",
    )
