"""The iALS config, its hyperparameter search and its fit."""

from dataclasses import asdict, replace
from functools import lru_cache, partial
from typing import Any, ClassVar

from pydantic import Field

from kinrec.data.interactions import InteractionMatrices
from kinrec.data.updates import DatasetUpdate
from kinrec.models.base import ALL_BASES, FLOAT_BYTES, Basis, FitResult, Model, limit_embedding_dim, require_resolved
from kinrec.models.ials.factorization import Factorization, factorize, update_factorization
from kinrec.models.ials.joint import JointMatrix
from kinrec.models.ials.loss import IALSLoss
from kinrec.models.ials.tuning import LOSS_GRIDS, SEARCH_SPACE, LossSearchSpace, TuningResult
from kinrec.models.prior_selection import Holdout, PriorSelection, select_popularity_prior
from kinrec.scoring import FactorScorer, Scorer
from kinrec.scoring.remapping import EmbeddingRemapper
from kinrec.training.context import FitContext
from kinrec.training.search import SearchSpace

#: The coarse search uses smaller, shorter fits. The fine search revisits the hyperparameters that depend on the size.
COARSE_FACTORS = 128
COARSE_ITERATIONS = 4
COARSE_PARAMS = ("alpha", "regularization", "item_ridge_power", "popularity_damping", "link_weight")
FINE_PARAMS = ("regularization", "alpha", "other_domain_weight")
#: With more interactions and edges than this, the search runs on a sample of the users.
MAX_TUNING_NNZ = 3_000_000
#: An `other_domain_weight` below 1 solves all users again for each domain, so beyond this many it defaults to 1.
MAX_WEIGHTED_DOMAINS = 8


class IALS(Model):
    """Matrix factorization by alternating least squares, jointly over every domain and the links.

    Hu, Koren and Volinsky, "Collaborative Filtering for Implicit Feedback Datasets", ICDM 2008.
    """

    name: ClassVar[str] = "ials"
    bases: ClassVar[tuple[Basis, ...]] = ALL_BASES
    search_space: ClassVar[SearchSpace] = SEARCH_SPACE

    factors: int | None = Field(None, ge=1, le=4096)
    """The embedding dimension. None: 256, reduced to at least 64 on large data."""
    regularization: float | None = Field(None, ge=0, le=1e9)
    """The L2 penalty on each embedding. None: selected on the validation set."""
    alpha: float | None = Field(None, ge=1e-3, le=1e6)
    """The confidence of an interaction relative to an unobserved pair. None: selected on the validation set."""
    iterations: int = Field(6, ge=1)
    """The number of alternating passes over items and users."""
    link_weight: float | None = Field(None, ge=1e-6, le=1e3)
    """The weight of the social graph relative to a domain. None: selected on the validation set."""
    other_domain_weight: float | None = Field(None, ge=1e-6, le=1)
    """The weight of other domains in a user's embedding for one domain. None: selected on the validation set."""
    item_ridge_power: float | None = Field(None, ge=-1, le=1)
    """The exponent on popularity in an item's L2 penalty. None: 0 if regularization is set, else selected."""
    user_ridge_power: float | None = Field(None, ge=-1, le=1)
    """The exponent on activity in a user's L2 penalty. None: 0 if regularization is set, else 0.25."""
    popularity_damping: float | None = Field(None, ge=0, le=1)
    """alpha is divided by item popularity to this power. None: 0 if alpha is set, else selected."""
    popularity_prior: bool | None = None
    """Add a popularity prior, weighted on held-out interactions. None: unless both alpha and regularization are set."""

    def compute_data_defaults(self, interactions: InteractionMatrices) -> dict[str, Any]:
        return {"factors": limit_embedding_dim(256, interactions)}

    def estimate_memory(self, interactions: InteractionMatrices) -> float:
        factors = self._resolve_factors(interactions)
        per_domain_user_count = interactions.user_count * (len(interactions.domains) - 1)
        vector_count = 2.5 * interactions.embedding_count + per_domain_user_count + 8 * factors
        return super().estimate_memory(interactions) + FLOAT_BYTES * factors * vector_count

    def fit(self, context: FitContext) -> FitResult:
        interactions, (tuning, holdout) = context.interactions, self._search_params(context)
        selection = self._select_prior(tuning, holdout, context)
        del holdout  # Frees its embeddings before the final fit.
        factorization, best_params = self.factorize(JointMatrix.from_interactions(interactions), tuning, context)
        scorer = factorization.build_final_scorer(interactions, tuning.params.other_domain_weight, context.threads)
        scorer = replace(scorer, popularity_prior=selection.prior)
        return FitResult(scorer, best_params, tuning.validation_ndcg, notes=selection.notes)

    def update(self, scorer: Scorer, change: DatasetUpdate, context: FitContext) -> Scorer:
        assert isinstance(scorer, FactorScorer)
        if change.has_new_events:
            joint, tuning = JointMatrix.from_interactions(change.after), self.get_default_params(change.after)
            loss = tuning.build_loss(joint)
            factorization = update_factorization(scorer.domains[0], change, joint, loss, context.threads)
            updated = factorization.build_final_scorer(change.after, loss.other_domain_weight, context.threads)
        else:
            updated = EmbeddingRemapper(change.reindex_table, change.reindex_table).remap_scorer(scorer)
        prior = scorer.popularity_prior
        return replace(updated, popularity_prior=prior and prior.update(change.after))

    def get_default_params(self, interactions: InteractionMatrices) -> TuningResult:
        """Return the loss hyperparameters, with each unset one at the start of its grid."""
        space = LossSearchSpace(self._get_fixed_params(interactions))
        return TuningResult(space, space.initial_params)

    def tune(self, context: FitContext) -> TuningResult:
        """Select the unset hyperparameters on `context.validation`. Without one, return `get_default_params`."""
        return self._search_params(context)[0]

    def _search_params(self, context: FitContext) -> tuple[TuningResult, Holdout | None]:
        """Return the best hyperparameters, and the validation set with their scorer."""
        default = self.get_default_params(context.interactions)
        space, full_factors = default.space, self._resolve_factors(context.interactions)
        if not space.free_grids or (validation := context.validation) is None:
            return default, None
        validation = validation.subsample_users(MAX_TUNING_NNZ)
        joint = JointMatrix.from_interactions(validation.train)

        best_ndcg, best_scorer = -1.0, None

        @lru_cache(maxsize=1)
        def factorize_cached(params: IALSLoss, factors: int, iterations: int) -> Factorization:
            return factorize(joint, space.build_loss(params, joint), factors, iterations, context)

        def evaluate_params(factors: int, iterations: int, params: IALSLoss) -> float:
            nonlocal best_ndcg, best_scorer
            factorization = factorize_cached(replace(params, other_domain_weight=1), factors, iterations)
            scorer = factorization.build_scorer(validation.train, params.other_domain_weight, context.threads)
            if (ndcg := validation.evaluate_ndcg(scorer)) > best_ndcg:
                best_ndcg, best_scorer = ndcg, scorer
            return ndcg

        coarse_params, _ = space.search_params(
            space.initial_params,
            context.progress(COARSE_PARAMS, "Coarse tuning", len(COARSE_PARAMS)),
            partial(evaluate_params, min(full_factors, COARSE_FACTORS), min(self.iterations, COARSE_ITERATIONS)),
        )
        best_ndcg = -1.0
        best_params, validation_ndcg = space.search_params(
            coarse_params,
            context.progress(FINE_PARAMS, "Fine tuning", len(FINE_PARAMS)),
            partial(evaluate_params, full_factors, self.iterations),
        )
        assert best_scorer
        return TuningResult(space, best_params, validation_ndcg), Holdout.from_validation(validation, best_scorer)

    def _select_prior(self, tuning: TuningResult, holdout: Holdout | None, context: FitContext) -> PriorSelection:
        is_plain = self.alpha is not None and self.regularization is not None
        if self.popularity_prior is False or (self.popularity_prior is None and is_plain):
            return PriorSelection()

        def fit_scorers(train: InteractionMatrices) -> list[Scorer]:
            factorization, _ = self.factorize(JointMatrix.from_interactions(train), tuning, context)
            return [factorization.build_scorer(train, tuning.params.other_domain_weight, context.threads)]

        return select_popularity_prior(context, fit_scorers, holdout, has_normalized_scores=False)

    def factorize(
        self, joint: JointMatrix, tuning: TuningResult, context: FitContext
    ) -> tuple[Factorization, dict[str, float]]:
        """Return the factorization of `joint`, and the values of the hyperparameters that were not fixed."""
        loss = tuning.build_loss(joint)
        best_params = {name: value for name, value in asdict(loss).items() if name in tuning.space.free_grids}
        factors = self._resolve_factors(context.interactions)
        return factorize(joint, loss, factors, self.iterations, context), best_params

    def _resolve_factors(self, interactions: InteractionMatrices) -> int:
        return require_resolved(self.adapt_to_data(interactions).factors)

    def _get_fixed_params(self, interactions: InteractionMatrices) -> dict[str, float]:
        """Return the loss hyperparameters that are set, or that the search must leave at a neutral value."""
        neutral_params: dict[str, float] = {}
        if interactions.social_graph is None:
            neutral_params |= {"link_weight": 1}
        if not 1 < len(interactions.domains) <= MAX_WEIGHTED_DOMAINS:
            neutral_params |= {"other_domain_weight": 1}
        # The exponents rescale regularization and alpha, which must keep their standard meaning when they are set.
        if self.regularization is not None:
            neutral_params |= {"item_ridge_power": 0, "user_ridge_power": 0}
        if self.alpha is not None:
            neutral_params |= {"popularity_damping": 0}
        return neutral_params | self.model_dump(include=set(LOSS_GRIDS), exclude_none=True)
