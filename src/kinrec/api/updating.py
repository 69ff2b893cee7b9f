"""Updating a fitted model with new events and links, and removing users from it."""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace

from kinrec.api.queries.expressions import check_expression
from kinrec.data.attributes import Attributes
from kinrec.data.forgetting import UNKNOWN_ITEMS_NOTE, UNKNOWN_USERS_NOTE
from kinrec.data.ids import Vocabulary
from kinrec.data.updates import UNUSED_TIMES_NOTE, DataChanges, DatasetUpdate
from kinrec.models import Model, create_model
from kinrec.persistence.identity import generate_model_id
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.scoring.base import FOLD_IN_MODEL_NAMES
from kinrec.training.context import FitContext
from kinrec.utils.errors import KinrecError


def update_snapshot(
    snapshot: ModelSnapshot, changes: DataChanges, threads: int, where: str | None = None
) -> ModelSnapshot:
    """Return a new snapshot with `changes`. `where` replaces the standing rule, and an empty string removes it."""
    training, input_tables = snapshot.training, changes.tables
    additions = input_tables, changes.items, changes.user_features
    parts = *additions, changes.forgotten_users, changes.forgotten_items, where
    if all(part is None for part in parts):
        raise KinrecError(
            "There is nothing to do. Give tables, links, attributes, a rule, or users or items to forget."
        )
    if input_tables and not supports_new_events(snapshot):
        raise KinrecError(
            f"{training.model} cannot be updated with rows. Fit it again with them, "
            f"or fit a model that can: {FOLD_IN_MODEL_NAMES}."
        )
    start_time = time.time()
    update = DatasetUpdate.from_changes(snapshot.replace_events().fitted_data, changes)
    if sum(part is not None for part in parts) == 1:
        _check_forgotten_ids(changes, update.counts)
    if unused_count := update.counts.get(UNUSED_TIMES_NOTE):
        logging.getLogger("kinrec").warning(
            "%s: %d. Fit it again with times to use them.", UNUSED_TIMES_NOTE, unused_count
        )
    rule = snapshot.standing_rule
    if where is not None:
        rule = resolve_standing_rule(where, update.fitted_data.items, update.after.attributes)
    identity = snapshot.identity.mark_updated()
    if rule != snapshot.standing_rule or (update.has_changes and any(part is not None for part in additions)):
        identity = replace(identity, id=generate_model_id())
    return replace(
        apply_update(snapshot, update, threads),
        training=replace(training, updates=[*training.updates, update.counts]),
        standing_rule=rule,
        identity=identity,
        last_import_time=start_time if input_tables and input_tables.tables else snapshot.last_import_time,
    )


def apply_changes(snapshot: ModelSnapshot, changes: DataChanges, threads: int) -> ModelSnapshot:
    return apply_update(snapshot, DatasetUpdate.from_changes(snapshot.replace_events().fitted_data, changes), threads)


def apply_update(snapshot: ModelSnapshot, update: DatasetUpdate, threads: int) -> ModelSnapshot:
    """Return `snapshot` with the data of `update` and a scorer for it. The id and the training record stay."""
    scorer, data = snapshot.scorer, update.fitted_data
    # A repeated update must not move the scores, as further solver iterations would.
    if update.has_changes:
        scorer = _create_fitted_model(snapshot).update(
            scorer, update, FitContext(update.after, snapshot.training.seed, threads)
        )
    if not scorer.is_finite:
        raise KinrecError("With these rows, the model's scores would no longer be finite. Fit it again instead.")
    return replace(
        snapshot, users=data.users, items=data.items, interactions=data.interactions, scorer=scorer, embeddings=()
    )


def supports_new_events(snapshot: ModelSnapshot) -> bool:
    return _create_fitted_model(snapshot).supports_new_interactions


def _create_fitted_model(snapshot: ModelSnapshot) -> Model:
    return create_model(snapshot.training.model, snapshot.training.settings | snapshot.training.chosen)


def resolve_standing_rule(where: str | None, items: Mapping[str, Vocabulary], attributes: Attributes) -> str | None:
    """Return the validated expression `where`, or None if it is empty."""
    if where is not None and not isinstance(where, str):
        raise KinrecError(f"where must be one SQL expression, got {where!r}.").with_argument("where")
    if not where or where.isspace():
        return None
    check_expression(where, items, attributes)
    return where.strip()


def _check_forgotten_ids(changes: DataChanges, counts: Mapping[str, int]) -> None:
    """Raise KinrecError if the model lacks all the ids to forget."""
    item_ids = None if changes.forgotten_items is None else changes.forgotten_items["item"]
    for role, ids, note in (
        ("user", changes.forgotten_users, UNKNOWN_USERS_NOTE),
        ("item", item_ids, UNKNOWN_ITEMS_NOTE),
    ):
        if ids is not None and counts.get(note) == len(ids):
            others = f", nor any of the other {len(ids) - 1:,}" if len(ids) > 1 else ""
            subject = "nobody" if role == "user" else "nothing"
            raise KinrecError(f"The model has no {role} {ids[0]!r}{others}, so there is {subject} to forget.")
