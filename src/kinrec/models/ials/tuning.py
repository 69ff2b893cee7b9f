"""The search space of iALS, and the coordinate search over the loss hyperparameters that are unset."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from kinrec.models.ials.joint import JointMatrix
from kinrec.models.ials.loss import IALSLoss
from kinrec.training.search import (
    ParameterGrid,
    SearchRange,
    SearchSpace,
    get_initial_params,
    run_coordinate_search,
    select_grids,
)

SEARCH_SPACE: SearchSpace = {
    "factors": (32, 64, 128, 256, 512),
    # The grid is relative to `IALSLoss.estimate_noise_ratio`, whereas the setting is absolute.
    "regularization": ParameterGrid(
        (0.04, 0.07, 0.11, 0.15, 0.2, 0.26, 0.33, 0.41, 0.5, 0.6, 0.75), start=0.26, tuning_range=SearchRange(1, 2000)
    ),
    "alpha": ParameterGrid((1.5, 2.5, 4, 7, 12, 20, 35, 60, 100), start=12),
    "link_weight": ParameterGrid((0.002, 0.02, 0.1, 0.3, 0.8, 2), start=0.3),
    "other_domain_weight": ParameterGrid((0.02, 0.08, 0.2, 0.45, 1), start=1),
    "item_ridge_power": ParameterGrid((-0.1, 0.05, 0.2, 0.35, 0.5, 0.65), start=0.35),
    "user_ridge_power": ParameterGrid((0.25,), start=0.25, tuning_range=SearchRange(0, 0.5)),
    "popularity_damping": ParameterGrid((0, 0.15, 0.3, 0.45), start=0.15),
}
LOSS_GRIDS = select_grids(SEARCH_SPACE)


@dataclass(frozen=True)
class LossSearchSpace:
    """The losses that agree with `explicit_params`.

    A point of the space is an `IALSLoss` whose regularization, unless explicit, is relative to the noise ratio.
    """

    explicit_params: Mapping[str, float]

    @property
    def initial_params(self) -> IALSLoss:
        return IALSLoss(**get_initial_params(LOSS_GRIDS) | dict(self.explicit_params))

    @property
    def free_grids(self) -> dict[str, ParameterGrid]:
        return {name: grid for name, grid in LOSS_GRIDS.items() if name not in self.explicit_params}

    def build_loss(self, params: IALSLoss, joint: JointMatrix) -> IALSLoss:
        """Return `params` with the absolute regularization for `joint`."""
        if "regularization" in self.explicit_params:
            return params
        noise_ratio = replace(params, regularization=1.0).estimate_noise_ratio(joint)
        return replace(params, regularization=float(f"{params.regularization * noise_ratio:.3g}"))

    def search_params(
        self, params: IALSLoss, names: Iterable[str], objective: Callable[[IALSLoss], float]
    ) -> tuple[IALSLoss, float]:
        """Run a coordinate search from `params` over those of `names` that are not explicit."""
        return run_coordinate_search(params, self.free_grids, names, objective)


@dataclass(frozen=True)
class TuningResult:
    """A point of a search space, and its validation NDCG if it was evaluated."""

    space: LossSearchSpace
    params: IALSLoss
    validation_ndcg: float | None = None

    def build_loss(self, joint: JointMatrix) -> IALSLoss:
        return self.space.build_loss(self.params, joint)
