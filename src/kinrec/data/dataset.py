"""A dataset: one user vocabulary, the links between users, and each domain's items and events."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
import polars as pl

from kinrec.data.attribute_summary import describe_attributes, format_attributes
from kinrec.data.attributes import Attributes
from kinrec.data.blocks import split_users
from kinrec.data.catalogs import build_domain, reindex_items
from kinrec.data.event_log import DomainEvents, EventLog
from kinrec.data.feedback import Feedback, get_feedback
from kinrec.data.fitted_data import FittedData
from kinrec.data.ids import KEY_COLUMNS as KEY_COLUMNS
from kinrec.data.ids import Vocabulary, unify_id_types
from kinrec.data.interactions import InteractionMatrices, build_binary_matrix
from kinrec.data.read_options import ReadOptions
from kinrec.utils.arrays import BoolArray, IntArray, count_row_entries, get_row_indices
from kinrec.utils.keywords import reject_unknown_keywords

MAX_SUMMARY_TYPES = 20


@dataclass(frozen=True)
class Finding:
    """A likely data problem. `load` raises an error, and `fit` logs a warning."""

    level: Literal["error", "warning", "note"]
    text: str

    def __str__(self) -> str:
        return f"{self.level.capitalize()}: {self.text}"


@dataclass(frozen=True)
class Domain:
    """One catalog and its events."""

    items: Vocabulary
    events: DomainEvents

    @cached_property
    def interactions(self) -> pl.DataFrame:
        """`user, item, weight, time` of each positive pair, with indices for ids, in matrix entry order."""
        pairs = self.events.pairs
        times = np.full(pairs.matrix.nnz, -np.inf) if pairs.times is None else pairs.times
        columns = {
            "user": get_row_indices(pairs.matrix),
            "item": pairs.matrix.indices,
            "weight": pairs.weights.astype(np.float64),
            "time": np.where(times == -np.inf, np.nan, times),
        }
        return pl.DataFrame(columns, nan_to_null=True)


@reject_unknown_keywords
@dataclass(frozen=True, repr=False)
class Dataset:
    """The result of `kinrec.load`. `items` and `events` order their domains alike."""

    users: Vocabulary
    items: dict[str, Vocabulary]
    events: EventLog
    #: `source, target` as user indices.
    links: pl.DataFrame | None
    #: The number of rows that were merged, dropped or not positive, by reason.
    notes: dict[str, int]
    read_options: ReadOptions = field(default_factory=ReadOptions)
    #: The problems that loading detects. `kinrec.check` detects more.
    findings: tuple[Finding, ...] = ()
    #: The summary lines that show how each table was read.
    table_descriptions: tuple[str, ...] = ()
    attributes: Attributes = field(default_factory=Attributes)

    @cached_property
    def domains(self) -> dict[str, Domain]:
        domain_events = zip(self.items.items(), self.events.domains, strict=True)
        return {name: Domain(items, events) for (name, items), events in domain_events}

    @cached_property
    def domain_user_indices(self) -> dict[str, IntArray]:
        """For each domain, the sorted indices of the users who have a positive interaction in it."""
        return {
            name: np.flatnonzero(count_row_entries(domain.events.pairs.matrix)) for name, domain in self.domains.items()
        }

    @cached_property
    def interactions(self) -> InteractionMatrices:
        if self.links is None:
            return InteractionMatrices.from_events(self.events, attributes=self.attributes)
        sources, targets = (endpoint.to_numpy() for endpoint in self.links)
        social_graph = build_binary_matrix(sources, targets, (len(self.users), len(self.users)))
        return InteractionMatrices.from_events(self.events, social_graph, attributes=self.attributes)

    @property
    def fitted_data(self) -> FittedData:
        return FittedData(self.users, self.items, self.interactions)

    def get_item_frames(self) -> dict[str, pl.DataFrame]:
        """Return `item` and the attributes, for each domain that has any, as `load` and `update` take them."""
        catalogs = list(self.items.items())
        tables = self.attributes.items.items()
        return {catalogs[index][0]: table.to_frame(catalogs[index][1].ids.alias("item")) for index, table in tables}

    def get_user_frame(self) -> pl.DataFrame | None:
        """Return `user` and the user features, or None if there are none."""
        return None if self.attributes.users is None else self.attributes.users.to_frame(self.users.ids.alias("user"))

    def to_frame(self, pair_masks: Mapping[str, BoolArray] | None = None) -> pl.DataFrame:
        """Return `domain, user, item, weight, timestamp` of the positive pairs, with the original ids.

        `pair_masks` selects rows of each domain's `interactions`.
        """
        frames = []
        for (name, domain), item_ids in zip(self.domains.items(), unify_id_types(self.items.values()), strict=True):
            pairs = domain.interactions if pair_masks is None else domain.interactions.filter(pair_masks[name])
            ids = {"user": self.users.ids.gather(pairs["user"]), "item": item_ids.gather(pairs["item"])}
            frames.append(
                pairs.with_columns(domain=pl.lit(name), **ids).select(*KEY_COLUMNS, "weight", timestamp="time")
            )
        return pl.concat(frames)

    def get_pairs(self, pair_masks: Mapping[str, BoolArray] | None = None) -> pl.DataFrame:
        """Return `domain, user, item` of `to_frame(pair_masks)`, as text."""
        return self.to_frame(pair_masks).select(KEY_COLUMNS).cast(pl.String)

    def get_link_frame(self) -> pl.DataFrame | None:
        """Return `source, target` with the original ids."""
        if self.links is None:
            return None
        return pl.DataFrame({endpoint.name: self.users.ids.gather(endpoint) for endpoint in self.links})

    def filter_events(self, event_masks: Mapping[str, BoolArray]) -> Self:
        """Return the events of each domain's mask, and only the ids that these events and the links use."""
        log = self.events.filter([event_masks[name] for name in self.items])
        is_used = np.any([np.diff(events.indptr) > 0 for events in log.domains], axis=0)
        for endpoint in () if self.links is None else self.links:
            is_used[endpoint.to_numpy()] = True
        users, old_indices = replace(self.users, text=self.users.text.filter(is_used)), np.flatnonzero(is_used)
        items, domains = {}, []
        for domain, ((name, catalog), events) in enumerate(zip(self.items.items(), log.domains, strict=True)):
            item_ids, columns = reindex_items(catalog, events.take_users(old_indices))
            listed_ids = None
            if (table := self.attributes.items.get(domain)) is not None:
                # As in `load`, an item with attributes is in the catalog even if none of its events is positive.
                has_event = np.bincount(events.items, minlength=len(catalog))[: len(catalog)] > 0
                listed_ids = catalog.text.filter(table.has_row & has_event)
            items[name], filtered_events = build_domain(columns, item_ids, len(users), len(events), listed_ids)
            domains.append(filtered_events)
        new_indices = np.cumsum(is_used, dtype=np.int32) - 1
        links = (
            None if self.links is None else pl.DataFrame({end.name: new_indices[end.to_numpy()] for end in self.links})
        )
        attributes = self.attributes.remap_indices(self.fitted_data.get_old_indices([*items.values(), users]))
        log = replace(log, domains=tuple(domains))
        return replace(self, users=users, items=items, events=log, links=links, attributes=attributes)

    def select_domains(self, names: Collection[str], keep_links: bool = True) -> Self:
        """Return the domains in `names`, with the same user vocabulary."""
        old_indices = [index for index, name in enumerate(self.items) if name in names]
        log = replace(
            self.events,
            domains=tuple(self.events.domains[index] for index in old_indices),
            user_item_domains=tuple(new for new, old in enumerate(old_indices) if old in self.events.user_item_domains),
        )
        items = {name: catalog for name, catalog in self.items.items() if name in names}
        attributes = self.attributes.select_domains(old_indices)
        return replace(self, items=items, events=log, links=self.links if keep_links else None, attributes=attributes)

    def summary(self) -> str:
        """Describe the counts, the feedback classes, the dropped rows, and the role of each table's columns."""
        notes = (f"{note}: {count:,}" for note, count in self.notes.items())
        attribute_lines = format_attributes(describe_attributes(self.attributes, list(self.items)))
        lines = [*self._format_counts(), *self._format_feedback(), *notes, *self.table_descriptions, *attribute_lines]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Dataset: {'; '.join(self._format_counts())}>"

    def _format_counts(self) -> Iterator[str]:
        yield f"{len(self.users):,} users"
        for name, domain in self.domains.items():
            pair_count, user_count = domain.events.pairs.matrix.nnz, len(self.domain_user_indices[name])
            yield f"{name}: {pair_count:,} interactions of {user_count:,} users with {len(domain.items):,} items"
        if self.links is not None:
            direction = "undirected, counted both ways" if self.read_options.undirected else "directed"
            yield f"links: {len(self.links):,} from {self.links['source'].n_unique():,} users, {direction}"

    def _format_feedback(self) -> Iterator[str]:
        blocks = [events.slice_users(users) for events in self.events.domains for users in split_users(events.indptr)]
        class_counts = np.sum([np.bincount(block.feedback + 1, minlength=len(Feedback)) for block in blocks], axis=0)
        counts = (f"{class_counts[kind + 1]:,} {kind.name.lower()}" for kind in reversed(Feedback))
        yield f"events: {', '.join(counts)}"
        rule = self.events.feedback_rule
        if rule.rating_scales and self.read_options.min_rating is None:
            thresholds = {scale.threshold for scale in rule.rating_scales.values()}
            rules = ("any rating, as all are equal" if value is None else f"above {value:g}" for value in thresholds)
            yield f"positive ratings: {'; '.join(sorted(rules))}"
        if type_codes := [block.types for block in blocks if block.types is not None]:
            bin_count = len(rule.type_reasons) + 1
            type_counts = np.sum([np.bincount(codes.astype(int) + 1, minlength=bin_count) for codes in type_codes], 0)
            type_counts = np.trim_zeros(type_counts[1:], "b")
            names, classes = self.events.type_names, get_feedback(np.array(list(rule.type_reasons.values())))
            frequent_codes = np.argsort(-type_counts, kind="stable")[:MAX_SUMMARY_TYPES]
            types = (
                f"{names[code]} {type_counts[code]:,} ({Feedback(classes[code]).name.lower()})"
                for code in frequent_codes
            )
            yield f"event types: {', '.join(types)}"
            if rule.target_weights:
                weights = zip(names, rule.get_type_weights(), strict=False)
                yield f"objective: {', '.join(f'{name} {weight:g}' for name, weight in weights if weight > 0)}"
            if rule.seen_types:
                yield f"events that hide an item: {', '.join(rule.seen_types)}, and all negative ones"
