"""YAML 1.2 text to plain values, remembering the line of each key; and back."""

import codecs
import io
import re
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.representer import SafeRepresenter

from simmaster.config.values import Unquoted
from simmaster.errors import ConfigError, brief

Key = tuple[str, ...]

_MAX_VALUES = 100_000
_MAX_DEPTH = 32
_TAG = "tag:yaml.org,2002:"
_AMBIGUOUS_WORDS = {"yes", "no", "on", "off", "none"}
_EXPONENT = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+")
_PASTED_SPACES = re.compile("[\u00a0\u202f\u3000]")
_INVISIBLE = re.compile("[\u200b\ufeff]")


def decode(data: bytes, source: str) -> str:
    """A file's text, however an editor saved it."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        text = data.decode(encoding, errors="replace")
        for number, line in enumerate(text.splitlines(), 1):
            if "\ufffd" in re.split(r"(?:^|\s)#", line)[0]:  # A comment may be in any encoding.
                raise ConfigError(f"{source}, line {number}: this is not UTF-8 text. Save it as UTF-8.") from error
        return text


class Document:
    """One YAML text, read. `verbatim` is true of keys whose values are always text, such as folder names."""

    def __init__(self, text: str, source: str, verbatim: Callable[[Key], bool] = lambda key: False) -> None:
        self.lines: dict[Key, int] = {}
        self._source, self._verbatim = source, verbatim
        self._budget = _MAX_VALUES
        self._yaml = YAML(typ="safe", pure=True)
        text = "\n".join(_tidy(line) for line in re.split(r"\r\n|\r|\n", text))
        try:
            root = self._yaml.compose(text)
        except (YAMLError, RecursionError) as error:
            raise self._syntax_error(error, text) from None
        self.value: Any = None if root is None else self._read(root, ())

    def _read(self, node: Node, key: Key) -> Any:
        self._budget -= 1
        if self._budget < 0 or len(key) > _MAX_DEPTH:
            raise self._error(node, "the values nest too deeply, or aliases repeat them too often")
        if isinstance(node, MappingNode) and node.tag == _TAG + "map":
            return self._read_mapping(node, key)
        if isinstance(node, SequenceNode) and node.tag == _TAG + "seq":
            return [self._read(item, (*key, str(index))) for index, item in enumerate(node.value)]
        return self._read_scalar(node, key)

    def _read_mapping(self, node: MappingNode, key: Key) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        lines: dict[Any, int] = {}
        for name_node, value_node in node.value:
            if name_node.tag == _TAG + "merge":
                parts = self._read(value_node, (*key, "<<"))
                for part in parts if isinstance(parts, list) else [parts]:
                    if not isinstance(part, dict):
                        raise self._error(value_node, "<< merges only sections of keys")
                    merged = {**part, **merged}
                continue
            if not isinstance(name_node, ScalarNode):
                raise self._error(name_node, "a key must be one word")
            name = self._read_scalar(name_node, ())
            name = str(name) if isinstance(name, str) else name
            path = (*key, *str(name).split("."))
            if name in own:
                raise self._error(name_node, f"{'.'.join(path)} is given twice, first on line {lines[name]}")
            self.lines[path] = lines[name] = name_node.start_mark.line + 1
            own[name] = self._read(value_node, path)
        return {**merged, **own}

    def _read_scalar(self, node: Node, key: Key) -> Any:
        kind = str(node.tag).removeprefix(_TAG)
        if not isinstance(node, ScalarNode) or kind not in (
            "str",
            "int",
            "float",
            "bool",
            "null",
            "timestamp",
            "value",
        ):
            raise self._error(node, f"the tag {brief(kind)} is not supported: a config holds plain values only")
        text = str(node.value)
        if node.style is None:
            if text[:1] in tuple("\u2018\u2019\u201c\u201d"):
                raise self._error(node, f"{text} is in typographic quotes. Use straight ones, or none")
            if text.lower() in _AMBIGUOUS_WORDS:
                return Unquoted(text)
            if not self._verbatim(key) and _EXPONENT.fullmatch(number := text.replace("\u2212", "-")):
                return float(number.replace("_", ""))
        if kind in ("str", "timestamp", "value") or (self._verbatim(key) and kind != "null"):
            return text
        try:
            return self._yaml.constructor.construct_object(node)
        except (ValueError, KeyError, IndexError):
            raise self._error(node, f"{brief(text)} is not a valid {kind}") from None

    def _error(self, node: Node, problem: str) -> ConfigError:
        return ConfigError(f"{self._source}, line {node.start_mark.line + 1}: {problem}.")

    def _syntax_error(self, error: Exception, text: str) -> ConfigError:
        if not isinstance(error, MarkedYAMLError) or error.problem_mark is None:
            return ConfigError(f"{self._source} is not YAML: {str(error).splitlines()[0]}.")
        lines = text.split("\n")
        index = min(error.problem_mark.line, len(lines) - 1)
        problem = " ".join(filter(None, [error.context, error.problem]))
        if "\t" in lines[index]:
            problem = "YAML does not allow a tab here. Use spaces"
        elif "alias" in problem and re.search(r"[:\[,-]\s*\*", lines[index]):
            problem += ". If that is a pattern, put it in quotes"
        elif index and re.match(r"\s*[\w.]+(:\S|\s*=)", lines[index - 1]):
            index, problem = index - 1, "write each key as `key: value`, with a space after the colon"
        return ConfigError(f"{self._source}, line {index + 1}: {problem}.\n    {lines[index].strip()[:100]}")


def _tidy(line: str) -> str:
    """Undo what pasting from a page adds to a line, short of its first quote."""
    head, *rest = re.split(r"""(['"])""", line, maxsplit=1)
    head = _PASTED_SPACES.sub(" ", _INVISIBLE.sub("", head))
    head = re.sub(r"(?<=\S)[ \t]+", lambda gap: gap[0].replace("\t", " "), head)
    return "".join([head, *rest]).rstrip(" \t")


UNSAVED = "<not saved"


def dump(value: Any) -> str:
    """`value` as YAML that `Document` reads back. An object that YAML cannot hold is marked with `UNSAVED`."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.width = 10_000
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(_plain(value), text)
    return text.getvalue()


class _Representer(SafeRepresenter):
    def represent_text(self, text: str) -> ScalarNode:
        """Quoted unless it is a plain word: `Document` reads more into bare text than YAML does."""
        bare = re.fullmatch(r"[A-Za-z_/][\w/.:-]*", text, re.ASCII) and text.lower() not in _AMBIGUOUS_WORDS
        return self.represent_scalar(_TAG + "str", text, style=None if bare else '"')


_Representer.add_representer(str, _Representer.represent_text)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, str):
        return str.__str__(value)
    if value is None or type(value) in (bool, int, float):
        return value
    return f"{UNSAVED}: {_describe(value)}>"


def _describe(value: object) -> str:
    """Enough to tell one lambda, partial or array from another."""
    if isinstance(value, partial):
        return f"partial {_plain([value.func, *value.args, value.keywords])}"
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"ndarray {value.dtype}{list(value.shape)} with CRC {zlib.crc32(value.tobytes()):08x}"
    code = getattr(value, "__code__", None)
    where = f", line {code.co_firstlineno} of {Path(code.co_filename).name}" if code else ""
    return f"{getattr(value, '__qualname__', type(value).__qualname__)}{where}"
