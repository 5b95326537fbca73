"""Reading YAML 1.2 as plain values, with the line of each key, and writing it back."""

import io
import re
import zlib
from collections.abc import Callable
from copy import deepcopy
from enum import Enum
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.representer import SafeRepresenter

from simmaster.config.secrets import is_secret_key, without_secrets
from simmaster.config.values import Key, Unquoted
from simmaster.errors import ConfigError, brief

_MAX_VALUES = 100_000
_MAX_DEPTH = 32
_MOST_DIGITS = 300
_TAG = "tag:yaml.org,2002:"
_AMBIGUOUS_WORDS = {"yes", "no", "on", "off", "none"}
_EXPONENT = re.compile(r"[-+]?(\d[\d_]*(\.\d*)?|\.\d+)[eE][-+]?\d+")
_SCALARS = ("str", "int", "float", "bool", "null", "timestamp", "value")
_TUPLE = "!tuple"
_NUMPY_SCALARS = {f"!{np.dtype(code).name}": np.dtype(code).type for code in "?bhilBHILefd"}
_UNDECODED = "\ufffd"  # What stands for bytes that were not text.
_PASTED_SPACES = re.compile("[\u00a0\u202f\u3000]")
_INVISIBLE = re.compile("[\u200b\ufeff]")


class Document:
    """Parsed YAML: its `value`, and the `lines` of its keys. Where `verbatim(key)` is true, a value stays text."""

    def __init__(self, text: str, source: str, verbatim: Callable[[Key], bool] = lambda key: False) -> None:
        self.lines: dict[Key, int] = {}
        self._source, self._verbatim = source, verbatim
        self._budget = _MAX_VALUES
        self._yaml = YAML(typ="safe", pure=True)
        self._text = text = "\n".join(_tidy(line) for line in re.split(r"\r\n|\r|\n", text))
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
        if isinstance(node, SequenceNode) and node.tag in (_TAG + "seq", _TUPLE):
            items = [self._read(item, (*key, str(index))) for index, item in enumerate(node.value)]
            return tuple(items) if node.tag == _TUPLE else items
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
            name = self._read_key(name_node)
            path = (*key, *str(name).split("."))
            if name in own:
                raise self._error(name_node, f"{'.'.join(path)} is given twice, first on line {lines[name]}")
            self.lines[path] = lines[name] = name_node.start_mark.line + 1
            own[name] = self._read(value_node, path)
        return {**merged, **own}

    def _read_key(self, node: Node) -> Any:
        if isinstance(node, SequenceNode) and node.tag == _TUPLE and all(item.id == "scalar" for item in node.value):
            return self._read(node, ())
        if not isinstance(node, ScalarNode):
            raise self._error(node, "a key must be one word")
        name = self._read_scalar(node, ())
        return str(name) if isinstance(name, Unquoted) else name

    def _read_scalar(self, node: Node, key: Key) -> Any:
        kind = str(node.tag).removeprefix(_TAG)
        if not isinstance(node, ScalarNode) or kind not in (*_SCALARS, *_NUMPY_SCALARS):
            raise self._error(node, f"the tag {brief(kind)} is not supported: a config holds plain values only")
        text = str(node.value)
        if _UNDECODED in self._text[node.start_mark.index : node.end_mark.index]:
            raise self._error(node, "this is not UTF-8 text. Save the file as UTF-8")
        if kind in _NUMPY_SCALARS:
            try:
                return _NUMPY_SCALARS[kind](text == "True" if kind == "!bool" else text)
            except (ValueError, OverflowError):
                raise self._error(node, f"{brief(text)} is not a valid {kind[1:]}") from None
        if node.style is None:
            if text[:1] in tuple("\u2018\u2019\u201c\u201d"):
                raise self._error(node, "this value is in typographic quotes. Use straight ones, or none")
            if text.lower() in _AMBIGUOUS_WORDS:
                return Unquoted(text)
            if not self._verbatim(key) and _EXPONENT.fullmatch(number := text.replace("\u2212", "-")):
                return float(number.replace("_", ""))
        if kind in ("str", "timestamp", "value") or (self._verbatim(key) and kind != "null"):
            return text
        if kind == "int" and len(text) > _MOST_DIGITS:
            raise self._error(node, f"this number has over {_MOST_DIGITS} digits. If it is text, put it in quotes")
        try:
            return self._yaml.constructor.construct_object(node)
        except (ValueError, KeyError, IndexError):
            raise self._error(node, f"{brief(text)} is not a valid {kind}") from None

    def _error(self, node: Node, problem: str) -> ConfigError:
        return ConfigError(f"{self._source}, line {node.start_mark.line + 1}: {problem}.")

    def _syntax_error(self, error: Exception, text: str) -> ConfigError:
        if not isinstance(error, MarkedYAMLError) or error.problem_mark is None:
            hint = " If it is text, save it as UTF-8." if "\0" in text else ""
            return ConfigError(f"{self._source} is not YAML: {str(error).splitlines()[0]}.{hint}")
        lines = text.split("\n")
        index = min(error.problem_mark.line, len(lines) - 1)
        problem = " ".join(filter(None, [error.context, error.problem]))
        if "\t" in lines[index]:
            problem = "YAML does not allow a tab here. Use spaces"
        elif "alias" in problem and re.search(r"[:\[,-]\s*\*", lines[index]):
            problem += ". If that is a pattern, put it in quotes"
        elif index and re.match(r"\s*[\w.]+(:\S|\s*=)", lines[index - 1]):
            index, problem = index - 1, "write each key as `key: value`, with a space after the colon"
        line = lines[index].strip()[:100]
        may_be_secret = any(map(is_secret_key, re.findall(r"[\w-]+", f"{self._source} {line}")))
        return ConfigError(f"{self._source}, line {index + 1}: {problem}." + ("" if may_be_secret else f"\n    {line}"))


def _tidy(line: str) -> str:
    """Remove the odd spaces that pasting from a web page adds to a line, up to its first quote."""
    head, *rest = re.split(r"""(['"])""", line, maxsplit=1)
    head = _PASTED_SPACES.sub(" ", _INVISIBLE.sub("", head))
    head = re.sub(r"(?<=\S)[ \t]+", lambda gap: gap[0].replace("\t", " "), head)
    return "".join([head, *rest]).rstrip(" \t")


UNSAVED = "<not saved"


def dump(value: Any) -> str:
    """Return YAML that `Document` reads back with the same types. Any other object is marked with `UNSAVED`."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.width = 10_000
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(_plain(value), text)
    return text.getvalue().replace(_UNDECODED, "\\uFFFD")  # It can stand only within double quotes.


def undump(text: str) -> Any:
    """Return the value of YAML that `dump` has written. Parsing is slow, and a run reads its config several times."""
    return deepcopy(_undumped(text))


@lru_cache(maxsize=4)
def _undumped(text: str) -> Any:
    return Document(text, "the config").value


class _Representer(SafeRepresenter):
    def represent_text(self, text: str) -> ScalarNode:
        """Quote every string but a plain word, so that `Document` cannot read it back as another type."""
        bare = re.fullmatch(r"[A-Za-z_/][\w/.:-]*", text, re.ASCII) and text.lower() not in _AMBIGUOUS_WORDS
        return self.represent_scalar(_TAG + "str", text, style=None if bare else '"')

    def represent_tuple(self, items: tuple[Any, ...]) -> SequenceNode:
        return self.represent_sequence(_TUPLE, items, flow_style=True)

    def represent_numpy(self, number: np.generic) -> ScalarNode:
        return self.represent_scalar(f"!{number.dtype.name}", repr(number.item()))

    def ignore_aliases(self, data: object) -> bool:
        return True


_Representer.add_representer(str, _Representer.represent_text)
_Representer.add_representer(tuple, _Representer.represent_tuple)
_Representer.add_multi_representer(np.generic, _Representer.represent_numpy)


def _plain(value: Any) -> Any:
    """Copy a value, replacing anything that YAML cannot round-trip, such as a subclass, with a placeholder."""
    if type(value) is dict and all(map(_is_simple_key, value)):
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, Unquoted):
        return str.__str__(value)
    return value if _is_scalar(value) else f"{UNSAVED}: {_describe(value)}>"


def _is_scalar(value: object) -> bool:
    return value is None or type(value) in (str, bool, int, float, *_NUMPY_SCALARS.values())


def _is_simple_key(key: object) -> bool:
    return all(map(_is_scalar, key if type(key) is tuple else [key]))


def contents(value: dict[Any, Any] | list[Any] | tuple[Any, ...] | str) -> str:
    """Return a repr of a dict, list, tuple or string that ignores its subclass, and hides any secrets in a dict."""
    if isinstance(value, dict):
        return str([[_plain(key), _plain(item)] for key, item in without_secrets(dict(value)).items()])
    return str.__repr__(value) if isinstance(value, str) else str(_plain(list(value)))


def _describe(value: object) -> str:
    """Describe an object well enough to tell one lambda, partial or array from another."""
    if isinstance(value, partial):
        return f"partial {_plain([value.func, *value.args, without_secrets(value.keywords)])}"
    if isinstance(value, dict | list | tuple | str):
        return f"{type(value).__qualname__} {contents(value)}"
    if isinstance(value, Enum):
        return f"{type(value).__qualname__}.{value.name}"
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"ndarray {value.dtype}{list(value.shape)} with CRC {zlib.crc32(value.tobytes()):08x}"
    code = getattr(value, "__code__", None)
    where = f", line {code.co_firstlineno} of {Path(code.co_filename).name}" if code else ""
    return f"{getattr(value, '__qualname__', type(value).__qualname__)}{where}"
