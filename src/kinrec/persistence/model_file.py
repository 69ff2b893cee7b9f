"""Writing and reading the model file. docs/model-file.md specifies the format."""

import json
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import polars as pl

from kinrec.data.ids import Vocabulary
from kinrec.data.interactions import InteractionMatrices
from kinrec.data.read_options import ReadOptions
from kinrec.persistence.identity import ModelIdentity
from kinrec.persistence.migration import migrate_manifest
from kinrec.persistence.snapshot import ModelSnapshot, TrainingRecord
from kinrec.utils.arrays import Tensors
from kinrec.utils.errors import ModelFileError
from kinrec.utils.serialization import UnknownTypeTagError, deserialize, serialize
from kinrec.utils.tensor_files import has_metadata_key, read_tensor_file, write_tensor_file

Result = TypeVar("Result")

FORMAT_VERSION = 2
MANIFEST_KEY = "kinrec"
#: The fields of `ModelSnapshot` that are stored under `parts`. The others have manifest entries of their own.
PART_NAMES = [
    field.name for field in fields(ModelSnapshot) if field.name not in ("users", "items", "training", "read_options")
]


class ModelOutline(NamedTuple):
    """The fields of a `ModelSnapshot` that can be read without the file's plug-in types."""

    users: Vocabulary
    interactions: InteractionMatrices
    identity: ModelIdentity
    watermarks: dict[str, int]


def write_model_file(snapshot: ModelSnapshot, path: Path) -> None:
    vocabularies = [snapshot.users, *snapshot.items.values()]
    parts, tensors = serialize({name: getattr(snapshot, name) for name in PART_NAMES})
    for index, vocabulary in enumerate(vocabularies):
        tensors[f"ids.{index}"] = np.frombuffer(json.dumps(vocabulary.text.to_list()).encode(), np.uint8)
    manifest = {
        "version": FORMAT_VERSION,
        "domains": list(snapshot.items),
        "integer_ids": [vocabulary.has_integer_ids for vocabulary in vocabularies],
        "parts": parts,
        "training": asdict(snapshot.training),
        "reading": asdict(snapshot.read_options),
    }
    write_tensor_file(path, MANIFEST_KEY, manifest, tensors)


def read_model_file(path: Path, memory_map: bool = False) -> ModelSnapshot:
    """Read a file of any released format. With `memory_map`, its arrays are views of the file instead of copies."""
    return _read(path, memory_map, _build_snapshot)


def check_model_file(path: Path) -> None:
    """Raise ModelFileError unless `path` has the header of a model. It reads the file only to explain a failure."""
    if not has_metadata_key(path, MANIFEST_KEY):
        read_model_outline(path)


def read_model_outline(path: Path, memory_map: bool = False) -> ModelOutline:
    def build_outline(manifest: dict[str, Any], tensors: Tensors) -> ModelOutline:
        parts = dict(manifest["parts"]["pairs"])
        values = {name: deserialize(parts[name], tensors) for name in ModelOutline._fields[1:]}
        return ModelOutline(_build_vocabulary(manifest, tensors, 0), **values)

    return _read(path, memory_map, build_outline)


def _read(path: Path, memory_map: bool, build: Callable[[dict[str, Any], Tensors], Result]) -> Result:
    manifest, tensors = read_tensor_file(path, MANIFEST_KEY, "model", FORMAT_VERSION, memory_map=memory_map)
    try:
        return build(migrate_manifest(manifest, tensors), tensors)
    except UnknownTypeTagError as error:
        raise ModelFileError(
            f"{path} holds the type {error.args[0]!r}, which is not registered. Import the plug-in module that "
            "defines it before opening the file (on the command line: kinrec --plugin MODULE ...)."
        ) from error
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ModelFileError(f"No release of kinrec saved {path}: its manifest is invalid ({error}).") from error


def _build_vocabulary(manifest: dict[str, Any], tensors: Tensors, index: int) -> Vocabulary:
    ids = pl.Series(json.loads(tensors[f"ids.{index}"].tobytes()), dtype=pl.String)
    return Vocabulary(ids, manifest["integer_ids"][index])


def _build_snapshot(manifest: dict[str, Any], tensors: Tensors) -> ModelSnapshot:
    return ModelSnapshot(
        users=_build_vocabulary(manifest, tensors, 0),
        items={name: _build_vocabulary(manifest, tensors, index) for index, name in enumerate(manifest["domains"], 1)},
        training=TrainingRecord(**manifest["training"]),
        read_options=ReadOptions(**manifest["reading"]),
        **deserialize(manifest["parts"], tensors),
    )
