"""The models that the pipeline's stages wrap, and the settings with which `auto` trains them."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

from kinrec.data.interactions import InteractionMatrices
from kinrec.data.updates import DatasetUpdate
from kinrec.models.base import FLOAT_BYTES, FitResult, Model
from kinrec.models.ials import IALS
from kinrec.models.ials.factorization import Factorization, factorize, update_factorization
from kinrec.models.ials.joint import JointMatrix
from kinrec.models.ials.loss import IALSLoss
from kinrec.models.ials.tuning import LossSearchSpace
from kinrec.models.knn import KNN
from kinrec.models.registry import create_model
from kinrec.scoring import FactorScorer, Scorer, StageContext
from kinrec.training.context import FitContext
from kinrec.utils.errors import KinrecError

JOINT_ITERATIONS = 5
#: The per-domain iALS has a loss far from the joint one's, so it adds signal even on a single table.
DOMAIN_LOSS_PARAMS = {"alpha": 3, "regularization": 0.33, "popularity_damping": 0}
MAX_DOMAIN_FACTORS, DOMAIN_ITERATIONS = 128, 4
#: The autoencoder alone, without its share of the iALS that the ranker already has.
CAL_STAGE_SETTINGS = {"joint_share": 0, "warm_start_fallback": False, "epochs": 6, "validation_curve": False}
#: The kNN stage has no popularity prior, because the ranker learns how much popularity counts.
STAGE_KNN = KNN(hedge=0)

#: Minimizes a loss over a joint matrix. The first argument is the index of the domain whose factors it replaces.
Solver = Callable[[int, JointMatrix, IALSLoss], Factorization]


class JointIALS(Model):
    """One iALS of all relations, without a search and without a prior in its fold-in."""

    name: ClassVar[str] = "joint_ials"

    factors: int
    iterations: int
    #: The fields of `IALSLoss`, with `regularization` relative to the noise level of the data.
    loss_params: dict[str, float]

    def fit(self, context: FitContext) -> FitResult:
        def solve(_: int, joint: JointMatrix, loss: IALSLoss) -> Factorization:
            return factorize(joint, loss, self._get_rank(joint), self.iterations, context)

        return FitResult(self._build_scorer(context.interactions, solve))

    def update(self, scorer: Scorer, update: DatasetUpdate, context: FitContext) -> Scorer:
        assert isinstance(scorer, FactorScorer)
        if not update.has_new_events:
            return super().update(scorer, update, context)

        def solve(domain: int, joint: JointMatrix, loss: IALSLoss) -> Factorization:
            return update_factorization(scorer.domains[domain], update, joint, loss, context.threads)

        return self._build_scorer(context.interactions, solve)

    def _get_rank(self, joint: JointMatrix) -> int:
        return self.factors

    def _compute_factors(self, interactions: InteractionMatrices, domain: int, solve: Solver) -> Factorization:
        joint = JointMatrix.from_interactions(interactions)
        return solve(domain, joint, LossSearchSpace({}).build_loss(IALSLoss(**self.loss_params), joint))

    def _build_scorer(self, interactions: InteractionMatrices, solve: Solver) -> FactorScorer:
        factorization = self._compute_factors(interactions, 0, solve)
        return FactorScorer(
            tuple(
                replace(factors, fold_in=replace(factorization.build_fold_in(domain), mean_user_embedding=None))
                for domain, factors in enumerate(factorization.build_scorer(interactions).domains)
            )
        )


class DomainIALS(JointIALS):
    """A separate iALS of each domain, without a search."""

    name: ClassVar[str] = "domain_ials"

    def _get_rank(self, joint: JointMatrix) -> int:
        """The rank of a matrix is at most its number of columns."""
        return min(self.factors, joint.weights.shape[1])

    def _build_scorer(self, interactions: InteractionMatrices, solve: Solver) -> FactorScorer:
        domains = []
        for domain, matrix in enumerate(interactions.domains):
            single_domain = InteractionMatrices((matrix,))
            factorization = self._compute_factors(single_domain, domain, solve)
            fold_in = factorization.build_fold_in(0)
            terms = replace(fold_in.relation_terms[0], relation=domain)
            [factors] = factorization.build_scorer(single_domain).domains
            domains.append(replace(factors, fold_in=replace(fold_in, domain=domain, relation_terms=(terms,))))
        return FactorScorer(tuple(domains))


@dataclass(frozen=True)
class StageModelTrainer:
    """Implements `ModelTrainer`, for the two models above and for every registered model."""

    context: FitContext
    #: By model name. Any other model has its default settings.
    settings: Mapping[str, dict[str, Any]]

    @classmethod
    def from_context(cls, context: FitContext, factors: int, tune: bool) -> Self:
        """With `tune`, the joint iALS is tuned on validation data, and is the warm start of DASO and CAL."""
        interactions = context.interactions
        if tune:
            tuning_result = IALS(factors=factors, other_domain_weight=1).tune(context)
        else:
            tuning_result = IALS().get_default_params(interactions)
        domain_params = IALS().get_default_params(InteractionMatrices(interactions.domains[:1])).params
        knn_config = asdict(STAGE_KNN.initial_config)
        settings: dict[str, dict[str, Any]] = {
            JointIALS.name: {
                "factors": factors,
                "iterations": JOINT_ITERATIONS,
                "loss_params": asdict(tuning_result.params),
            },
            DomainIALS.name: {
                "factors": min(factors, MAX_DOMAIN_FACTORS),
                "iterations": DOMAIN_ITERATIONS,
                "loss_params": asdict(domain_params) | DOMAIN_LOSS_PARAMS,
            },
            KNN.name: knn_config | {"similar_items": STAGE_KNN.similar_items},
        }
        if tune:
            loss = tuning_result.build_loss(JointMatrix.from_interactions(interactions))
            settings["daso"] = settings["cal"] = {"dim": max(factors, 2), "ials": asdict(loss)}
            settings["cal"] = settings["cal"] | CAL_STAGE_SETTINGS
        return cls(context, settings)

    def create_stage_context(self, interactions: InteractionMatrices) -> StageContext:
        return StageContext(interactions, self.context.seed, self.context.threads, self)

    def get_settings(self, model_name: str) -> dict[str, Any] | None:
        settings = self.settings.get(model_name, {})
        has_requirement = {
            None: True,
            "links": self.context.interactions.social_graph is not None,
            "a second relation": len(self.context.interactions.relations) > 1,
        }
        return settings if has_requirement[_create_model(model_name, settings).requires] else None

    def fit(
        self, model_name: str, settings: Mapping[str, Any], interactions: InteractionMatrices
    ) -> tuple[Scorer, dict[str, float]]:
        context = replace(self.context, interactions=interactions, explicit_validation=None)
        result = _create_model(model_name, settings).adapt_to_data(interactions).fit(context)
        if not result.scorer.supports_fresh_interactions:
            raise KinrecError(f"The model {model_name} cannot be a stage of auto, because it has no fold-in.")
        return result.scorer, result.best_params

    def update(self, model_name: str, settings: Mapping[str, Any], scorer: Scorer, update: DatasetUpdate) -> Scorer:
        return _create_model(model_name, settings).update(scorer, update, self.context)


def estimate_stage_memory(factors: int, interactions: InteractionMatrices) -> float:
    """Return the approximate peak memory of the default stages, in bytes."""
    domain_embedding_count = interactions.embedding_count + interactions.user_count * len(interactions.domains)
    domain_bytes = FLOAT_BYTES * min(factors, MAX_DOMAIN_FACTORS) * domain_embedding_count
    return IALS(factors=factors).estimate_memory(interactions) + domain_bytes + STAGE_KNN.estimate_memory(interactions)


def _create_model(model_name: str, settings: Mapping[str, Any]) -> Model:
    stage_models = {model.name: model for model in (JointIALS, DomainIALS)}
    if model_name in stage_models:
        return stage_models[model_name](**settings)
    model = create_model(model_name, settings)
    # The ranker learns how much popularity counts, and the pipeline has a prior of its own.
    return model.model_copy(update={"popularity_prior": False}) if hasattr(model, "popularity_prior") else model
