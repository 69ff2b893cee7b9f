"""The users of a request: fitted users, new users with fresh interactions, or an anonymous basket."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from kinrec.api.queries.context import QueryContext
from kinrec.api.routing import UserIndices
from kinrec.data.fitted_data import FittedData
from kinrec.data.fresh_interactions import FreshInput, FreshInteractions
from kinrec.data.ids import MAX_SCALAR_IDS, UNKNOWN_INDEX, Vocabulary, clean_ids, restore_id_type
from kinrec.data.input_tables import InputTables, Tables
from kinrec.data.interactions import build_binary_matrix
from kinrec.data.read_options import ParseOptions
from kinrec.data.readers.tables import TableInput
from kinrec.data.selection import Selection, Selector, UserExclusions
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.scoring.base import FOLD_IN_MODEL_NAMES
from kinrec.utils.arrays import IntArray, build_one_hot_matrix
from kinrec.utils.errors import KinrecError, attach_argument_name


@dataclass(frozen=True)
class QueryUsers:
    """The ids and indices of a request's users, in the order of the results."""

    ids: pl.Series
    indices: UserIndices

    @classmethod
    def from_selection(
        cls,
        context: QueryContext,
        users: Selection | None,
        fresh_tables: InputTables | None,
        selector: Selector,
        basket: list[IntArray] | None = None,
    ) -> Self:
        """Resolve `users`, or every user if it is None. Unusable input is counted in `selector.notes`."""
        vocabulary = context.snapshot.users
        direct_ids = users if isinstance(users, list) and len(users) <= MAX_SCALAR_IDS else [users]
        direct_indices = list(dict.fromkeys(map(vocabulary.get_index, direct_ids)))
        if direct_indices and UNKNOWN_INDEX not in direct_indices:
            indices, positions = np.array(direct_indices), pl.Series(direct_indices, dtype=pl.UInt32)
            if not fresh_tables and basket is None:
                return cls(vocabulary.ids[positions], UserIndices.from_fitted(indices))
            text_ids = clean_ids(vocabulary.text[positions], "users")
            fresh = _merge_fresh_input(context, selector, fresh_tables, basket, None if basket is None else text_ids)
            return cls(vocabulary.ids[positions], _build_user_indices(indices, text_ids, fresh))
        text = None if users is None else selector.read_user_ids(users)
        fresh = _merge_fresh_input(context, selector, fresh_tables, basket, None if basket is None else text)
        if text is None:
            if not fresh:
                return cls(vocabulary.ids, UserIndices.from_fitted(np.arange(len(vocabulary))))
            is_new = vocabulary.find_indices(fresh.users.text) == UNKNOWN_INDEX
            text = pl.concat([vocabulary.text, fresh.users.text.filter(is_new)])
        indices = vocabulary.find_indices(text)
        fitted_rows = np.flatnonzero(indices != UNKNOWN_INDEX)
        # A fitted user's id is returned in the model's spelling, such as "7.0" for "7".
        ids = restore_id_type(
            text.clone().scatter(fitted_rows, vocabulary.text[indices[fitted_rows]]), vocabulary.has_integer_ids
        )
        return cls(ids, _build_user_indices(indices, text, fresh))

    @classmethod
    def create_anonymous(cls, context: QueryContext, basket: list[IntArray] | None, selector: Selector) -> Self:
        """Create one user, whose id is null and whose history is `basket`."""
        indices = UserIndices.from_fitted(np.array([UNKNOWN_INDEX]))
        if (fresh := _merge_fresh_input(context, selector, None, basket, None)) and len(fresh.changed_indices):
            indices = UserIndices(indices.fitted_indices, fresh.changed_indices, fresh.interactions)
        return cls(context.snapshot.users.ids.clear(1), indices)

    def with_exclusions(self, context: QueryContext, exclusions: UserExclusions | None) -> Self:
        """Exclude the pairs of `exclusions`, and each user's own id in the domains whose items are users."""
        if not exclusions and not context.snapshot.user_item_domains:
            return self
        catalogs, ids, excluded_items = list(context.snapshot.items.values()), self.ids.cast(pl.String), {}
        for domain in context.snapshot.user_item_domains:
            excluded_items[domain] = build_one_hot_matrix(catalogs[domain].find_indices(ids), len(catalogs[domain]))
        if exclusions:
            named_rows = ids.to_frame("id").with_row_index().drop_nulls().sort("id")
            positions = Vocabulary(named_rows["id"], False).find_indices(exclusions.user_ids)
            rows = np.append(named_rows["index"].to_numpy().astype(np.int64), UNKNOWN_INDEX)[positions]
            for domain, items in enumerate(exclusions.item_indices):
                is_known = (rows != UNKNOWN_INDEX) & (items != UNKNOWN_INDEX)
                pairs = build_binary_matrix(rows[is_known], items[is_known], (len(ids), len(catalogs[domain])))
                excluded_items[domain] = pairs + excluded_items[domain] if domain in excluded_items else pairs
        return replace(self, indices=replace(self.indices, excluded_items=excluded_items))


def read_fresh_tables(
    snapshot: ModelSnapshot, tables: Tables | None, links: TableInput | None, parse_options: ParseOptions
) -> InputTables | None:
    """Read `tables` and `links` with the options of the fit, overridden by `parse_options`. None if both are None.

    `tables` can also be `InputTables`, which are parsed already and include their links.
    """
    if isinstance(tables, InputTables):
        return tables
    if tables is None and links is None:
        return None
    read_options = snapshot.read_options.with_options(**parse_options)
    fresh_tables = InputTables.read([] if tables is None else tables, links, read_options)
    columns = parse_options.get("columns") or {}
    fresh_tables.check_columns_exist({role: name for role, name in columns.items() if role != "title"})
    return fresh_tables


def _build_user_indices(fitted_indices: IntArray, ids: pl.Series, fresh: FreshInteractions | None) -> UserIndices:
    if fresh is None:
        return UserIndices.from_fitted(fitted_indices)
    return UserIndices(fitted_indices, fresh.find_indices(ids), fresh.interactions)


def _merge_fresh_input(
    context: QueryContext,
    selector: Selector,
    tables: InputTables | None,
    basket: list[IntArray] | None,
    basket_user_ids: pl.Series | None,
) -> FreshInteractions | None:
    """Return None without fresh input. Raise KinrecError if there is some, and the model has no fold-in."""
    snapshot = context.snapshot
    if not tables and not any(map(len, basket or ())):
        return None
    with attach_argument_name("basket" if not tables else "history" if tables.tables else "links"):
        if not snapshot.scorer.supports_fresh_interactions:
            raise KinrecError(
                f"{snapshot.training.model} cannot use rows that it was not fitted on. Fit it again with them, "
                f"or fit a model with fold-in: {FOLD_IN_MODEL_NAMES}."
            )
        undirected, usable_masks = snapshot.read_options.undirected, context.router.scorable_masks
        fresh = FreshInteractions.from_input(
            FreshInput(tables, undirected, basket, basket_user_ids, usable_masks),
            FittedData(snapshot.users, snapshot.items, context.router.known_interactions),
        )
    selector.notes.update(fresh.notes)
    return fresh
