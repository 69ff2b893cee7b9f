"""The input of a scorer: a batch of users, as indices."""

from dataclasses import dataclass, replace
from typing import Self

from kinrec.data.interactions import InteractionMatrices
from kinrec.utils.arrays import IntArray, SparseMatrix, take_rows

#: Scorers split a query into blocks of this many users, one block for each thread at a time.
USER_BLOCK_SIZE = 256


@dataclass(frozen=True)
class QueryBatch:
    """Users to recommend to, in one domain."""

    domain: int
    #: User indices, with shape (users,). UNKNOWN_INDEX is allowed only together with `fresh_interactions`.
    users: IntArray
    #: The items to exclude for each user, with shape (users, items).
    seen: SparseMatrix
    threads: int = 1
    #: The users' complete histories, one row for each, if they differ from the training data.
    fresh_interactions: InteractionMatrices | None = None
    #: If False, the scores of `select_top_k` may depend on its `allowed_mask`, which saves a pipeline one pass.
    needs_absolute_scores: bool = True

    def take(self, row_indices: IntArray) -> Self:
        """Return the single-threaded query of the users at `row_indices`."""
        return replace(
            self,
            users=self.users[row_indices],
            seen=take_rows(self.seen, row_indices),
            threads=1,
            fresh_interactions=self.fresh_interactions and self.fresh_interactions.take_users(row_indices),
        )

    def get_interactions(self, training_interactions: InteractionMatrices) -> InteractionMatrices:
        """Return one row for each user: the fresh history if there is one, and else the row of the training data."""
        return self.fresh_interactions or training_interactions.take_users(self.users)
