"""The embedding tables and codes of a trainer, which a model keeps for export only."""

from dataclasses import dataclass
from typing import Literal

from kinrec.utils.arrays import FloatArray, IntArray
from kinrec.utils.type_tags import register_persistent_type


@register_persistent_type("named_embeddings")
@dataclass(frozen=True)
class NamedEmbeddings:
    #: Such as "generator_items". Tables of different relations can share a name.
    name: str
    #: Whether a row is a user or an item of `relation`. The items of the social graph are users.
    entity: Literal["user", "item"]
    #: Shape (rows, dim).
    vectors: FloatArray
    #: An index into `InteractionMatrices.relations`, or None for a user table that all relations share.
    relation: int | None = None
    #: The user or item index of each row, if only some have a vector.
    indices: IntArray | None = None
