"""A model with changes that apply at once, without an update: hidden users, and new values of item attributes."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import polars as pl

from kinrec.api.queries.context import QueryContext
from kinrec.api.queries.inspection import get_history
from kinrec.api.recommender import Recommender
from kinrec.data.attributes import AttributeTable
from kinrec.data.ids import UNKNOWN_INDEX, Vocabulary
from kinrec.data.input_tables import InputTables
from kinrec.data.interactions import SOCIAL_GRAPH_INDEX
from kinrec.utils.arrays import IntArray

Instance = TypeVar("Instance")


@dataclass(frozen=True)
class MaskedVocabulary(Vocabulary):
    """Lookups do not find the ids at `hidden_indices`. All other ids keep their indices."""

    hidden_indices: IntArray = field(default_factory=lambda: np.empty(0, np.int32))

    def get_index(self, value: object) -> int:
        return UNKNOWN_INDEX if (index := super().get_index(value)) in self.hidden_indices else index

    def get_indices(self, ids: pl.Series) -> IntArray:
        return self._mask_indices(super().get_indices(ids))

    def find_indices(self, text: pl.Series) -> IntArray:
        return self._mask_indices(super().find_indices(text))

    def _mask_indices(self, indices: IntArray) -> IntArray:
        return np.where(np.isin(indices, self.hidden_indices), np.int32(UNKNOWN_INDEX), indices)


class OverriddenRecommender(Recommender):
    """It shares the scorer and the indexes of another model, so it is cheap to create. It is for queries only."""

    def __init__(
        self, model: Recommender, item_tables: Mapping[int, AttributeTable], hidden_indices: Mapping[int, IntArray]
    ) -> None:
        """Override `model`.

        Args:
            item_tables: By domain index, the attributes for rules and titles. Scores use those of `model`.
            hidden_indices: By domain index or SOCIAL_GRAPH_INDEX, the ids that count as unknown and are in no result.
        """
        vars(self).update(vars(model))
        self._unchecked_context = _override_context(model._context, item_tables, hidden_indices)
        self._snapshot, self._file = self._unchecked_context.snapshot, None

    @property
    def users(self) -> pl.Series:
        user_ids = super().users
        return user_ids.filter(self._context.get_visible_mask(SOCIAL_GRAPH_INDEX, np.arange(len(user_ids))))


def get_fresh_history(model: Recommender, user: str, fresh_tables: InputTables | None) -> pl.DataFrame:
    """Return `model.history(user)` with the events of `fresh_tables`."""
    return get_history(model._context, user, fresh_tables)


def pack_available_mask(model: Recommender, domain: str) -> bytes:
    """Return a bit for each item of `domain`: whether it is published by now, and meets the standing rule."""
    context = model._context
    [index] = context.get_domain_indices(domain)
    return np.packbits(context.item_rules.build_available_mask(index, len(context.item_ids[index]))).tobytes()


def _override_context(
    context: QueryContext, item_tables: Mapping[int, AttributeTable], hidden_indices: Mapping[int, IntArray]
) -> QueryContext:
    snapshot, vocabularies = context.snapshot, [*context.snapshot.items.values(), context.snapshot.users]
    for relation, indices in hidden_indices.items():
        vocabulary = vocabularies[relation]
        vocabularies[relation] = MaskedVocabulary(vocabulary.text, vocabulary.has_integer_ids, indices)
    attributes = replace(snapshot.attributes, items={**snapshot.attributes.items, **item_tables})
    snapshot = _copy_with_caches(
        snapshot,
        users=vocabularies.pop(),
        items=dict(zip(snapshot.items, vocabularies, strict=True)),
        interactions=_copy_with_caches(snapshot.interactions, attributes=attributes),
    )
    context = _copy_with_caches(context, snapshot=snapshot, hidden_indices=hidden_indices)
    if item_tables:
        vars(context).update(item_rules=replace(context.item_rules, snapshot=snapshot, _caps={}))
        vars(context).pop("titles", None)
    return context


def _copy_with_caches(instance: Instance, **values: Any) -> Instance:
    """Like `dataclasses.replace`, but it keeps the cached properties, and `values` can replace those too."""
    vars(duplicate := copy(instance)).update(values)
    return duplicate
