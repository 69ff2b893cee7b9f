"""Stable tags for the dataclasses that a model file stores, so that the file never names a Python class."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from types import MappingProxyType
from typing import TypeVar

from kinrec.utils.errors import KinrecError

Class = TypeVar("Class", bound=type)

_types_by_tag: dict[str, type] = {}
_tags_by_type: dict[type, str] = {}
#: A read-only view of the registered types, by tag.
PERSISTENT_TYPES: Mapping[str, type] = MappingProxyType(_types_by_tag)


def register_persistent_type(tag: str) -> Callable[[Class], Class]:
    """Return a decorator that lets a model file store instances of a dataclass under `tag`.

    A field can hold a NumPy array, a `scipy.sparse.csr_array`, a JSON scalar, another registered dataclass, or a
    tuple or dict of those. Its key in the file is its name, unless `field(metadata={"key": ...})` sets another one,
    which lets a field be renamed without a migration.
    """

    def register_type(cls: Class) -> Class:
        owner = _types_by_tag.get(tag, cls)
        if (owner.__module__, owner.__qualname__) != (cls.__module__, cls.__qualname__):
            raise KinrecError(f"The type tag {tag!r} is already registered for {owner.__module__}.{owner.__name__}.")
        _types_by_tag[tag], _tags_by_type[cls] = cls, tag
        return cls

    return register_type


def get_type_tag(cls: type) -> str:
    if cls not in _tags_by_type:
        raise KinrecError(f"Cannot save a {cls.__name__}: decorate the dataclass with register_persistent_type(tag).")
    return _tags_by_type[cls]


def get_field_keys(cls: type) -> dict[str, str]:
    """Return the key in a model file of each constructor field of the dataclass `cls`, by field name."""
    return {field.name: field.metadata.get("key", field.name) for field in fields(cls) if field.init}
