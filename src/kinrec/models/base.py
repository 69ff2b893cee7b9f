"""The base class of all models: a frozen, typed config with `fit` and `update`."""

from abc import abstractmethod
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, ClassVar, Literal, Self, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from kinrec.data.interactions import InteractionMatrices
from kinrec.data.updates import DatasetUpdate
from kinrec.scoring import DomainScorer, Scorer
from kinrec.scoring.named_embeddings import NamedEmbeddings
from kinrec.scoring.remapping import EmbeddingRemapper
from kinrec.training.context import FitContext
from kinrec.training.curves import VALIDATION_METRIC, LearningCurves
from kinrec.training.search import ParameterGrid, SearchSpace, TuningSpace
from kinrec.utils.errors import KinrecError, build_unknown_name_error, require_extra
from kinrec.utils.limits import check_memory

Value = TypeVar("Value")

Basis: TypeAlias = Literal["history", "other-domains", "friends"]
ALL_BASES: tuple[Basis, ...] = ("history", "other-domains", "friends")

#: Per preset name, the settings that differ from the field defaults.
Presets: TypeAlias = dict[str, dict[str, Any]]

FLOAT_BYTES = 4
#: The working memory of a fit per stored interaction or edge.
INTERACTION_BYTES = 24
#: The settings that an out-of-memory error suggests lowering.
MEMORY_SETTINGS = ("dim", "factors", "batch_size", "candidates", "samples", "negatives", "similar_items")
#: The approximate default budget for one embedding per user and per column.
EMBEDDING_BUDGET_BYTES = 4e8
#: A dimension that is reduced to that budget is a positive multiple of this.
EMBEDDING_DIM_MULTIPLE = 64


def limit_embedding_dim(dim: int, interactions: InteractionMatrices) -> int:
    """Return `dim`, reduced if the embeddings of `interactions` would exceed `EMBEDDING_BUDGET_BYTES`."""
    multiples = round(EMBEDDING_BUDGET_BYTES / FLOAT_BYTES / interactions.embedding_count / EMBEDDING_DIM_MULTIPLE)
    return min(dim, EMBEDDING_DIM_MULTIPLE * max(multiples, 1))


def require_resolved(setting: Value | None) -> Value:
    """Narrow the type of a data-dependent setting after `Model.adapt_to_data`."""
    assert setting is not None, "Call adapt_to_data before reading a data-dependent setting."
    return setting


@dataclass(frozen=True)
class AblationGain:
    """The validation gain of a feature group (`source`), the social graph (`links`) or a domain."""

    kind: Literal["source", "links", "domain"]
    #: The name of a feature group, or the index of a domain.
    name: str | int | None
    #: The relative NDCG gain over the ablated model, and its standard error.
    gain: float
    error: float


@dataclass(frozen=True)
class FitResult:
    """A fitted scorer, the hyperparameters that `fit` selected, and their validation NDCG."""

    scorer: Scorer
    best_params: dict[str, float] = field(default_factory=dict)
    validation_ndcg: float | None = None
    learning_curves: LearningCurves = field(default_factory=LearningCurves)
    ablation_gains: Sequence[AblationGain] = ()
    #: Extra lines for the model summary.
    notes: Sequence[str] = ()
    embeddings: Sequence[NamedEmbeddings] = ()

    @property
    def curve(self) -> dict[int, float]:
        """The validation NDCG by epoch."""
        return self.learning_curves.get_curve(VALIDATION_METRIC)


class Model(BaseModel):
    """A model's config, and its `fit` and `update`.

    Each field is a setting, and its default is the value that `fit` uses. `None` means that the value depends on the
    data: `compute_data_defaults` derives it from the data's size, or `fit` selects it on the validation set.
    `kinrec models` prints the first line of the class docstring and the docstring of each field.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    name: ClassVar[str]
    #: The data that the model needs besides one domain. A relation is a domain or the social graph.
    requires: ClassVar[Literal["links", "a second relation"] | None] = None
    #: The inputs from which it can personalize. Users with none of them get popular items.
    bases: ClassVar[tuple[Basis, ...]] = ("history",)
    #: Whether it trains with PyTorch, and therefore uses `device` and writes checkpoints.
    uses_torch: ClassVar[bool] = False
    #: A subclass's tables extend the inherited tables of the same name. `select_presets` decides which apply.
    presets: ClassVar[Presets] = {}
    #: The hyperparameters that `fit` and `kinrec tune` search.
    search_space: ClassVar[SearchSpace] = {}

    _explicit_params: dict[str, Any]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Let a field that is redeclared with a plain default keep its inherited bounds."""
        super().__init_subclass__(**kwargs)
        for name, inherited in cls._get_inherited_fields().items():
            if name in vars(cls) and not isinstance(default := vars(cls)[name], FieldInfo):
                redeclared = Field(default)
                redeclared.metadata = list(inherited.metadata)
                setattr(cls, name, redeclared)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """Let a field that is redeclared without a docstring keep its inherited description."""
        super().__pydantic_init_subclass__(**kwargs)
        for name, inherited in cls._get_inherited_fields().items():
            cls.model_fields[name].description = cls.model_fields[name].description or inherited.description

    @classmethod
    def _get_inherited_fields(cls) -> dict[str, FieldInfo]:
        return dict(ChainMap(*(getattr(parent, "model_fields", {}) for parent in cls.__bases__)))

    def __init__(self, /, **settings: Any) -> None:
        fields = type(self).model_fields
        if unknown_names := sorted(settings.keys() - fields.keys()):
            raise build_unknown_name_error(f"{self.name} setting", unknown_names[0], fields)
        try:
            super().__init__(**settings)  # Parses the settings that `select_presets` reads.
            super().__init__(**self._collect_preset_overrides() | settings)
        except ValidationError as error:
            details = error.errors()[0]
            setting = "".join(f"{name}={details['input']}: " for name in details["loc"][:1])
            raise KinrecError(f"Bad {self.name} setting. {setting}{details['msg']}.") from None
        self._explicit_params = {name: getattr(self, name) for name in settings}

    @property
    def explicit_params(self) -> dict[str, Any]:
        """The settings that the caller passed."""
        return self._explicit_params

    def select_presets(self) -> Sequence[str]:
        """Return the names of the `presets` that the explicit settings select. Later ones take precedence."""
        return ()

    def _collect_preset_overrides(self) -> dict[str, Any]:
        overrides: dict[str, Any] = {}
        for name in self.select_presets():
            for model_class in reversed(type(self).__mro__):
                overrides |= vars(model_class).get("presets", {}).get(name, {})
        return overrides

    def compute_data_defaults(self, interactions: InteractionMatrices) -> dict[str, Any]:
        """Return the values of the settings for which `None` means "derived from the size of `interactions`"."""
        return {}

    def adapt_to_data(self, interactions: InteractionMatrices) -> Self:
        """Return a copy in which `compute_data_defaults` replaces `None`."""
        defaults = self.compute_data_defaults(interactions)
        return self.model_copy(update={name: value for name, value in defaults.items() if getattr(self, name) is None})

    def get_tuning_space(self) -> TuningSpace:
        """Return `search_space` as `kinrec tune` samples it: a range or a tuple of choices per setting."""
        return {
            name: domain.get_tuning_domain() if isinstance(domain, ParameterGrid) else domain
            for name, domain in self.search_space.items()
        }

    @property
    def requires_torch(self) -> bool:
        """Whether `fit` imports PyTorch with these settings."""
        return self.uses_torch

    def check_dependencies(self) -> None:
        """Raise `MissingExtraError` if `fit` needs PyTorch and it is not installed. Does not import it."""
        with require_extra("neural"):
            if self.requires_torch and find_spec("torch") is None:
                raise ModuleNotFoundError(name="torch")

    def check_data(self, interactions: InteractionMatrices) -> None:
        """Raise `KinrecError` if `fit` would lack a dependency, a required relation or memory."""
        self.check_dependencies()
        if self.requires == "links" and interactions.social_graph is None:
            raise KinrecError(
                f"{self.name} needs links between users. Pass them with --links (in Python, links=), or use ials."
            )
        if self.requires == "a second relation" and len(interactions.relations) < 2:
            raise KinrecError(
                f"{self.name} needs a second domain, or links. Name the tables (books=books.csv movies=movies.csv), "
                "pass --links, or use ials."
            )
        memory_settings = " or ".join(name for name in MEMORY_SETTINGS if name in type(self).model_fields)
        item_count = sum(matrix.shape[1] for matrix in interactions.domains)
        check_memory(
            self.adapt_to_data(interactions).estimate_memory(interactions),
            f"With these settings, {self.name} on {interactions.user_count:,} users and {item_count:,} items",
            f"Choose a smaller {memory_settings}, or fit on fewer rows." if memory_settings else "Fit on fewer rows.",
        )

    def estimate_memory(self, interactions: InteractionMatrices) -> float:
        """Return the peak bytes that `fit` allocates. It underestimates, so that no feasible fit is rejected."""
        return INTERACTION_BYTES * sum(matrix.nnz for matrix in interactions.relations)

    @abstractmethod
    def fit(self, context: FitContext) -> FitResult:
        """Train on `context.interactions`, selecting unset hyperparameters on `context.validation`."""

    @property
    def supports_new_interactions(self) -> bool:
        """Whether `update` learns from new interactions, which holds for every model that overrides it."""
        return type(self).update is not Model.update

    def update(self, scorer: Scorer, change: DatasetUpdate, context: FitContext) -> Scorer:
        """Return `scorer` updated to `change.after`. This default only removes forgotten users and items."""
        if not isinstance(scorer, DomainScorer):
            raise KinrecError(f"{self.name} does not implement update. Fit it again on the changed data.")
        return EmbeddingRemapper(change.reindex_table, change.reindex_table).remap_scorer(scorer)
