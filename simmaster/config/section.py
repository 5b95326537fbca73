"""`Section`: the frozen pydantic base class of every config section, which rejects unknown keys."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, model_validator


class Section(BaseModel):
    """A group of keys. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, serialize_by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _allow_empty(cls, given: Any) -> Any:
        """Treat a null section as empty, so that one whose keys are all commented out gets its defaults."""
        if not isinstance(given, dict):
            return {} if given is None else given
        headings = {name for name, field in cls.model_fields.items() if field.default == {}}
        return {key: value for key, value in given.items() if value is not None or key not in headings}


_Section = TypeVar("_Section", bound=Section)


def key_of(section: type[Section], name: str) -> str:
    """Return the config key for one of a section's attributes. They differ only where the key is `class`."""
    return getattr(section.model_fields.get(name), "alias", None) or name


def with_defaults(section: _Section, defaults: Mapping[str, Any]) -> _Section:
    """Return a copy of a section that has these values for whichever of their keys the user has not set."""
    return section.model_copy(update={k: v for k, v in defaults.items() if k not in section.model_fields_set})


def with_other_defaults(section: _Section, defaults: Mapping[str, Any]) -> _Section:
    """Do as `with_defaults` does, but leave those keys counted as not set."""
    return section.model_construct(set(section.model_fields_set), **dict(with_defaults(section, defaults)))
