"""What all pipeline stages share: their life cycle, the context of their fit, and the registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Protocol, Self, TypeVar

from kinrec.data.interactions import InteractionMatrices
from kinrec.data.updates import DatasetUpdate
from kinrec.scoring.base import Scorer
from kinrec.scoring.factors import Factors
from kinrec.utils.arrays import FloatArray
from kinrec.utils.type_tags import register_persistent_type

StageType = TypeVar("StageType", bound="Stage")
Value = TypeVar("Value")


class ModelTrainer(Protocol):
    """Trains a model by name for a stage. The layer `models` implements it."""

    def get_settings(self, model_name: str) -> dict[str, Any] | None:
        """Return the settings with which this fit trains the model, or None if the data lacks what it requires."""

    def fit(
        self, model_name: str, settings: Mapping[str, Any], interactions: InteractionMatrices
    ) -> tuple[Scorer, dict[str, float]]:
        """Return the scorer, and the hyperparameters that the fit selected."""

    def update(self, model_name: str, settings: Mapping[str, Any], scorer: Scorer, update: DatasetUpdate) -> Scorer: ...


@dataclass(frozen=True)
class StageContext:
    """The input of `Stage.adapt_to_data`, `Stage.fit` and `Stage.update`."""

    #: The training data. In a fold it lacks the held-out events, so a stage that reads nothing else cannot leak them.
    interactions: InteractionMatrices
    seed: int
    threads: int
    trainer: ModelTrainer
    #: The earlier stages of the pipeline, by name: already adapted in `adapt_to_data`, and else already fitted.
    stages: Mapping[str, Any] = field(default_factory=dict)
    #: The setting of `auto`. Only `adapt_to_data` gets it.
    text_model: str | None = None
    #: The whole log, from which queries take their histories, if `interactions` holds only its latest events.
    all_interactions: InteractionMatrices | None = None
    _values: dict[str, Any] = field(default_factory=dict)

    def memoize(self, key: str, compute: Callable[[], Value]) -> Value:
        """Return `compute()`, which runs once for all stages that are fitted on this data."""
        return get_or_compute(self._values, key, compute)

    def get_stage(self, stage_type: type[StageType]) -> StageType:
        stage: StageType = self.stages[stage_type.name]
        return stage


def get_or_compute(values: dict[str, Any], key: str, compute: Callable[[], Value]) -> Value:
    if key not in values:
        values[key] = compute()
    value: Value = values[key]
    return value


def declare_fitted_field() -> Any:
    """Declare a field of a stage that `fit` sets. It is None until then, and is freed between two fits."""
    return field(default=None, repr=False, metadata={"fitted": True})


@dataclass(frozen=True)
class Stage:
    """A step of the `auto` pipeline: a frozen dataclass, all of whose fields have defaults and are saved.

    `adapt_to_data` runs once, on all the data. `fit` then runs on each fold, and finally on all the data.
    """

    #: Unique among all stages. It is part of the stage's type tag in a model file.
    name: ClassVar[str]

    def adapt_to_data(self, context: StageContext) -> Self | None:
        """Return the stage with its data-dependent settings, or None if it does not apply to this data."""
        return self

    def fit(self, context: StageContext) -> Self:
        """Return the stage with its fitted fields computed from `context.interactions`."""
        return self

    def update(self, context: StageContext, update: DatasetUpdate) -> Self:
        """Return the stage for the updated `context.interactions`, whose user and item indices may have changed.

        Its outputs must keep their names and meaning, because the ranker is not trained again.
        """
        return self.fit(context)

    def reduce_query_cost(self) -> Self:
        """Return the fitted stage with cheaper settings. A large model keeps them if they validate about as well."""
        return self

    def build_indexes(self, domain: int) -> None:
        """Build the lazily computed indexes of `domain`, before several threads query the stage."""

    def get_factors(self, domain: int) -> Factors | None:
        """Return embeddings that define item similarity in `domain`. The first stage that has any provides them."""
        return None

    def scores_new_items(self, domain: int) -> bool:
        """Whether the stage scores the items without events in `domain`."""
        return False

    def get_extra_demand(self, domain: int) -> FloatArray | None:
        """Return the fraction of the next pairs that each item will get beyond its past demand, if it is predicted."""
        return None

    def scores_user_features(self) -> bool:
        """Whether the stage personalizes for a user who has attributes but no events."""
        return False

    def ablate_attributes(self, domain: int) -> dict[str, Self]:
        """Return, by item attribute, the stage without the users' affinity to it. `explain` compares their scores."""
        return {}

    def clear_fitted_fields(self) -> Self:
        return replace(self, **{field.name: None for field in fields(self) if field.metadata.get("fitted")})


@dataclass(frozen=True)
class ModelStage(Stage):
    """A stage whose parameters are the scorer of a model."""

    model_name: ClassVar[str]

    #: After the first fit they include the hyperparameters that it selected, so later fits do not search again.
    settings: dict[str, Any] = field(default_factory=dict)
    scorer: Any = declare_fitted_field()

    def adapt_to_data(self, context: StageContext) -> Self | None:
        settings = context.trainer.get_settings(self.model_name)
        return None if settings is None else replace(self, settings=settings | self.settings)

    def fit(self, context: StageContext) -> Self:
        scorer, best_params = context.trainer.fit(self.model_name, self.settings, context.interactions)
        return replace(self, settings=self.settings | best_params, scorer=replace(scorer, friend_scorer=None))

    def update(self, context: StageContext, update: DatasetUpdate) -> Self:
        scorer = context.trainer.update(self.model_name, self.settings, self.scorer, update)
        return replace(self, scorer=replace(scorer, friend_scorer=None))


#: The registered stages, by name.
STAGES: dict[str, type[Stage]] = {}


def register_stage(stage_type: type[StageType]) -> type[StageType]:
    """Class decorator that makes a stage available to the `stages` setting of `auto`, and to model files."""
    STAGES[stage_type.name] = register_persistent_type(f"stage.{stage_type.name}")(stage_type)
    return stage_type
