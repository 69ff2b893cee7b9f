"""The item changes and deletions that a served model does not have yet. Unlike events, they affect every request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from kinrec.api.overrides import OverriddenRecommender
from kinrec.api.recommender import Recommender
from kinrec.data.attribute_merging import merge_rows
from kinrec.data.attribute_updates import AttributeInput
from kinrec.data.attributes import AttributeTable
from kinrec.data.ids import UNKNOWN_INDEX
from kinrec.data.interactions import SOCIAL_GRAPH_INDEX
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.serving.logs import log_event
from kinrec.serving.store import Deletion, EventStore, ItemChange, build_item_tables
from kinrec.utils.arrays import IntArray
from kinrec.utils.errors import KinrecError


@dataclass(frozen=True)
class PendingItems:
    """A domain's attributes with the changes applied."""

    #: A row for each item of the model, followed by one for each of `new_indices`.
    table: AttributeTable
    #: The row of each item that the model lacks. Such an item is listed only after the next update.
    new_indices: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class PendingChanges:
    #: The changes up to this position of the store are applied.
    position: int
    #: By domain index, only for the domains with changes.
    items: Mapping[int, PendingItems] = field(default_factory=dict)
    deletions: Sequence[Deletion] = ()
    #: By relation, the indices of the users of `deletions`.
    deleted_indices: Mapping[int, IntArray] = field(default_factory=dict)
    #: The model with the changes, or None without any.
    model: Recommender | None = None

    def get_items(self, snapshot: ModelSnapshot, domain: int) -> PendingItems:
        if domain in self.items:
            return self.items[domain]
        item_count = snapshot.interactions.domains[domain].shape[1]
        return PendingItems(snapshot.attributes.items.get(domain) or AttributeTable.create_empty(item_count))

    def add_changes(
        self,
        model: Recommender,
        store: EventStore,
        position: int,
        item_changes: Sequence[ItemChange],
        deletions: Sequence[Deletion],
    ) -> Self:
        """Return the changes of `model` up to `position`. The arguments have those that follow `self.position`."""
        snapshot, items, deleted_indices = model.snapshot, dict(self.items), dict(self.deleted_indices)
        vocabularies = [*snapshot.items.values(), snapshot.users]
        for domain, name in enumerate(snapshot.items):
            if domain_changes := [change for change in item_changes if change.domain == name]:
                try:
                    items[domain] = _merge_changes(self.get_items(snapshot, domain), domain_changes, snapshot)
                except KinrecError:  # They were validated for a model with other attribute kinds.
                    log_event("item_changes_deferred", "warning", domain=name, count=len(domain_changes))
        for relation in (SOCIAL_GRAPH_INDEX, *snapshot.user_item_domains) if deletions else ():
            indices = store.find_deleted_users(vocabularies[relation].text, deletions)
            deleted_indices[relation] = np.union1d(indices, deleted_indices.get(relation, indices))
        overridden_model = OverriddenRecommender(
            model,
            {
                domain: pending.table.take_rows(np.arange(len(vocabularies[domain])))
                for domain, pending in items.items()
            },
            deleted_indices,
        )
        return type(self)(position, items, [*self.deletions, *deletions], deleted_indices, overridden_model)


def _merge_changes(pending: PendingItems, changes: Sequence[ItemChange], snapshot: ModelSnapshot) -> PendingItems:
    """All of `changes` are in one domain."""
    options = snapshot.read_options.with_options(columns={"item": "item", "domain": ""})
    attribute_input = AttributeInput.read(build_item_tables(changes), None, snapshot.fitted_data, options)
    [rows], catalog = attribute_input.tables, snapshot.items[changes[0].domain]
    indices, new_indices = catalog.find_indices(rows.ids), dict(pending.new_indices)
    is_new = indices == UNKNOWN_INDEX
    indices[is_new] = [
        new_indices.setdefault(item, len(catalog) + len(new_indices)) for item in rows.ids.filter(is_new)
    ]
    old_indices = np.arange(len(catalog) + len(new_indices))
    old_indices[len(pending.table) :] = UNKNOWN_INDEX
    table = merge_rows(pending.table.take_rows(old_indices), rows, indices, options, attribute_input.notes)
    return replace(pending, table=table, new_indices=new_indices)
