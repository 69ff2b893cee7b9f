"""Conversion between nested dataclasses of arrays, and a JSON tree with the tensors that it references."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from kinrec.utils.arrays import Tensors
from kinrec.utils.type_tags import PERSISTENT_TYPES, get_field_keys, get_type_tag


class UnknownTypeTagError(LookupError):
    """The tree has a type tag, given as the only argument, that no imported module has registered."""


def serialize(root: object) -> tuple[Any, Tensors]:
    """Return the JSON tree of `root`, and its arrays by name.

    An array that is referenced several times is stored once, named after the path of its first reference.
    """
    tensors: Tensors = {}
    tensor_names: dict[int, str] = {}

    def serialize_children(children: Mapping[Any, Any], path: str) -> dict[Any, Any]:
        return {key: serialize_value(child, f"{path}.{key}".lstrip(".")) for key, child in children.items()}

    def serialize_value(value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray):
            if id(value) not in tensor_names:
                tensor_names[id(value)] = f"{path}#{len(tensors)}" if path in tensors else path
                tensors[tensor_names[id(value)]] = value
            return {"tensor": tensor_names[id(value)]}
        if isinstance(value, csr_array):
            arrays = serialize_children({"data": value.data, "indices": value.indices, "indptr": value.indptr}, path)
            return {"csr": list(arrays.values()), "shape": [int(size) for size in value.shape]}
        if isinstance(value, dict):
            return {"pairs": [list(pair) for pair in serialize_children(value, path).items()]}
        if isinstance(value, tuple | list):
            return list(serialize_children(dict(enumerate(value)), path).values())
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        tag, field_keys = get_type_tag(type(value)), get_field_keys(type(value))
        field_values = {key: getattr(value, name) for name, key in field_keys.items()}
        return {"type": tag, "fields": serialize_children(field_values, path)}

    return serialize_value(root, ""), tensors


def deserialize(tree: Any, tensors: Tensors) -> Any:
    """Invert `serialize`, with tuples for lists. It constructs only registered types, and imports nothing."""
    match tree:
        case {"tensor": name}:
            return tensors[name]
        case {"csr": arrays, "shape": shape}:
            matrix = csr_array(deserialize(arrays, tensors), shape=tuple(shape))
            matrix.check_format()  # Kernels do not check bounds.
            return matrix
        case {"type": tag, "fields": field_nodes}:
            if tag not in PERSISTENT_TYPES:
                raise UnknownTypeTagError(tag)
            cls = PERSISTENT_TYPES[tag]
            field_names = {key: name for name, key in get_field_keys(cls).items()}
            return cls(**{field_names[key]: deserialize(node, tensors) for key, node in field_nodes.items()})
        case {"pairs": pairs}:
            return dict(deserialize(pairs, tensors))
        case list():
            return tuple(deserialize(node, tensors) for node in tree)
        case dict():
            raise ValueError(f"unknown node with the keys {sorted(tree)}")
    return tree
