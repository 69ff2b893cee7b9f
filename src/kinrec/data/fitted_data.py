"""The ids and interactions of a fitted model, which updates and fresh rows extend."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from kinrec.data.event_log import EventLog
from kinrec.data.ids import Vocabulary
from kinrec.data.input_tables import InputTables
from kinrec.data.interactions import SOCIAL_GRAPH_INDEX, InteractionMatrices, reindex_matrix
from kinrec.utils.arrays import IntArray, SparseMatrix
from kinrec.utils.errors import KinrecError


@dataclass(frozen=True)
class FittedData:
    users: Vocabulary
    items: dict[str, Vocabulary]
    interactions: InteractionMatrices

    @property
    def vocabularies(self) -> list[Vocabulary]:
        """Each domain's items, followed by the users."""
        return [*self.items.values(), self.users]

    def check_accepts_links(self, input_tables: InputTables) -> None:
        if input_tables.links is not None and self.interactions.social_graph is None:
            message = "This model was fitted without links, so it cannot use any. Fit it again with --links."
            raise KinrecError(message).with_argument("links")

    def check_not_empty(self, cause: str) -> None:
        for name, matrix in zip([*self.items, "the links"], self.interactions.relations, strict=False):
            if not matrix.nnz:
                raise KinrecError(f"Nothing would be left of {name}, because {cause}. Fit a new model instead.")

    def count_contents(self) -> Counter[str]:
        return Counter(
            interactions=sum(matrix.nnz for matrix in self.interactions.domains),
            links=self.interactions.followees.nnz,
            users=len(self.users),
            items=sum(map(len, self.items.values())),
        )

    def get_described_items(self, domain: int) -> pl.Series:
        """Return the text ids of the items of `domain` that have a row of attributes."""
        ids, table = self.vocabularies[domain].text, self.interactions.attributes.items.get(domain)
        return ids.clear() if table is None else ids.filter(table.has_row)

    def get_old_indices(self, vocabularies: list[Vocabulary]) -> tuple[IntArray, ...]:
        """Return this data's index, or UNKNOWN_INDEX, of each id of `vocabularies`, which are ordered as its own."""
        return tuple(map(Vocabulary.get_old_indices, self.vocabularies, vocabularies))

    def replace_events(self, users: Vocabulary, items: dict[str, Vocabulary], log: EventLog) -> Self:
        """Return the data of `log`, which indexes `users` and `items`. The links and attributes follow their ids."""
        old, old_indices = self.interactions, self.get_old_indices([*items.values(), users])
        graph, user_indices = old.social_graph, old_indices[SOCIAL_GRAPH_INDEX]
        if graph is not None:
            graph = reindex_matrix(graph, user_indices, user_indices)[0]
        attributes = old.attributes.remap_indices(old_indices)
        return type(self)(users, items, InteractionMatrices.from_events(log, graph, old.timestamps, attributes))

    def replace_graph(self, graph: SparseMatrix) -> Self:
        return replace(self, interactions=replace(self.interactions, social_graph=graph))
