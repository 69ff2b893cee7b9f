"""Hyperparameter search spaces, and the coordinate search that `fit` runs over them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias, TypeVar

#: A frozen dataclass with one field per hyperparameter.
Params = TypeVar("Params", bound=Any)


@dataclass(frozen=True)
class SearchRange:
    """A continuous range for `kinrec tune`, sampled log-uniformly if `low` is positive and uniformly otherwise."""

    low: float
    high: float


@dataclass(frozen=True)
class ParameterGrid:
    """A hyperparameter that both `fit` and `kinrec tune` search.

    Attributes:
        values: The ascending values that the coordinate search of `fit` steps through.
        start: The element of `values` that it starts from, and uses when there is no validation set.
        tuning_range: The range for `kinrec tune`, where it cannot be derived from `values`.
    """

    values: tuple[float, ...]
    start: float
    tuning_range: SearchRange | None = None

    def get_tuning_domain(self) -> SearchRange | tuple[float, ...]:
        """Return `tuning_range` if set, else `values` if all are integers, else the range that they span."""
        if self.tuning_range:
            return self.tuning_range
        if all(isinstance(value, int) for value in self.values):
            return self.values
        return SearchRange(self.values[0], self.values[-1])


#: Per setting: a grid, or for a setting that only `kinrec tune` searches, a range or a tuple of choices.
SearchSpace: TypeAlias = dict[str, ParameterGrid | SearchRange | tuple[Any, ...]]
#: Per setting, the range or the choices that `kinrec tune` samples.
TuningSpace: TypeAlias = Mapping[str, SearchRange | tuple[Any, ...]]


def select_grids(space: SearchSpace) -> dict[str, ParameterGrid]:
    """Return the entries of `space` that `fit` searches, in declaration order."""
    return {name: grid for name, grid in space.items() if isinstance(grid, ParameterGrid)}


def get_initial_params(grids: Mapping[str, ParameterGrid]) -> dict[str, float]:
    return {name: grid.start for name, grid in grids.items()}


def run_coordinate_search(
    params: Params, grids: Mapping[str, ParameterGrid], names: Iterable[str], objective: Callable[[Params], float]
) -> tuple[Params, float]:
    """Maximize `objective` one hyperparameter at a time, and return the best params and their objective value.

    Each of `names` that has a grid moves up its grid while the objective increases, or down if the first step up fails.
    The initial `params` must lie on the grids.
    """
    objective = cache(objective)
    for name in names:
        if name not in grids:
            continue
        values = grids[name].values
        start_index = values.index(getattr(params, name))
        for direction in values[start_index + 1 :], values[:start_index][::-1]:
            for value in direction:
                if objective(trial := replace(params, **{name: value})) <= objective(params):
                    break
                params = trial
            if getattr(params, name) != values[start_index]:
                break
    return params, objective(params)
