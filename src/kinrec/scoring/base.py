"""The scorer interface: the result of a fit, which ranks items for users."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from kinrec.scoring.factors import Factors
from kinrec.scoring.query import QueryBatch
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, SparseMatrix

#: Scores below this bound cannot overflow float32 in later arithmetic.
MAX_SAFE_SCORE = 1e30
#: For error messages: the built-in models that support fresh interactions and friend recommendations.
FOLD_IN_MODEL_NAMES = "auto, ials, knn, daso or cal"


@dataclass(frozen=True)
class Scorer(ABC):
    """The model file stores a scorer's fields, so every constant that determines a score must be one of them."""

    #: Ranks users to follow. Its only domain has the users as items.
    friend_scorer: "Scorer | None" = field(default=None, kw_only=True)

    @property
    def is_finite(self) -> bool:
        """Whether no score can overflow or be NaN."""
        return True

    @property
    def supports_fresh_interactions(self) -> bool:
        """Whether a query may have `fresh_interactions`."""
        return False

    @property
    def candidate_count(self) -> int | None:
        """The largest k for which `select_top_k` ranks the same items, or None if it ranks the whole catalog."""
        return None

    @property
    def has_log_scores(self) -> bool:
        """Whether scores are log-probabilities, to which a boost adds the log of its factor."""
        return False

    def scores_new_items(self, domain: int) -> bool:
        """Whether the scores of items without events in `domain` are meaningful, so that lists may include them."""
        return False

    def get_extra_demand(self, domain: int) -> FloatArray | None:
        """Return the fraction of the next pairs that each item will get beyond its past demand, if it is predicted."""
        return None

    def scores_user_features(self) -> bool:
        """Whether a user who has attributes but no events gets personalized scores."""
        return False

    def explain_attributes(self, query: QueryBatch, items: IntArray) -> dict[str, FloatArray]:
        """Return, by item attribute, how much the single query user's affinity to it adds to the scores of `items`."""
        return {}

    def get_factors(self, domain: int) -> Factors | None:
        """Return the embeddings that define item similarity in `domain`, if the scorer has any."""
        return None

    def build_indexes(self) -> None:  # noqa: B027 - optional hook
        """Build the lazily computed indexes now, rather than in the first query."""

    @abstractmethod
    def select_top_k(self, query: QueryBatch, allowed_mask: BoolArray | None, k: int) -> tuple[IntArray, FloatArray]:
        """Return each user's best items and their scores, best first, both with shape (users, at most k).

        Items in `query.seen` or outside `allowed_mask`, of shape (items,), are excluded. NO_ITEM pads a short row.
        """

    @abstractmethod
    def score(self, query: QueryBatch, candidates: SparseMatrix) -> FloatArray:
        """Return the score of each stored entry of `candidates`, of shape (users, items), with shape (nnz,)."""


@dataclass(frozen=True)
class DomainScorer(Scorer):
    """A scorer that consists of one set of parameters for each domain."""

    domains: tuple[Any, ...]
