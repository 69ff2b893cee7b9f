"""A fitted model behind the caller's ids."""

import os
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, Unpack, cast

import polars as pl

from kinrec.api.embeddings import get_embedding_frames
from kinrec.api.learning_curves import build_curve_chart, build_curve_frame, get_curve_record
from kinrec.api.lineage import ModelLineage, SourceFile
from kinrec.api.queries import inspection
from kinrec.api.queries.batches import ResultBatches
from kinrec.api.queries.context import QueryContext
from kinrec.api.queries.distribution import OpenedFile
from kinrec.api.queries.execution import execute_request
from kinrec.api.queries.query_users import read_fresh_tables
from kinrec.api.queries.recommendations import score_pairs
from kinrec.api.queries.request import NeighborKind, QueryRequest, Verb
from kinrec.api.queries.rule_options import Assignments
from kinrec.api.queries.warmup import warm_up
from kinrec.api.routing import ScorerRouter
from kinrec.api.summary import format_training_summary
from kinrec.data.ids import UNKNOWN_INDEX
from kinrec.data.input_tables import Tables
from kinrec.data.interactions import InteractionMatrices
from kinrec.data.output import write_tables
from kinrec.data.read_options import ParseOptions
from kinrec.data.readers.tables import TableInput
from kinrec.data.selection import Selection
from kinrec.kernels.runtime import resolve_thread_count
from kinrec.persistence import model_file
from kinrec.persistence.snapshot import ModelSnapshot, TrainingRecord
from kinrec.utils.files import get_file_signature, make_directory
from kinrec.utils.forks import check_fork_safety
from kinrec.utils.keywords import check_keywords, reject_unknown_keywords
from kinrec.utils.paths import expand_path


@reject_unknown_keywords
class Recommender:
    """The result of `kinrec.fit` and `kinrec.open`. It is immutable, so threads can share it.

    Each query method builds a `kinrec.QueryRequest`, which documents the arguments. `**options` takes the request's
    other fields and its parse options: `columns`, `dates`, `decimal`, `encoding` and `separator`.
    """

    def __init__(
        self,
        snapshot: ModelSnapshot,
        seen: InteractionMatrices | None = None,
        lineage: ModelLineage | None = None,
        file: OpenedFile | None = None,
    ) -> None:
        """`seen` has the items to exclude from lists, if more than were fitted. `file` holds exactly `snapshot`."""
        self._snapshot, self._lineage, self._file = snapshot, lineage or ModelLineage(), file
        self._unchecked_context = QueryContext(ScorerRouter(snapshot, seen or snapshot.interactions))

    @property
    def domains(self) -> list[str]:
        return list(self._snapshot.items)

    @property
    def users(self) -> pl.Series:
        return self._context.snapshot.users.ids.alias("user")

    @property
    def titles(self) -> dict[str, pl.DataFrame] | None:
        """Per domain, `item, title` as `with_titles` takes them; None if the model has no titles."""
        return inspection.get_titles(self._context)

    @property
    def training(self) -> TrainingRecord:
        return self._snapshot.training

    @property
    def snapshot(self) -> ModelSnapshot:
        """The model's state, for kinrec's own layers. It is not part of the public interface."""
        return self._snapshot

    def execute(self, request: QueryRequest) -> ResultBatches:
        """Validate `request`, and return an iterator that computes its result in batches of bounded size.

        The iterator has `collect()`, `write(path)`, and the input that could not be used in `notes` and `unknown_ids`.
        """
        return execute_request(self._context, request, self._file)

    def recommend(
        self,
        users: Selection | None = None,
        domain: str | None = None,
        k: int = 10,
        *,
        history: Tables | None = None,
        links: TableInput | None = None,
        basket: Selection | None = None,
        only: Selection | None = None,
        exclude: Selection | None = None,
        keep_seen: bool = False,
        seen_only: bool = False,
        where: str | None = None,
        max_per: Assignments[int] | None = None,
        diversity: float = 0,
        boost: Assignments[float] | None = None,
        offset: int = 0,
        threads: int | None = None,
        cluster: str | None = None,
        **options: Any,
    ) -> pl.DataFrame:
        """Return each user's top k items as `user, domain, item, rank, score, basis`.

        Args:
            users: An id, several ids, or a table with a `user` column. By default, every user.
            domain: By default, every domain.
            history: With `links`, interactions that the model lacks. They apply to this call only.
            basket: The latest items of each of `users`, oldest first. Without `users`, those of one anonymous user.
            only: With `exclude`, item filters: ids, or a table with an `item` and optionally a `domain` column.
            keep_seen: With `seen_only`, whether to list also, or only, items that the user has interacted with.
            where: With `max_per`, `diversity`, `boost` and `offset`, the rules that `kinrec.QueryRequest` describes.
        """
        return _execute_call("recommend", **locals()).collect()

    def stream(
        self,
        users: Selection | None = None,
        domain: str | None = None,
        k: int = 10,
        *,
        history: Tables | None = None,
        links: TableInput | None = None,
        basket: Selection | None = None,
        only: Selection | None = None,
        exclude: Selection | None = None,
        keep_seen: bool = False,
        threads: int | None = None,
        cluster: str | None = None,
        **options: Any,
    ) -> ResultBatches:
        """Return the rows of `recommend` in batches, as `execute` does, so that any number of users fits in memory."""
        return _execute_call("recommend", **locals())

    def similar(
        self,
        items: Selection | None = None,
        domain: str | None = None,
        k: int = 10,
        *,
        to: str | None = None,
        kind: NeighborKind = "similar",
        only: Selection | None = None,
        exclude: Selection | None = None,
        where: str | None = None,
        max_per: Assignments[int] | None = None,
        diversity: float = 0,
        boost: Assignments[float] | None = None,
        offset: int = 0,
        threads: int | None = None,
        columns: Mapping[str, str] | None = None,
        **options: Any,
    ) -> pl.DataFrame:
        """Return the nearest neighbors of `items`, or of every item.

        The columns are `source_domain, source, domain, item, rank, score, basis`.

        Args:
            domain: The domain of `items`. It is required only for an id that is in several.
            to: The domain of the neighbors. By default, each item's own.
            kind: "similar" for substitutes, or "together" for complements from orders and sessions.
        """
        return _execute_call("similar", **locals()).collect()

    def friends(
        self,
        users: Selection | None = None,
        k: int = 10,
        *,
        history: Tables | None = None,
        links: TableInput | None = None,
        only: Selection | None = None,
        exclude: Selection | None = None,
        threads: int | None = None,
        **options: Any,
    ) -> pl.DataFrame:
        """Return users to follow as `user, friend, rank, score, basis`. `only` and `exclude` select users."""
        return _execute_call("friends", **locals()).collect()

    def explain(
        self,
        users: Selection,
        items: Selection | None = None,
        domain: str | None = None,
        k: int = 10,
        *,
        reasons: int = 3,
        history: Tables | None = None,
        links: TableInput | None = None,
        threads: int | None = None,
        **options: Any,
    ) -> pl.DataFrame:
        """Explain `items`, or each user's top k: `user, domain, item, rank, kind, reason_domain, reason, effect`.

        A reason is one of the user's items, a `friend` whom they follow, a `follower`, or an `attribute` of the item.
        Its `effect` is the decrease in the item's score without it. `rank` orders an item's reasons, of which there are
        at most `reasons`.
        """
        return _execute_call("explain", **locals()).collect()

    def score(self, pairs: TableInput, *, threads: int | None = None) -> pl.DataFrame:
        """Score the rows of a table of `user, item` and, if the model has several, `domain`.

        Returns those columns and `score`, in the same order. The score of an unknown item is null.
        """
        return score_pairs(self._context, pairs, resolve_thread_count(threads))

    def history(self, users: Selection) -> pl.DataFrame:
        """Return the stored interactions of `users`, latest first: `user, domain, item, weight, timestamp`."""
        return inspection.get_history(self._context, users)

    def with_titles(self, tables: Tables, columns: Mapping[str, str] | None = None, **parse_options: Any) -> Self:
        """Return a copy whose results have titles from a table of `item, title`, or from one table per domain.

        `columns` and `parse_options`, such as `encoding` and `separator`, override the options of the fit.
        """
        check_keywords("with_titles", parse_options, ParseOptions.__annotations__)
        selector = self._context.create_selector(cast(ParseOptions, {"columns": columns, **parse_options}))
        recommender = copy(self)
        recommender._unchecked_context = replace(self._context, given_titles=selector.read_titles(tables))
        return recommender

    def update(
        self,
        tables: Tables | None = None,
        links: TableInput | None = None,
        *,
        items: Tables | None = None,
        user_features: Tables | None = None,
        forget: Selection | None = None,
        forget_item: Selection | None = None,
        where: str | None = None,
        threads: int | None = None,
        **parse_options: Unpack[ParseOptions],
    ) -> Self:
        """Return a new model with the events of `tables` and the `links` added.

        This model is unchanged. The last element of the new model's `training.updates` counts the changes.

        Args:
            items: With `user_features`, tables as for `kinrec.load`. They add ids, and change only their own columns.
            forget: With `forget_item`, the users and the items to remove permanently.
            where: The new standing rule, or an empty string to remove it.
        """
        from kinrec.api.updating import update_snapshot
        from kinrec.data.updates import DataChanges

        selector = self._context.create_selector(parse_options)
        changes = DataChanges(
            selector.options,
            read_fresh_tables(self._snapshot, tables, links, parse_options),
            items,
            user_features,
            None if forget is None else selector.read_user_ids(forget, "forget"),
            None if forget_item is None else selector.read_items(forget_item, "forget_item")[0],
        )
        snapshot = update_snapshot(self._snapshot, changes, resolve_thread_count(threads), where)
        return type(self)(snapshot, lineage=self._lineage.add_ancestor(self._snapshot))

    def vectors(self, domain: str | None = None) -> inspection.Vectors:
        """Return a factor model's embeddings as the frames `users` and `items`, for a vector index."""
        return inspection.get_vectors(self._context, domain)

    def embeddings(self, domain: str | None = None) -> dict[str, pl.DataFrame]:
        """Return every embedding table and code of a fit with `keep_embeddings=True`, as frames by name."""
        return get_embedding_frames(self._context, domain)

    def export(
        self, folder: str | os.PathLike[str], domain: str | None = None, *, all_embeddings: bool = False
    ) -> list[Path]:
        """Write `vectors` as users.parquet and items.parquet in the directory `folder`, and return their paths.

        With `all_embeddings`, write one Parquet file for each frame of `embeddings` instead.
        """
        tables = self.embeddings(domain) if all_embeddings else self.vectors(domain)._asdict()
        return write_tables(tables, make_directory(expand_path(folder)))

    def learning_curves(self) -> pl.DataFrame:
        """Return `stage, epoch`, and a column for each loss term and validation metric of the fit."""
        return build_curve_frame(get_curve_record(self.training))

    def plot_learning_curves(self) -> Any:
        """Return `learning_curves` as an Altair chart, which a notebook displays. It needs the `report` extra."""
        return build_curve_chart(get_curve_record(self.training))

    def warm(self) -> None:
        """Build every index and load every kernel now, so that the first queries are not slow."""
        warm_up(self._context)

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write the model file. An existing file is replaced atomically, under `kinrec.lock`.

        Unless `force`, it is an error to replace a model of the same users that has over twice the events, or to save
        an update onto its source file after another writer has changed that. Users whom the replaced model
        had forgotten are left out of the file, also with `force`. The replaced model is kept for `kinrec.rollback`.
        """
        from kinrec.api.saving import save_snapshot

        save_snapshot(self._snapshot, self._lineage, expand_path(path), force)

    def info(self) -> dict[str, Any]:
        """Return the model's sizes, its capabilities (`can`) and its training record, as JSON-compatible values."""
        return inspection.get_info(self._unchecked_context)

    def summary(self) -> str:
        """Return the selected hyperparameters and validation results as text."""
        return format_training_summary(self._snapshot)

    @property
    def _context(self) -> QueryContext:
        """The context for every call that uses Polars."""
        check_fork_safety()
        return self._unchecked_context

    def __contains__(self, user: object) -> bool:
        return self._snapshot.users.get_index(user) != UNKNOWN_INDEX

    def __repr__(self) -> str:
        return f"<Recommender: {self.training.model}; {len(self._snapshot.users):,} users; {', '.join(self.domains)}>"


def _execute_call(verb: Verb, /, self: Recommender, options: dict[str, Any], **arguments: Any) -> ResultBatches:
    """Execute a query method's call from its `locals()`, so that no method lists its parameters twice."""
    return self.execute(QueryRequest.from_keywords(verb, **arguments, **options))


@reject_unknown_keywords
def open(path: str | os.PathLike[str], memory_map: bool = False) -> Recommender:
    """Open a model file. This never imports or executes code: import any plug-in that the model needs first.

    Args:
        memory_map: Map the arrays instead of copying them, so that processes share their pages. The file may then be
            replaced by a rename, as kinrec does, but must not be overwritten in place.
    """
    check_fork_safety()
    model_path = expand_path(path)
    signature = get_file_signature(model_path)  # Before the read, so that a replacement during it counts as a change.
    snapshot = model_file.read_model_file(model_path, memory_map)
    source_file = SourceFile(model_path.resolve(), signature, snapshot.identity.id, snapshot.watermarks)
    return Recommender(
        snapshot, lineage=ModelLineage(source_file), file=OpenedFile(source_file.path, signature, memory_map)
    )
