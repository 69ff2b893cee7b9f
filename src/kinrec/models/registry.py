"""The model registry: model classes by name, and construction from a name, a spec string or a JSON file."""

import inspect
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from kinrec.models.base import Model
from kinrec.utils.errors import KinrecError, build_unknown_name_error
from kinrec.utils.paths import expand_path

ModelClass = TypeVar("ModelClass", bound=type[Model])

#: The registered model classes by name, in the order of `kinrec models`.
MODELS: dict[str, type[Model]] = {}


def register_model(model_class: ModelClass) -> ModelClass:
    """Class decorator that makes a `Model` subclass available by its `name` to every command and function.

    Registering a class with the same module and qualified name again replaces it, as a module reload requires.

    Raises:
        KinrecError: If `model_class` is not a concrete `Model`, or its `name` is malformed or already registered.
    """
    if not (inspect.isclass(model_class) and issubclass(model_class, Model)) or inspect.isabstract(model_class):
        raise KinrecError(f"register_model expects a Model subclass that implements fit, got {model_class!r}.")
    name = getattr(model_class, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"[\w+-]+", name):
        raise KinrecError(f"{model_class.__name__}.name must consist of letters, digits, _, + and -, got {name!r}.")
    existing = MODELS.get(name, model_class)
    if (existing.__module__, existing.__qualname__) != (model_class.__module__, model_class.__qualname__):
        raise KinrecError(f"Model name {name!r} is already registered by {existing.__module__}.{existing.__name__}.")
    MODELS[name] = model_class
    return model_class


def create_model(name: str, settings: Mapping[str, Any]) -> Model:
    """Return the registered model `name`, configured with `settings`."""
    if name not in MODELS:
        raise build_unknown_name_error("model", name, MODELS)
    return MODELS[name](**settings)


def parse_model(text: str, settings: Mapping[str, Any] | None = None) -> Model:
    """Return the model that `text` specifies: "NAME KEY=VALUE ..." or a .json path. `settings` take precedence."""
    if text.endswith(".json"):
        record = read_settings(expand_path(text))
        return create_model(record["model"], {**record["settings"], **(settings or {})})
    name, *assignments = text.split() or [""]
    if malformed := [assignment for assignment in assignments if "=" not in assignment]:
        raise KinrecError(f"Expected KEY=VALUE after the model's name, not {malformed[0]!r}.")
    return create_model(name, {**dict(assignment.split("=", 1) for assignment in assignments), **(settings or {})})


def read_settings(path: Path) -> dict[str, Any]:
    """Read a JSON object with the keys `model` and `settings`, as `kinrec tune` writes it."""
    try:
        match record := json.loads(path.read_bytes()):
            case {"model": str(), "settings": dict()}:
                return dict(record)
    except OSError as error:
        raise KinrecError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise KinrecError(f"{path} is not JSON: {error}.") from error
    raise KinrecError(f'{path} must hold {{"model": NAME, "settings": {{...}}}}, as `kinrec tune` writes it.')
