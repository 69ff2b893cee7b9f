"""The built-in stages of `auto`."""

from typing import Any, TypeAlias

from kinrec.scoring.candidates.ials import MAX_EXACT_ITEMS, IALSCandidates
from kinrec.scoring.candidates.knn import KNNCandidates
from kinrec.scoring.candidates.popular import PopularCandidates
from kinrec.scoring.content.launches import LaunchRanker
from kinrec.scoring.content.new_item_history import NewItemHistoryRanker
from kinrec.scoring.content.new_items import NewItemRanker
from kinrec.scoring.content.stage import ContentStage
from kinrec.scoring.content.user_attributes import UserAttributeStage
from kinrec.scoring.features.factor_models import CALFeatures, DASOFeatures, DomainIALSFeatures
from kinrec.scoring.features.history_similarity import HistorySimilarityFeatures
from kinrec.scoring.features.ials import IALSFeatures
from kinrec.scoring.features.item_weight import ItemWeightFeatures
from kinrec.scoring.features.knn import KNNFeatures
from kinrec.scoring.features.popularity import PopularityFeatures
from kinrec.scoring.features.trend import TrendFeatures
from kinrec.scoring.features.user import UserFeatures
from kinrec.scoring.reranking.cold_items import ColdItemPenalty
from kinrec.scoring.sequences.activity import ActivityFeatures
from kinrec.scoring.sequences.cooccurrence import SessionNeighbors, Transitions
from kinrec.scoring.sequences.demand import DemandFeatures, EventTypeFeatures
from kinrec.scoring.sequences.ease import EASE
from kinrec.scoring.sequences.exposure import ExposureFeatures
from kinrec.scoring.sequences.recent_factors import RecentFactorFeatures
from kinrec.scoring.sequences.repeats import ItemRepeatFeatures, RepeatFeatures
from kinrec.scoring.sequences.timeline import Timeline
from kinrec.scoring.stages import Stage

#: By stage, the fields that differ from their defaults.
StageSettings: TypeAlias = dict[type[Stage], dict[str, Any]]

#: In the order in which they are fitted and run. A stage can use the earlier ones.
DEFAULT_STAGES: tuple[type[Stage], ...] = (
    IALSCandidates,
    PopularCandidates,
    KNNCandidates,
    KNNFeatures,
    HistorySimilarityFeatures,
    IALSFeatures,
    DomainIALSFeatures,
    UserFeatures,
    PopularityFeatures,
    ItemWeightFeatures,
    TrendFeatures,
    ContentStage,
    UserAttributeStage,
    ColdItemPenalty,
    NewItemRanker,
    NewItemHistoryRanker,
    LaunchRanker,
)
#: The stages of a log that is validated on rolling cutoffs.
EVENT_LOG_STAGES: tuple[type[Stage], ...] = (
    Timeline,
    *(stage for stage in DEFAULT_STAGES if stage not in (TrendFeatures, DomainIALSFeatures)),
    EASE,
    Transitions,
    SessionNeighbors,
    RecentFactorFeatures,
    DemandFeatures,
    ExposureFeatures,
    EventTypeFeatures,
    ActivityFeatures,
    ItemRepeatFeatures,
    RepeatFeatures,
)
EVENT_LOG_SETTINGS: StageSettings = {
    IALSCandidates: {"candidate_fraction": 0.25, "max_exact_items": MAX_EXACT_ITEMS},
    PopularCandidates: {"timed_candidate_fraction": 0.4},
}
#: For large data without rolling cutoffs. They shrink the file, and the time of a list, at little cost in accuracy.
LARGE_DATA_SETTINGS: StageSettings = {
    KNNCandidates: {"settings": {"neighbours": 50}, "max_row_entries": 256},
    DomainIALSFeatures: {"settings": {"factors": 32}},
}
#: Added by `effort=high`.
HIGH_EFFORT_STAGES: tuple[type[Stage], ...] = (DASOFeatures, CALFeatures)
