"""The errors that users meet, and helpers for wording them: suggestions, short reprs, tracebacks, hidden secrets."""

import difflib
import importlib.util
import json
import re
import reprlib
import signal
import traceback
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

_OUR_CODE = f"{Path(__file__).parent}/"
_PLUMBING = ("/torch/nn/modules/module.py", "/torch/nn/modules/container.py")
_SHORTEST_SECRET = 4  # Replacing anything shorter would garble messages, and hide nothing.
_secrets: dict[str, str] = {}


def keep_secret(text: str, shown_as: str = "<secret>") -> None:
    """Register a secret, so that `redacted` replaces it with `shown_as` in every later error message."""
    spellings = (text, repr(text)[1:-1], json.dumps(text)[1:-1], *text.splitlines())
    _secrets.update({each: shown_as for each in spellings if len(each) >= _SHORTEST_SECRET})


def redacted(message: str) -> str:
    for secret in sorted(_secrets, key=len, reverse=True):
        message = message.replace(secret, _secrets[secret])
    return message


class SimmasterError(Exception):
    """The base class of errors that are shown to the user as a message, with no traceback."""

    def __str__(self) -> str:
        return redacted(super().__str__())


class ConfigError(SimmasterError, ValueError):
    """The config or the environment is wrong, and training has not begun."""


class RunError(SimmasterError, RuntimeError):
    """A run failed after training had begun."""


class FatalError(SimmasterError):
    """A simulator failure that a restart could not fix, so the run should end."""


class Interrupted(KeyboardInterrupt):
    """A signal ended a run, which has been saved and cleaned up."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)
        super().__init__(number)  # Pickle calls the class with these, as when a pool of the user's runs `train`.

    def __str__(self) -> str:
        return f"interrupted by {self.signal.name}"


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the choice that `word` is most likely a misspelling of, whatever its case."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:200].lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def misspelt(name: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `name` is a typo for, or None. Stricter than `nearest`: one shared word is not enough.

    So `gama` is `gamma` and `entropy` is `entropy_coef`, but `normalize_advantages` is not `normalize_returns`.
    """

    def words(text: str) -> list[str]:
        return re.findall(r"[^_-]+", re.sub(r"^(n|num)_", "", text.lower()))

    def is_slip(choice: str) -> bool:
        """Whether the words that only `name` has begin those that only `choice` has, or are spelt almost alike."""
        ours, theirs = words(name), words(choice)
        extra = "".join(word for word in ours if word not in theirs)
        missing = "".join(word for word in theirs if word not in ours)
        likeness = 0.65 if len(ours) == len(theirs) else 0.9
        return missing.startswith(extra) or nearest(extra, [missing], likeness) is not None

    return nearest(name, filter(is_slip, choices))


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a question that offers the choice that `word` is a typo for, or "" if there is none."""
    return f"Did you mean {match!r}?" if (match := misspelt(word, choices)) else ""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choice, or lists them all when none is near."""
    choices = sorted(choices)
    if question := did_you_mean(word, choices):
        return question
    return f"Choose from: {', '.join(choices)}." if choices else ""


def require(purpose: str, extra: str, packages: Mapping[str, str]) -> None:
    """Raise a `ConfigError` with install advice if an extra is missing. `packages` maps modules to pip names."""
    if not all(map(importlib.util.find_spec, packages)):
        raise ConfigError(
            f"{purpose} needs the {extra!r} extra. Install it with\n    pip install {' '.join(packages.values())}\n"
            f'or, in a clone of simmaster, with\n    pip install -c constraints.txt ".[{extra}]"'
        )


class _Shortener(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 3, 80, 80

    def repr_str(self, value: Any, level: int) -> str:
        """Return a shortened repr, hiding secrets first, since a truncated secret would not be recognised."""
        return super().repr_str(redacted(value) if isinstance(value, str) else value, level)

    def repr_bytes(self, value: Any, level: int) -> str:
        return self.repr_str(value, level)  # The base class would spell them all out first.


class _NameShortener(_Shortener):
    def repr_bytes(self, value: Any, level: int) -> str:
        return self.repr_str(value.decode(errors="backslashreplace"), level)


def brief(value: object) -> str:
    """Return a repr of bounded size, for untrusted values."""
    return _Shortener().repr(value)


def brief_name(name: object) -> str:
    """Return a short repr of a client's name, or a list of them, with bytes shown as text."""
    return _NameShortener().repr(name)


def name_of(given: object) -> str:
    """Return a short name for a class, a function, a callable object or a reference to one."""
    if isinstance(given, str):
        return given.rpartition("/")[2] if given.startswith("/") else given
    return name_of(given.func) if isinstance(given, partial) else getattr(given, "__name__", type(given).__name__)


def explain(error: BaseException) -> str:
    """Format one of our errors as its message, and any other as a traceback that starts in the user's code."""
    if isinstance(error, SimmasterError):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    theirs = [frame for frame in report.stack if not frame.filename.startswith((_OUR_CODE, "<frozen", "<string>"))]
    theirs = [frame for frame in theirs if not frame.filename.endswith(_PLUMBING)]
    if theirs:  # With no frame of theirs the fault is ours, and the whole stack is wanted.
        report.stack = traceback.StackSummary.from_list(theirs)
    return redacted("".join(report.format()).rstrip())


def explain_call(error: BaseException) -> str:
    """Format an error as `explain` does, or as just its message if the call itself failed, as with bad arguments."""
    return explain(error) if error.__traceback__ and error.__traceback__.tb_next else f"{error}."
