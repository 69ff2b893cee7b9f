"""The state of a fitted model: everything that a model file holds."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from kinrec.data.attributes import Attributes
from kinrec.data.event_log import EventLog
from kinrec.data.fitted_data import FittedData
from kinrec.data.ids import Vocabulary
from kinrec.data.interactions import InteractionMatrices
from kinrec.data.read_options import ReadOptions
from kinrec.data.user_items import find_user_item_domains
from kinrec.persistence.identity import ModelIdentity, format_time
from kinrec.scoring import Scorer
from kinrec.scoring.named_embeddings import NamedEmbeddings


@dataclass(frozen=True)
class TrainingRecord:
    """How a model was fitted. This is `Recommender.training`, and its field names are keys of `Recommender.info`."""

    model: str
    settings: dict[str, Any]
    seed: int
    #: The hyperparameters that the fit selected on validation data.
    chosen: dict[str, float]
    #: The validation NDCG, if the data was large enough to validate on.
    quality: float | None
    #: [epoch, validation NDCG] for each evaluated epoch.
    curve: list[list[float]]
    #: The fields of each `AblationGain`.
    contributions: list[dict[str, Any]]
    notes: list[str]
    #: For each update, the counts of what it added and removed.
    updates: list[dict[str, int]] = field(default_factory=list)
    #: By stage and metric, [epoch, value] for each loss term and validation metric.
    learning_curves: dict[str, dict[str, list[list[float]]]] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelSnapshot:
    """A fitted model with its ids and data. `items`, `interactions` and `scorer` order their domains alike."""

    users: Vocabulary
    items: dict[str, Vocabulary]
    interactions: InteractionMatrices
    scorer: Scorer
    #: The values of `basis` for which `scorer` personalizes. Other users get popular items.
    bases: tuple[str, ...]
    training: TrainingRecord
    #: The options with which the training tables were read. Fresh tables are read with them too.
    read_options: ReadOptions
    #: An expression that every listed item meets, like `where` of a request.
    standing_rule: str | None = None
    #: The half-life in days of the trending items for users whom `scorer` cannot serve. None is no decay.
    fallback_half_life: float | None = None
    #: The trainer's tables, if the fit had `keep_embeddings`. An update drops them.
    embeddings: tuple[NamedEmbeddings, ...] = ()
    identity: ModelIdentity = field(default_factory=ModelIdentity)
    #: By store id, the position in a server's store up to which this model has all changes.
    watermarks: dict[str, int] = field(default_factory=dict)
    #: The Unix time at which a fit or an update last read tables of events. No later event can be in them.
    last_import_time: float = 0

    @property
    def fitted_data(self) -> FittedData:
        return FittedData(self.users, self.items, self.interactions)

    @property
    def attributes(self) -> Attributes:
        return self.interactions.attributes

    @property
    def events(self) -> EventLog:
        """The log from which `interactions` is derived."""
        return self.interactions.event_log

    @cached_property
    def user_item_domains(self) -> tuple[int, ...]:
        """The indices of the domains whose items are users. A file of format 1 does not store them."""
        if self.interactions.events is not None:
            return self.interactions.events.user_item_domains
        return find_user_item_domains(self.users, self.items.values(), self.interactions.domains)

    @cached_property
    def data_range(self) -> tuple[str, str] | tuple[float, float] | None:
        """The first and the last event time: dates as `format_time` returns them, or ordinal times as they are."""
        columns = [events.times for events in self.events.domains if events.times is not None]
        first_time = min((float(times.min(initial=np.inf, where=times > -np.inf)) for times in columns), default=np.inf)
        if first_time == np.inf:
            return None
        last_time = max(events.latest_time for events in self.events.domains)
        if ticks := self.events.ticks_per_second:
            with suppress(OverflowError, OSError, ValueError):  # Outside the years 1 to 9999.
                return format_time(first_time / ticks), format_time(last_time / ticks)
        return first_time, last_time

    def replace_events(self, **changes: Any) -> Self:
        """Return a copy that stores its log, with `changes` to fields from which no matrix is derived."""
        if self.interactions.events is not None and not changes:
            return self
        log = replace(self.events, user_item_domains=self.user_item_domains, **changes)
        return replace(self, interactions=replace(self.interactions, events=log))
