"""A fitted model's ids and titles, and the indexes that its queries share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from kinrec.api.item_similarity import ItemSimilarity
from kinrec.api.queries.item_rules import ItemRules
from kinrec.api.routing import ScorerRouter
from kinrec.data.ids import unify_id_types
from kinrec.data.read_options import ParseOptions
from kinrec.data.selection import Selector
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.utils.arrays import BoolArray, IntArray
from kinrec.utils.errors import build_unknown_name_error


@dataclass(frozen=True)
class QueryContext:
    router: ScorerRouter
    #: Per domain, each item's title or null. These take precedence over the stored titles.
    given_titles: list[pl.Series] | None = None
    #: By domain index or SOCIAL_GRAPH_INDEX, the items or users that no result may name.
    hidden_indices: Mapping[int, IntArray] = field(default_factory=dict)

    @cached_property
    def snapshot(self) -> ModelSnapshot:
        return self.router.snapshot

    @cached_property
    def domains(self) -> list[str]:
        return list(self.snapshot.items)

    @cached_property
    def item_similarity(self) -> ItemSimilarity:
        return ItemSimilarity(self.router)

    @cached_property
    def item_rules(self) -> ItemRules:
        return ItemRules(self.snapshot)

    @cached_property
    def titles(self) -> list[pl.Series] | None:
        """Per domain, each item's title or null. None if no domain has titles."""
        stored = {domain: table.titles for domain, table in self.snapshot.attributes.items.items()}
        stored_titles = {domain: titles.cast(pl.String) for domain, titles in stored.items() if titles is not None}
        if not stored_titles:
            return self.given_titles
        titles = self.given_titles or [ids.text.clear(len(ids)) for ids in self.snapshot.items.values()]
        return [
            given.fill_null(stored_titles[domain]) if domain in stored_titles else given
            for domain, given in enumerate(titles)
        ]

    @cached_property
    def item_ids(self) -> list[pl.Series]:
        """Per domain, the item ids, all of one dtype."""
        return unify_id_types(self.snapshot.items.values())

    def create_selector(self, parse_options: ParseOptions | None = None) -> Selector:
        """Create the selector of one request. It parses tables as the fit did, except for `parse_options`."""
        read_options = self.snapshot.read_options
        if parse_options:
            read_options = read_options.with_options(**parse_options)
        return Selector(self.snapshot.users, self.snapshot.items, read_options)

    def get_domain_indices(self, domain: str | None, argument: str = "domain") -> list[int]:
        """Return the index of `domain`, or every index if it is None. An error is attributed to `argument`."""
        if domain is None:
            return list(range(len(self.domains)))
        if str(domain) not in self.domains:
            raise build_unknown_name_error("domain", str(domain), self.domains).with_argument(argument)
        return [self.domains.index(str(domain))]

    def get_visible_mask(self, relation: int, indices: IntArray) -> BoolArray:
        return np.isin(indices, self.hidden_indices.get(relation, ()), invert=True)

    def build_domain_column(self, domain_index: int, row_count: int) -> pl.Series:
        return pl.Series([self.domains[domain_index]]).new_from_index(0, row_count)

    def build_title_column(self, domain_index: int, item_indices: IntArray | pl.Series) -> dict[str, pl.Series]:
        """Return {"title": the titles of `item_indices`}, or an empty dict if the model has no titles."""
        return {"title": self.titles[domain_index][item_indices]} if self.titles else {}
