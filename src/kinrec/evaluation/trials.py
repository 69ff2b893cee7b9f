"""The trials of one hyperparameter search: Optuna proposes settings, and each is fitted and scored on validation."""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from kinrec.data.splits import MIN_VALIDATION_USERS
from kinrec.evaluation.evaluator import Evaluator
from kinrec.evaluation.model_adapters import BuiltinModelAdapter
from kinrec.evaluation.protocol import EvaluationProtocol
from kinrec.evaluation.split import Split
from kinrec.evaluation.versions import get_library_versions
from kinrec.models import Model
from kinrec.models.popular import Popular
from kinrec.training.context import FitContext
from kinrec.training.search import SearchRange, TuningSpace
from kinrec.utils.errors import KinrecError, require_extra
from kinrec.utils.files import write_text
from kinrec.utils.task_cache import TaskCache
from kinrec.utils.workers import PendingResult

with require_extra("tune"):
    import optuna

#: The number of trials before TPE starts. Optuna's default of 10 would be a third of a typical search.
STARTUP_TRIAL_COUNT = 5

#: `quality`, the validation NDCG, and `chosen`, the hyperparameters that the fit selected; or `error`.
TrialResult: TypeAlias = dict[str, Any]


class TrialSearch:
    """A seeded search. Repeated with the same calls, it proposes the same settings, and so resumes from `cache`."""

    def __init__(
        self,
        split: Split,
        model: Model,
        context: FitContext,
        space: TuningSpace | None = None,
        cache: TaskCache[TrialResult] | None = None,
        protocol: EvaluationProtocol | None = None,
    ) -> None:
        """The explicit settings of `model` stay fixed. `space` defaults to the model's `search_space`.

        Trials are evaluated on the test set of `protocol`, or without one on the validation set of `context`.
        """
        self.model, self.context, self.cache, self._protocol = model, context, cache, protocol
        #: What determines a trial's result, besides the model and its settings.
        self._conditions = {
            "split": split.name,
            "fingerprint": split.fingerprint,
            "negatives": context.validation and context.validation.negatives,
            "seed": context.seed,
            "versions": get_library_versions(),
        }
        space = model.get_tuning_space() if space is None else space
        self.space = {name: domain for name, domain in space.items() if name not in model.explicit_params}
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=STARTUP_TRIAL_COUNT, constant_liar=True, seed=context.seed % 2**32
        )
        with _silence_optuna():
            self._study = optuna.create_study(sampler=sampler, direction="maximize")
        evaluate_settings = partial(_evaluate_settings, type(model), context.for_worker(), protocol)
        self._submit = context.workers.create_submitter(evaluate_settings)
        self._fixed_settings = dict(model.explicit_params)
        #: `settings` and `quality` of each submitted trial. `quality` is None until it has succeeded.
        self.trials: list[dict[str, Any]] = []
        self.running = deque[tuple[optuna.Trial, dict[str, Any], PendingResult[TrialResult]]]()

    def submit_trial(self, proposal: Mapping[str, Any] | None = None) -> None:
        """Submit the next trial: first the model's defaults, then `proposal` or else the sampler's suggestion."""
        if len(self.trials) == 1 and self.running and getattr(self.model, "warm_start", False):
            self.collect_trial()  # It determines the warm start of the others.
        if self.trials and not proposal:
            trial = self._study.ask()
            settings = self._fixed_settings | self._suggest_settings(trial)
            if proposal := self._find_untried_point(trial):
                with _silence_optuna():
                    self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
        if proposal or not self.trials:
            settings = self._fixed_settings | dict(proposal or {})
            trial = self._ask_for_settings(settings)
        self.trials.append({"settings": settings, "quality": None})
        submit = partial(self._submit, settings)
        key = [self.model.name, self.model.model_dump() | settings, self._conditions]
        pending_result = self.cache.submit_once(key, submit) if self.cache else submit()
        self.running.append((trial, self.trials[-1], pending_result))

    def collect_trial(self) -> None:
        """Wait for the oldest running trial. One that diverges or exceeds the memory limit is pruned."""
        trial, record, pending_result = self.running.popleft()
        result = pending_result()
        if record is self.trials[0]:
            if "error" in result:
                raise KinrecError(result["error"])
            # Later trials reuse these, since searching the warm start's hyperparameters would dominate their time.
            self._fixed_settings |= {key: value for key, value in result["chosen"].items() if key.startswith("ials.")}
        record["quality"] = result.get("quality")
        record |= {"epochs": result["chosen"]["epochs"]} if "epochs" in result.get("chosen", ()) else {}
        with _silence_optuna():
            self._study.tell(trial, record["quality"], optuna.trial.TrialState.PRUNED if "error" in result else None)

    def build_record(self) -> dict[str, Any]:
        """Return the record of `Tuned`, once every trial has been collected."""
        best_trial = max(self.trials, key=lambda trial: trial["quality"] or 0)
        popular_ndcg = _evaluate_settings(Popular, self.context, self._protocol, {})["quality"]
        return {
            "model": self.model.name,
            **best_trial,
            "popular_quality": popular_ndcg,
            "beats_popular": best_trial["quality"] > popular_ndcg,
            **self._conditions,
            "space": {name: vars(d) if isinstance(d, SearchRange) else list(d) for name, d in self.space.items()},
            "trials": self.trials,
        }

    def _find_untried_point(self, trial: optuna.Trial) -> dict[str, Any] | None:
        """If the space is a finite grid and `trial` repeats a point, return the first point that no trial has."""
        choices = [domain for domain in self.space.values() if isinstance(domain, tuple)]
        tried_points = [other.params for other in self._study.get_trials(deepcopy=False) if other.number < trial.number]
        if len(choices) < len(self.space) or trial.params not in tried_points:
            return None
        points = (dict(zip(self.space, values, strict=True)) for values in product(*choices))
        return next((point for point in points if point not in tried_points), None)

    def _ask_for_settings(self, settings: dict[str, Any]) -> optuna.Trial:
        """Return a trial with those values of the model that lie in the space, so that the sampler learns from it."""
        model = type(self.model)(**settings).adapt_to_data(self.context.interactions)
        values = {name: getattr(model, name) for name in self.space}
        known = {name: value for name, value in values.items() if _contains_value(self.space[name], value)}
        self._study.enqueue_trial(known)
        trial = self._study.ask()
        self._suggest_settings(trial, tuple(known))
        return trial

    def _suggest_settings(self, trial: optuna.Trial, names: tuple[str, ...] | None = None) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for name in self.space if names is None else names:
            if isinstance(domain := self.space[name], SearchRange):
                settings[name] = float(f"{trial.suggest_float(name, domain.low, domain.high, log=domain.low > 0):.3g}")
            else:
                settings[name] = trial.suggest_categorical(name, domain)
        return settings


def create_search_context(split: Split, context: FitContext, negatives: int | None = None) -> FitContext:
    """Return `context` for fits on the training set of `split` that select on its validation set.

    With `negatives`, validation ranks among that many sampled items instead of the full catalog.
    """
    if (validation := split.build_validation_set(context.threads)) is None:
        raise KinrecError(f"tune needs a validation set of at least {MIN_VALIDATION_USERS} users.")
    return replace(context, interactions=validation.train, explicit_validation=replace(validation, negatives=negatives))


def open_trial_cache(directory: Path) -> TaskCache[TrialResult]:
    return TaskCache(directory, ".json", _read_trial, lambda path, result: write_text(path, json.dumps(result)))


def _read_trial(path: Path) -> TrialResult | None:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError):
        return None


def _evaluate_settings(
    model_class: type[Model], context: FitContext, protocol: EvaluationProtocol | None, settings: dict[str, Any]
) -> TrialResult:
    try:
        model = model_class(**settings)
        return _evaluate_task(model, context, protocol) if protocol else _evaluate_holdout(model, context)
    except KinrecError as error:
        return {"error": str(error)}


def _evaluate_holdout(model: Model, context: FitContext) -> TrialResult:
    assert context.validation
    result = model.adapt_to_data(context.interactions).fit(context)
    return {"quality": context.validation.evaluate_ndcg(result.scorer), "chosen": result.best_params}


def _evaluate_task(model: Model, context: FitContext, protocol: EvaluationProtocol) -> TrialResult:
    """Fit and query `model` as `compare` does."""
    result = BuiltinModelAdapter(model).fit(protocol, context)
    lists = protocol.rank_scores(result.compute_scores())
    metrics = (Evaluator(protocol, domain).compute_metrics(lists, [protocol.k]) for domain in protocol.users)
    ndcg = np.concatenate([domain_metrics.values["ndcg", protocol.k] for domain_metrics in metrics])
    return {"quality": float(ndcg.mean()), "chosen": result.best_params}


def _contains_value(domain: SearchRange | tuple[Any, ...], value: Any) -> bool:
    if isinstance(domain, SearchRange):
        return value is not None and domain.low <= value <= domain.high
    return value in domain


@contextmanager
def _silence_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.CRITICAL)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
