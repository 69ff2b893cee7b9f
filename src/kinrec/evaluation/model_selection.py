"""Choosing the models of a comparison, and creating their adapters."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kinrec.data.readers.tables import is_table
from kinrec.evaluation.external_models import ExternalModelAdapter, PrecomputedRecommendations
from kinrec.evaluation.model_adapters import BuiltinModelAdapter, ModelAdapter, RandomRanking
from kinrec.evaluation.split import Split
from kinrec.evaluation.tuning import Tuned
from kinrec.models import Model, parse_model
from kinrec.utils.errors import KinrecError, MissingExtraError


def select_runnable_models(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the model `names` whose dependencies are installed, and a note that names the extra for any others."""
    errors = {}
    for name in names:
        try:
            parse_model(name).check_dependencies()
        except MissingExtraError as error:
            errors[name] = error
    notes = [f"Skipped {' and '.join(errors)}. {next(iter(errors.values()))}"] if errors else []
    return [name for name in names if name not in errors], notes


def create_adapters(models: Any) -> dict[str, ModelAdapter]:
    """Return an adapter by label. `models` is one model, an iterable of models, or a mapping from labels to models."""
    if isinstance(models, Mapping):
        return {str(label): _create_adapter(model) for label, model in models.items()}
    is_single_model = isinstance(models, Model) or is_table(models) or not isinstance(models, Iterable)
    adapters: dict[str, ModelAdapter] = {}
    for model in [models] if is_single_model else models:
        if (label := _get_default_label(model)) in adapters:
            raise KinrecError(f"Two models have the label {label!r}. Pass models as a mapping from labels to models.")
        adapters[label] = _create_adapter(model)
    return adapters


def _get_default_label(model: Any) -> str:
    if isinstance(model, str | os.PathLike):
        return str(model)
    if isinstance(model, Tuned):
        return f"{model.model.name}, tuned"
    if isinstance(model, Model):
        return " ".join([model.name, *(f"{key}={value}" for key, value in model.explicit_params.items())])
    return "lists" if is_table(model) else type(model).__name__


def _create_adapter(model: Any) -> ModelAdapter:
    if isinstance(model, type):
        raise KinrecError(f"Expected an instance, {model.__name__}(), got the class.")
    if isinstance(model, str):
        model = Tuned.open(model) if model.endswith(".json") else parse_model(model)
    if isinstance(model, Tuned):
        return BuiltinModelAdapter(model.model, model.record.get("fingerprint"))
    if isinstance(model, Model):
        return BuiltinModelAdapter(model)
    return PrecomputedRecommendations(model) if is_table(model) else ExternalModelAdapter(model)


def add_baselines(adapters: dict[str, ModelAdapter], split: Split) -> tuple[dict[str, ModelAdapter], str | None]:
    """Return `adapters` with the baselines of `split` appended, and the label that lifts are measured against.

    That is `random` for the task `cold`, `trending` for other tasks and chronological splits, and otherwise `popular`
    if it is among the models.
    """
    adapters, baseline = dict(adapters), _find_label(adapters, "popular")

    def append_adapter(name: str, adapter: ModelAdapter) -> str:
        adapters[label := f"{name} (built-in)" if name in adapters else name] = adapter
        return label

    if split.period or split.task:
        baseline = _find_label(adapters, "trending") or append_adapter("trending", _create_adapter("trending"))
    if split.task == "cold":
        baseline = append_adapter("random", RandomRanking())
    return adapters, baseline


def _find_label(adapters: dict[str, ModelAdapter], name: str) -> str | None:
    """Return the label of the built-in model `name` with its default settings."""
    config = _create_adapter(name).config
    return next((label for label, adapter in adapters.items() if adapter.config == config), None)
