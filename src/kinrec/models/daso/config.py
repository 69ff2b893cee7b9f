"""The settings of DASO, and those that it has in common with IRGAN."""

from typing import Any, ClassVar

from pydantic import Field

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.base import FLOAT_BYTES, Presets
from kinrec.models.neural import FoldInModel, PresetModel
from kinrec.training.search import SearchRange, SearchSpace, TuningSpace

WARM_START_ROW_STEP = 0.5
#: The settings to search in the printed game.
GAME_SPACE = {
    "embedding_rate": SearchRange(0.005, 0.02),
    "generator_l2": SearchRange(0.005, 0.04),
    "discriminator_l2": SearchRange(0.02, 0.08),
    "l2_popularity_power": SearchRange(0.3, 0.8),
}


class GameConfig(PresetModel):
    """The settings of a game between an item generator and a discriminator. The defaults are the printed game."""

    presets: ClassVar[Presets] = {"paper": {"min_item_users": 0}}
    search_space: ClassVar[SearchSpace] = {**GAME_SPACE}

    check_every: int = 2
    patience: int = 8
    learning_rate: float | None = 1e-4
    batch_size: int = 512
    candidates: int = 0
    sparse: bool = False
    row_step: float | None = 0.3
    """The step size of sparse rows, relative to their initial norm. None: 0.5, reduced above 64 batches of users."""
    row_step_decay: float = Field(1.0, gt=0, le=1)
    """The step sizes of sparse rows are multiplied by this after each epoch."""
    embedding_rate: float = Field(0.01, gt=0, le=1e30)
    """With sparse=false, the step size of the generators' embeddings and biases."""
    discriminator_step_scale: float = Field(2.0, gt=0, le=1e6)
    """The step size of the discriminators' embeddings, relative to that of the generators'."""
    generator_l2: float = Field(0.015, ge=0, le=1e6)
    """With sparse=false, the L2 penalty per epoch on each embedding of a generator."""
    discriminator_l2: float = Field(0.04, ge=0, le=1e6)
    """With sparse=false, the L2 penalty per epoch on each embedding of a discriminator."""
    l2_popularity_power: float = Field(0.6, ge=0, le=1)
    """The exponent on an item's relative popularity in its L2 penalties."""
    l2_activity_power: float = Field(0.75, ge=0, le=1)
    """A user's L2 penalties are divided by their relative interaction count to this power."""
    social_l2_scale: float = Field(2.0, ge=0)
    """The factor on `discriminator_l2` in the social game."""
    item_side_l2_scale: float = Field(8.0, ge=0)
    """The factor on `generator_l2` for p^I, the social generator's query. At 1, it overfits p^S to the links."""
    averaging: float = Field(0.8, ge=0, lt=1)
    """The decay per epoch of the moving average of the generators' embeddings that is scored. 0 scores the last."""
    min_item_users: int | None = Field(None, ge=0)
    """Items with fewer users train no embedding of their own. None: 4, reduced to keep half of the interactions.

    They form one class per user count in a hierarchical softmax. With `cosine`, they are placed at their users.
    """
    pretrain_epochs: int = Field(0, ge=0)
    """The number of epochs before the game, in which the generators train on the softmax loss alone."""
    likelihood_weight: float = Field(0.0, ge=0)
    """The weight of the generators' softmax loss on positives."""
    adversarial_weight: float = Field(1.0, ge=0)
    """The weight of the generators' policy gradient."""
    expected_reward: bool = True
    """Take the expectation over all candidates under the generator's policy, instead of sampling from it."""
    samples: int = Field(8, ge=1, le=4096)
    """With expected_reward=false, the number of generated items per user and batch."""
    standardize_reward: bool = False
    """Standardize each user's rewards to zero mean and unit variance."""
    unseen_only: bool = False
    """Exclude a user's positives from the generators' softmax."""
    activity_power: float = Field(0.0, ge=0, le=1)
    """A user's loss weight is their interaction count to this power. 0 weights users equally, 1 interactions."""
    weigh_entries: bool = False
    """Also weight each interaction by its item's inverse square-root popularity."""
    popularity_power: float = Field(1.0, ge=0, le=2)
    """The generators' biases start at this multiple of log popularity. A warm start without `cosine` ignores it."""
    cosine: bool = False
    """Score by cosine similarity: queries are normalized, and sparse rows keep their initial norm of 1."""
    sharpness: float = Field(6.5, gt=0)
    """The inverse temperature: the factor on a cosine, or else the mean score of positives in a warm start."""
    warm_start_weight: float = Field(0.5, ge=0, lt=1)
    """The weight of the warm start in the embeddings that are scored. The trained ones have the rest."""

    def compute_data_defaults(self, interactions: InteractionMatrices) -> dict[str, Any]:
        row_step = WARM_START_ROW_STEP * self.compute_step_scale(interactions)
        return super().compute_data_defaults(interactions) | {"row_step": row_step}

    def estimate_memory(self, interactions: InteractionMatrices) -> float:
        sample_count = 0 if self.expected_reward else min(self.batch_size, interactions.user_count) * self.samples
        return super().estimate_memory(interactions) + 3 * FLOAT_BYTES * sample_count * self.embedding_dim


#: The settings in which DASO's default preset departs from the printed game of `GameConfig`.
FAST_SETTINGS = (
    *("learning_rate", "row_step_decay", "discriminator_step_scale", "averaging", "likelihood_weight"),
    *("adversarial_weight", "expected_reward", "standardize_reward", "activity_power", "popularity_power", "cosine"),
)


class DASOConfig(GameConfig, FoldInModel):
    """The settings of DASO, which by default trains a cosine softmax from a warm start."""

    presets: ClassVar[Presets] = {
        "random_start": {
            "dim": 128,
            "max_epochs": 40,
            "check_every": 2,
            "patience": 4,
            "learning_rate": 1e-4,
            "row_step": 0.6,
            "sharpness": 5.5,
            "popularity_power": 0.35,
            "history_weight": 0.7,
        },
        "paper": {name: GameConfig.model_fields[name].default for name in FAST_SETTINGS}
        | {"dim": 64, "max_epochs": 200, "patience": 8, "row_step": 0.3, "hidden": None}
        | {"social_weight": 1.0, "cycle_weight": 100.0, "history_weight": 0.0, "friend_weight": 0.0},
        "paper_with_warm_start": {"embedding_rate": 1e-3},
    }
    search_space: ClassVar[SearchSpace] = {
        "row_step": SearchRange(0.1, 1),
        "sharpness": SearchRange(3, 10),
        "popularity_power": SearchRange(0, 0.6),
        "history_weight": SearchRange(0, 2),
        "friend_weight": SearchRange(0, 2),
        "adversarial_weight": SearchRange(0.03, 1),
        "social_weight": SearchRange(0.01, 1),
    }

    warm_start: bool = True
    dim: int | None = None
    max_epochs: int = 15
    check_every: int = 1
    patience: int = 3
    learning_rate: float | None = None
    candidates: int = 3072
    sparse: bool = True
    row_step: float | None = None
    row_step_decay: float = 0.85
    discriminator_step_scale: float = 0.5
    averaging: float = 0.6
    likelihood_weight: float = 1.0
    adversarial_weight: float = 0.2
    expected_reward: bool = False
    standardize_reward: bool = True
    activity_power: float = 1.0
    popularity_power: float = 0.15
    cosine: bool = True

    hidden: int | None = Field(64, ge=0, le=4096)
    """The width of the three hidden layers of each mapping. None: `dim`. 0 replaces the mappings with the identity."""
    social_weight: float = Field(0.1, ge=0)
    """The weight of the social game relative to an item game."""
    cycle_weight: float = Field(1.0, ge=0)
    """The weight of the cycle loss, λ."""
    history_weight: float = Field(0.0, ge=0)
    """The weight with which the embeddings of a user's items are added to their own, before the mapping."""
    friend_weight: float = Field(0.7, ge=0)
    """The same for the embeddings of their neighbors in the social graph."""

    def get_tuning_space(self) -> TuningSpace:
        return GAME_SPACE if self.preset == "paper" else super().get_tuning_space()
