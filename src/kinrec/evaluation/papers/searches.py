"""The recorded searches that choose, on validation data, the settings that a paper leaves open."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kinrec.evaluation.runs import Runner
from kinrec.evaluation.split import Split
from kinrec.models import Model, parse_model, read_settings
from kinrec.training.context import FitContext
from kinrec.training.search import TuningSpace
from kinrec.utils.files import make_directory, write_text

#: The records that ship with kinrec, as PAPER/DATASET/MODEL.json. An output directory's `searches` take precedence.
PACKAGED_RECORDS = Path(__file__).with_name("search_records")
#: This many trials of a search are proposed together, so that its result is the same with any number of processes.
TRIALS_PER_ROUND = 4
#: A search does not apply to a model that differs in one of these settings.
VARIANT_SETTINGS = ("preset", "warm_start")


@dataclass(frozen=True)
class PaperSearches:
    paper_name: str
    #: By model specification, the space to search. None is the model's `search_space`.
    spaces: Mapping[str, TuningSpace | None]
    #: By dataset, another whose best settings are its second trial, and apply as they are if it has no search.
    fallbacks: Mapping[str, str]
    #: The paper's number of sampled negatives, which validation uses too.
    negatives: int | None
    output_directory: Path

    def run_searches(
        self,
        splits: Mapping[str, Split],
        specs: Sequence[str],
        trial_count: int,
        runner: Runner,
        create_model: Callable[[Split, str], Model],
    ) -> list[Path]:
        """Run `trial_count` trials for each of `specs` on each of `splits`, and return the paths of the records."""
        from kinrec.evaluation.trials import TrialSearch, create_search_context, open_trial_cache

        cache, searches, proposals = open_trial_cache(self.output_directory / "trials"), {}, {}
        for dataset_name, split in splits.items():
            context = FitContext(split.dataset.interactions, 0, runner.threads, runner.device, workers=runner.workers)
            context = create_search_context(split, context, self.negatives)
            for spec in specs:
                path = self.output_directory / "searches" / self._get_record_path(dataset_name, spec)
                searches[path] = TrialSearch(split, create_model(split, spec), context, self.spaces[spec], cache)
                record = self.find_record(self.fallbacks.get(dataset_name), spec) or {"settings": {}}
                proposals[path] = {
                    key: value for key, value in record["settings"].items() if key in searches[path].space
                }
        round_starts = range(0, trial_count, TRIALS_PER_ROUND)
        for round_start in runner.progress(round_starts, "Searching", len(round_starts)):
            for path, search in searches.items():
                while len(search.trials) < min(round_start + TRIALS_PER_ROUND, trial_count):
                    search.submit_trial(proposals[path] if len(search.trials) == 1 else None)
            for path, search in searches.items():
                while search.running:
                    search.collect_trial()
                write_text(make_directory(path.parent) / path.name, _format_record(search.build_record()))
        return list(searches)

    def find_record(self, dataset_name: str | None, spec: str) -> dict[str, Any] | None:
        """Return the record of the most specific search that `spec` extends, of the dataset or else its fallback."""
        extended_specs = (searched for searched in self.spaces if _extends_spec(spec, searched))
        if (searched_spec := max(extended_specs, key=len, default=None)) is None:
            return None
        dataset_names = filter(None, [dataset_name, self.fallbacks.get(dataset_name or "")])
        directories = self.output_directory / "searches", PACKAGED_RECORDS
        paths = (root / self._get_record_path(name, searched_spec) for name in dataset_names for root in directories)
        return next((read_settings(path) for path in paths if path.exists()), None)

    def _get_record_path(self, dataset_name: str, spec: str) -> Path:
        return Path(self.paper_name, dataset_name, re.sub(r"[^\w+.]+", "-", spec) + ".json")


def _extends_spec(spec: str, searched_spec: str) -> bool:
    model, searched_model = parse_model(spec), parse_model(searched_spec)
    is_same_variant = all(getattr(model, key, None) == getattr(searched_model, key, None) for key in VARIANT_SETTINGS)
    return is_same_variant and set(searched_spec.split()) <= set(spec.split())


def _format_record(record: dict[str, Any]) -> str:
    """Return JSON with one line for each field and each trial."""
    trials = ",\n  ".join(map(json.dumps, record["trials"]))
    fields = "".join(f" {json.dumps(key)}: {json.dumps(value)},\n" for key, value in record.items() if key != "trials")
    return f'{{\n{fields} "trials": [\n  {trials}\n ]\n}}\n'
