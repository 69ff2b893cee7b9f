"""The settings of CAL, and of the autoencoders that it builds on."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.base import Presets, limit_embedding_dim
from kinrec.models.iterative import Initializer
from kinrec.models.neural import FoldInModel, PresetModel
from kinrec.training.context import FitContext
from kinrec.training.search import SearchRange, SearchSpace
from kinrec.utils.errors import KinrecError

#: The values from which `joint_share` is selected. The first is used when there is no validation set.
JOINT_SHARE_GRID = (1 / 3, 0.6, 0.85)
#: The code dimension in the CAL paper.
PAPER_DIM = 200
#: The cosine autoencoder supports only CAL's default for each of these. Another value selects the two-layer networks.
MLP_SETTINGS = ("sparse", "normalize_input", "train_decoder_items", "regularization", "activation", "hidden_gain")


class AutoencoderConfig(PresetModel):
    """The settings of denoising autoencoders with an embedding per user."""

    presets: ClassVar[Presets] = {
        "warm_start": {"dropout": 0.3, "likelihood": "softmax", "normalize_input": True},
        "paper": {
            "dim": PAPER_DIM,
            "batch_size": 64,
            "max_epochs": 100,
            "check_every": 2,
            "patience": 4,
            "learning_rate": 1e-3,
            "dropout": 0.5,
            "regularization": 16.0,
            "activation": "tanh",
            "hidden_gain": 4.0,
            "train_decoder_items": True,
        },
        "paper_with_warm_start": {"regularization": 0.0},
    }
    search_space: ClassVar[SearchSpace] = {
        "learning_rate": SearchRange(1e-6, 1e-2),
        "row_step": SearchRange(0.01, 3),
        "dropout": SearchRange(0, 0.9),
    }

    dim: int | None = None
    """The code dimension. None: 256 with a warm start and 200 without, reduced to at least 64 on large data."""
    max_epochs: int = 30
    check_every: int = 2
    patience: int = 8
    learning_rate: float | None = 3e-4
    row_step: float | None = 0.7
    """The step size of sparse rows, relative to their initial norm. None: 0.05, reduced above 64 batches of users."""

    dropout: float = Field(0.75, ge=0, lt=1)
    """The probability that an interaction is masked in the encoder's input, q."""
    regularization: float = Field(0.0, ge=0, le=1e9)
    """The L2 penalty on dense weights, against the loss summed over users. Adam's weight decay is this per user."""
    activation: Literal["relu", "tanh"] = "relu"
    """The activation of the encoders' hidden layer."""
    hidden_gain: float | None = Field(None, ge=0.01, le=100)
    """Without a warm start, the hidden layers start as this multiple of the identity. None: randomly."""
    likelihood: Literal["softmax", "bernoulli"] = "bernoulli"
    """The reconstruction loss: a softmax of each positive against the negatives, or binary cross-entropy."""
    normalize_input: bool = False
    """Normalize the output of the encoder's first layer, so that its norm is independent of the history length."""
    train_decoder_items: bool = False
    """Train the decoders' item embeddings after a warm start. Without one, they are always trained."""
    sharpness: float = Field(6.5, gt=0)
    """The inverse temperature of the warm start: the initial mean score of positives."""
    joint_share: float | None = Field(None, ge=0, lt=1)
    """The weight of the joint iALS embedding in a code at the warm start. None: selected on the validation set."""

    @property
    def ials_share(self) -> float:
        """`joint_share`, or its fallback if no validation set has selected it."""
        return JOINT_SHARE_GRID[0] if self.joint_share is None else self.joint_share

    def compute_data_defaults(self, interactions: InteractionMatrices) -> dict[str, Any]:
        defaults = super().compute_data_defaults(interactions)
        defaults["row_step"] = 0.05 * self.compute_step_scale(interactions)
        if not self.warm_start:
            defaults["dim"] = limit_embedding_dim(PAPER_DIM, interactions)
        return defaults

    def select_params_before_training(self, initializer: Initializer, context: FitContext) -> dict[str, float]:
        if not self.warm_start or self.joint_share is not None or not (validation := context.validation):
            return {}
        warm_start, _ = initializer(validation.train, context)

        def evaluate_joint_share(joint_share: float) -> float:
            model = self.model_copy(update={"joint_share": joint_share})
            with self.create_training_scope(context):
                trainer = model.create_joint_trainer(validation.train, warm_start, context)
                return validation.evaluate_ndcg(trainer.build_scorer())

        return {"joint_share": max(JOINT_SHARE_GRID, key=evaluate_joint_share)}


class AdversarialAutoencoderConfig(AutoencoderConfig):
    """The settings of autoencoders whose codes are adversarially matched to a Gaussian prior."""

    presets: ClassVar[Presets] = {"warm_start": {"adversarial_weight": 10.0}, "paper": {"saturating": True}}
    search_space: ClassVar[SearchSpace] = AutoencoderConfig.search_space | {"adversarial_weight": SearchRange(0.1, 30)}

    adversarial_weight: float = Field(1.0, ge=0)
    """The weight of the loss that matches the codes to the Gaussian prior."""
    discriminator_rate: float = Field(0.001, gt=0, le=1e30)
    """The learning rate of the discriminators' SGD."""
    saturating: bool = False
    """Encoders minimize log(1 - D(z)), whose gradient vanishes once D is accurate, instead of maximizing log D(z)."""


class CALConfig(AdversarialAutoencoderConfig, FoldInModel):
    """The settings of CAL. By default it is the cosine autoencoder, with a warm start."""

    presets: ClassVar[Presets] = {
        "cosine_random_start": {
            "max_epochs": 40,
            "check_every": 2,
            "patience": 6,
            "row_step": 0.3,
            "row_step_decay": 0.9,
        },
        # The two-layer networks have the defaults of the baselines.
        "mlp": {name: field.default for name, field in AdversarialAutoencoderConfig.model_fields.items()}
        | {"warm_start": True, "cross_weight": 1.0, "row_step_decay": 1.0},
        "warm_start": {"cross_weight": 0.2},
        # The cross terms multiply the reconstruction loss, against which the penalty is weighted.
        "paper": {"regularization": 40.0},
    }
    search_space: ClassVar[SearchSpace] = {
        "row_step": SearchRange(0.01, 1),
        "dropout": SearchRange(0.1, 0.9),
        "sharpness": SearchRange(4, 20),
        "cross_weight": SearchRange(0.03, 2),
        "transfer_weight": SearchRange(0.03, 1),
    }

    warm_start: bool = True
    max_epochs: int = 15
    check_every: int = 1
    patience: int = 3
    learning_rate: float | None = 0.01
    batch_size: int = 256
    row_step: float | None = 0.06
    candidates: int = 1024
    dropout: float = 0.5
    adversarial_weight: float = 0.1
    likelihood: Literal["cosine", "softmax", "bernoulli"] = "cosine"  # type: ignore[assignment]
    """cosine is a softmax over tied unit vectors. The others select the two-layer networks and their defaults."""
    normalize_input: bool = True
    train_decoder_items: bool = True
    sharpness: float = 9.0
    """The inverse temperature of the cosine softmax, and the mean score of positives to which iALS is scaled."""
    joint_share: float | None = 0.4
    """The weight of iALS: in the scores with the cosine likelihood, and otherwise in the initial codes."""

    transfer_weight: float = Field(0.15, ge=0.01, le=100)
    """With the cosine likelihood, the weight in a domain's code of an interaction in another domain."""
    row_step_decay: float = Field(0.85, gt=0, le=1)
    """`row_step` is multiplied by this after each epoch."""
    cross_weight: float = Field(0.1, ge=0)
    """The weight of reconstructing one relation from the others."""

    def __init__(self, /, **settings: Any) -> None:
        super().__init__(**settings)
        if self.likelihood == "cosine" and (names := self._find_mlp_settings()):
            name = next((name for name in names if name in settings), "preset")
            raise KinrecError(f"{name}={getattr(self, name)} needs likelihood=softmax or bernoulli, not cosine.")

    def select_presets(self) -> Sequence[str]:
        if self.preset == "paper" or self.likelihood != "cosine" or self._find_mlp_settings():
            return ["mlp", *super().select_presets()]
        return [] if self.warm_start else ["cosine_random_start"]

    def _find_mlp_settings(self) -> list[str]:
        """Return the names of the settings whose values only the two-layer networks support."""
        return [name for name in MLP_SETTINGS if getattr(self, name) != CALConfig.model_fields[name].default]
