"""The settings of `auto`, and the steps of its fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field, field_validator

from kinrec.data.event_window import DEFAULT_MAX_EVENTS, select_latest_events
from kinrec.data.interactions import InteractionMatrices
from kinrec.data.updates import DatasetUpdate
from kinrec.kernels.runtime import single_threaded_blas
from kinrec.models.auto.ablation import ablate_feature_groups, ablate_relations
from kinrec.models.auto.cost_reduction import reduce_query_cost
from kinrec.models.auto.factor_count import compute_default_factor_count, reduce_factor_count
from kinrec.models.auto.fold_plan import FoldPlan
from kinrec.models.auto.friends import fit_friend_scorer
from kinrec.models.auto.linear_ranker import HOLDOUT_PRIOR
from kinrec.models.auto.popularity_prior import select_pipeline_prior
from kinrec.models.auto.ranker_fitting import RankerFitter
from kinrec.models.auto.ranker_training import RankerTrainingData
from kinrec.models.auto.stage_models import StageModelTrainer, estimate_stage_memory
from kinrec.models.base import ALL_BASES, AblationGain, Basis, FitResult, Model
from kinrec.models.prior_selection import PriorSelection
from kinrec.scoring import DEFAULT_STAGES, FeatureExtractor, FriendScorer, PipelineScorer, PopularityPriorStage, Scorer
from kinrec.scoring.content.new_items import NewItemRanker
from kinrec.scoring.default_stages import EVENT_LOG_SETTINGS, EVENT_LOG_STAGES, HIGH_EFFORT_STAGES, LARGE_DATA_SETTINGS
from kinrec.scoring.ranking.ranker import Ranker
from kinrec.scoring.ranking.segments import Segment
from kinrec.scoring.stage_set import StageSet
from kinrec.scoring.stages import STAGES, Stage
from kinrec.training.context import FitContext
from kinrec.training.search import SearchSpace
from kinrec.utils.errors import build_unknown_name_error

#: Data with more users and items than this gets LARGE_DATA_SETTINGS.
LARGE_EMBEDDING_COUNT = 150_000
MAX_EVENT_LOG_TREES = 80
REDUCED_COST_NOTE = "retrieval: shorter searches, which validate about as well"
PRIOR_RANKER_NOTE = "ranker: fixed linear weights, as there are too few interactions to train it"


@dataclass(frozen=True)
class RankerTrainingResult:
    """What remains of the folds, whose stages and examples are too large to keep during the final fit."""

    #: Its stages are not fitted.
    scorer: PipelineScorer
    notes: list[str]
    prior_selection: PriorSelection
    validation_ndcg: float | None = None
    ablation_gains: tuple[AblationGain, ...] = ()


class Auto(Model):
    """Candidates from iALS, neighbors, trends and sessions, ordered by a ranker trained on held-out events."""

    name: ClassVar[str] = "auto"
    bases: ClassVar[tuple[Basis, ...]] = ALL_BASES
    search_space: ClassVar[SearchSpace] = {"factors": (64, 128, 256, 512), "folds": (1, 2, 4, 8)}

    effort: Literal["normal", "high"] = "normal"
    """high also tunes iALS, and tries DASO and CAL as features. It takes several times as long, and needs PyTorch."""
    factors: int | None = Field(None, ge=1, le=4096)
    """The embedding dimension of the joint iALS. By default, 128 to 512 by the data, or 64 with times."""
    folds: int | None = Field(None, ge=1, le=16)
    """The number of holdouts or cutoffs that train the ranker, each with a fit of the stages. By default, 1 to 10."""
    max_trees: int = Field(200, ge=0, le=10_000)
    """The maximum number of trees in a ranker. With rolling cutoffs, there are at most 80."""
    candidates: int = Field(128, ge=16, le=1024)
    """The number of items that the ranker scores for each user."""
    max_events: int = Field(DEFAULT_MAX_EVENTS, ge=1000)
    """Of a longer log with times, only about this many latest events train the model. Histories stay complete."""
    popularity_prior: bool = True
    """Add a popularity prior to the scores, with a weight per domain that is selected on held-out interactions."""
    text_model: str | None = None
    """A model2vec model, by hub name or directory, that also encodes the items' text. It needs the extra `text`."""
    stages: tuple[str, ...] = ()
    """The names of registered stages to run after the built-in ones, separated by commas."""

    @field_validator("stages", mode="before")
    @classmethod
    def _split_stage_names(cls, value: object) -> object:
        return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value

    @property
    def requires_torch(self) -> bool:
        return self.effort == "high"

    def check_data(self, interactions: InteractionMatrices) -> None:
        if unknown_names := [name for name in self.stages if name not in STAGES]:
            raise build_unknown_name_error("stage", unknown_names[0], STAGES)
        super().check_data(interactions)

    def estimate_memory(self, interactions: InteractionMatrices) -> float:
        interactions = select_latest_events(interactions, self.max_events)
        return estimate_stage_memory(self.factors or compute_default_factor_count(interactions), interactions)

    def fit(self, context: FitContext) -> FitResult:
        rng, all_interactions = np.random.default_rng(context.seed), context.interactions
        window = select_latest_events(all_interactions, self.max_events)
        plan = FoldPlan.from_interactions(window, all_interactions, self.folds, rng, context.threads)
        interactions, context = plan.interactions, replace(context, interactions=plan.interactions)
        factors, friend_scorer = self._select_factor_count(context, plan.is_rolling), fit_friend_scorer(context)
        is_high_effort = plan.fold_count > 0 and self.effort == "high"
        trainer = StageModelTrainer.from_context(context, factors, tune=is_high_effort)
        stage_set, best_params = self._configure_stages(trainer, plan.is_rolling, is_high_effort), dict[str, float]()
        if plan.fold_count:
            selected = {"factors": factors, "folds": plan.fold_count}
            best_params = {name: value for name, value in selected.items() if getattr(self, name) is None}
            with single_threaded_blas:
                result = self._train_rankers(
                    RankerTrainingData.from_folds(plan, stage_set, trainer, rng), trainer, plan
                )
        else:
            rankers = [Ranker.from_weights(HOLDOUT_PRIOR.weights)] * len(interactions.domains)
            selection = select_pipeline_prior(stage_set, trainer, None) if self.popularity_prior else PriorSelection()
            result = RankerTrainingResult(PipelineScorer(stage_set, rankers, rankers), [PRIOR_RANKER_NOTE], selection)
        stages, (prior, prior_notes) = list(result.scorer.stage_set.stages), result.prior_selection
        if prior:  # Custom rerankers must see the final scores, and popularity says nothing about new items.
            later_names = (NewItemRanker.name, *self.stages)
            position = next((i for i, stage in enumerate(stages) if stage.name in later_names), len(stages))
            stages.insert(position, PopularityPriorStage(prior=prior))
        stage_context, notes = trainer.create_stage_context(interactions), [*result.notes, *prior_notes]
        if window is not all_interactions:
            stage_context = replace(
                stage_context, all_interactions=_match_timed_domains(all_interactions, interactions)
            )
            counts = len(window.event_log), len(all_interactions.event_log)
            notes.append("max_events: trained on the latest {:,} of {:,} events".format(*counts))
        stage_set = replace(result.scorer.stage_set, stages=tuple(stages)).fit(stage_context)
        scorer = replace(result.scorer, stage_set=stage_set, friend_scorer=friend_scorer)
        return FitResult(scorer, best_params, result.validation_ndcg, ablation_gains=result.ablation_gains, notes=notes)

    def update(self, scorer: Scorer, update: DatasetUpdate, context: FitContext) -> Scorer:
        """Update each stage. The rankers do not change, so timestamps count only in the domains where they did."""
        assert isinstance(scorer, PipelineScorer)
        window = select_latest_events(update.after, self.max_events)
        trainer, fitted = StageModelTrainer(replace(context, interactions=window), {}), scorer.stage_set.interactions
        stage_context = trainer.create_stage_context(_match_timed_domains(window, fitted))
        if window is not update.after:
            stage_context = replace(stage_context, all_interactions=_match_timed_domains(update.after, fitted))
        friend_scorer = scorer.friend_scorer
        if isinstance(friend_scorer, FriendScorer):
            friend_scorer = replace(friend_scorer, interactions=window)
        return replace(scorer, stage_set=scorer.stage_set.update(stage_context, update), friend_scorer=friend_scorer)

    def _select_factor_count(self, context: FitContext, is_rolling: bool) -> int:
        count = compute_default_factor_count(context.interactions, is_rolling)
        return self.factors or (reduce_factor_count(count, context) if _is_large(context.interactions) else count)

    def _configure_stages(self, trainer: StageModelTrainer, is_rolling: bool, is_high_effort: bool) -> StageSet:
        built_in_types = EVENT_LOG_STAGES if is_rolling else DEFAULT_STAGES
        stage_types = [*built_in_types, *HIGH_EFFORT_STAGES * is_high_effort, *(STAGES[name] for name in self.stages)]
        stage_context = trainer.create_stage_context(trainer.context.interactions)
        is_large = _is_large(stage_context.interactions)
        settings = EVENT_LOG_SETTINGS if is_rolling else LARGE_DATA_SETTINGS if is_large else {}
        stages: dict[str, Stage] = {}
        for stage_type in dict.fromkeys(stage_types):
            stage = stage_type(**settings.get(stage_type, {}))
            if configured := stage.adapt_to_data(replace(stage_context, stages=stages, text_model=self.text_model)):
                stages[stage.name] = configured
        return StageSet(tuple(stages.values()), stage_context.interactions, self.candidates)

    def _train_rankers(
        self, data: RankerTrainingData, trainer: StageModelTrainer, plan: FoldPlan
    ) -> RankerTrainingResult:
        largest_segment = max(
            (Segment.WARM, Segment.SESSION), key=lambda segment: len(data.candidates.get(segment, ()))
        )
        examples = data.candidates.get(largest_segment)
        gains = list(ablate_feature_groups(examples, plan.linear_prior)) if examples else []
        useful_groups = {gain.name for gain in gains if gain.gain > 0}
        dropped_stages = [
            stage.name
            for stage in data.stage_set.stages
            if isinstance(stage, FeatureExtractor) and stage.is_optional and stage.name not in useful_groups
        ]
        data = data.drop_stages(dropped_stages)
        # Trees would identify an item at a cutoff by its features, and memorize its demand in that window.
        linear_only_features = data.stage_set.item_feature_names if plan.is_rolling else frozenset()
        max_trees = min(self.max_trees, MAX_EVENT_LOG_TREES) if plan.is_rolling else self.max_trees
        fitter = RankerFitter(data, plan.linear_prior, max_trees, linear_only_features, trainer.context)
        rankers = {
            segment: fitter.fit_rankers(segment) for segment in Segment if plan.is_rolling or segment != Segment.SESSION
        }
        scorer = PipelineScorer(data.stage_set, *rankers.values())
        gains += ablate_relations(scorer, data.last_fold)
        if _is_large(plan.interactions) and not plan.is_rolling and self.effort == "normal":
            scorer = reduce_query_cost(scorer, data.last_fold)
        is_reduced = scorer.stage_set is not data.stage_set
        stage_set = replace(scorer.stage_set.clear_fitted_fields(), interactions=plan.interactions)
        scorer = replace(scorer, stage_set=stage_set, repeat_rankers=fitter.fit_repeat_rankers())
        notes = [
            *_format_notes(scorer, data, plan),
            *[REDUCED_COST_NOTE] * is_reduced,
            *(f"{name}: left out, as it shows no gain" for name in dropped_stages),
        ]
        # The prior is all-time popularity, whereas the ranker of an event log has learned from recent demand.
        selection = PriorSelection()
        if self.popularity_prior and not plan.is_rolling:
            selection = select_pipeline_prior(scorer.stage_set, trainer, data)
        return RankerTrainingResult(scorer, notes, selection, fitter.evaluate_ndcg(rankers), tuple(gains))


def _is_large(interactions: InteractionMatrices) -> bool:
    return interactions.embedding_count > LARGE_EMBEDDING_COUNT


def _match_timed_domains(interactions: InteractionMatrices, reference: InteractionMatrices) -> InteractionMatrices:
    """Return `interactions` with timestamps only in the domains in which `reference` has them."""
    return replace(
        interactions, timestamps={domain: interactions.timestamps[domain] for domain in reference.timestamps}
    )


def _format_notes(scorer: PipelineScorer, data: RankerTrainingData, plan: FoldPlan) -> Iterator[str]:
    warm_count, _, session_count = (len(data.candidates.get(segment, ())) for segment in Segment)
    yield f"ranker: {_format_ranker(scorer.warm_rankers[0])}, trained on {warm_count:,} queries {plan.description}"
    if session_count:
        yield f"sessions: {_format_ranker(scorer.session_rankers[0])}, trained on {session_count:,} queries"
    if scorer.repeat_rankers:
        yield f"repeats: {_format_ranker(scorer.repeat_rankers[0])}"
    yield f"candidate recall: {data.candidate_recall:.0%} of held-out items, in {scorer.candidate_count} candidates"


def _format_ranker(ranker: Ranker) -> str:
    tree_count = len(ranker.tree_ensemble.splits) if ranker.tree_ensemble else 0
    return f"a linear model of {len(ranker.feature_names)} features and {tree_count} trees"
