"""The `kinrec compare` command."""

import pkgutil
import re
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import kinrec
from kinrec.cli.options import (
    Cluster,
    Device,
    Links,
    LoadGroup,
    Tables,
    Threads,
    find_paths,
    list_input_paths,
    parse_table,
    split_name,
)
from kinrec.cli.splitting import SplitGroup, Task, ValidationTables, split_tables
from kinrec.cli.terminal import escape_control_codes, print_message, print_text_table
from kinrec.utils.errors import KinrecError, MissingExtraError
from kinrec.utils.files import check_writable, make_directory

RESULT_FILES = ("results.json", "metrics.csv", "tables.tex", "report.html")
ABLATION_FILE = "sources.csv"


def compare(
    *,
    tables: Tables,
    links: Links = None,
    model: Annotated[
        list[str] | None,
        Option(
            "--model",
            "--models",
            metavar="MODEL",
            help="Repeat for several: names such as bpr,ials; 'daso preset=paper'; a .json file from `kinrec tune`; "
            "or your own MODULE:CLASS.  [default: popular, auto, ials, and daso and cal where they apply]  "
            "A time split adds trending.",
        ),
    ] = None,
    lists: Annotated[list[str] | None, Option(metavar="[NAME=]FILE", help="Precomputed recommendations.")] = None,
    split_options: SplitGroup,
    task: Task = None,
    valid: ValidationTables = None,
    test: Annotated[list[str] | None, Option(metavar="TABLE", help="A predefined test set.")] = None,
    negatives: Annotated[
        int | None, Option(metavar="N", help="Rank among N sampled items.  [default: the full catalog]")
    ] = None,
    k: Annotated[
        list[int] | None, Option("-k", "--k", metavar="N", help="A metric cutoff.  [default: 10 and 20]")
    ] = None,
    seeds: Annotated[int, Option(metavar="N", help="Fit each model with N seeds.")] = 1,
    sources: Annotated[
        bool, Option("--sources", help="Run ablations: also fit without the links, and without each domain.")
    ] = False,
    max_users: Annotated[int | None, Option(metavar="N", help="Evaluate a fixed sample of N users.")] = None,
    refit: Annotated[bool, Option(help="Train the final models on the validation set too.")] = True,
    out: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="The output directory. An interrupted run resumes from it.")
    ] = None,
    save_split: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Write the split to this directory, and exit.")
    ] = None,
    load_options: LoadGroup,
    device: Device = "auto",
    threads: Threads = None,
    cluster: Cluster = None,
) -> None:
    """Compare models on a held-out test set.

    Example: kinrec compare orders.csv --horizon 14d --windows 3 --model auto,ials --out results
    """
    from kinrec.evaluation.compare import DEFAULT_CUTOFFS
    from kinrec.evaluation.model_selection import create_adapters
    from kinrec.evaluation.protocol import EvaluationProtocol

    models = _parse_models(model or [], lists or [])
    create_adapters(models)  # Report an invalid model before the tables are read.
    split = split_tables(tables, valid, test, links, load_options, split_options, task)
    if save_split:
        EvaluationProtocol(split, 1, negatives, max_users).save(save_split)
        print_message(f"Wrote {split!r} to {save_split}.")
        return
    if out and out.is_dir():
        input_paths = [*list_input_paths(tables, valid, test, lists, model, links=links), *find_paths(load_options)]
        for name in *RESULT_FILES, ABLATION_FILE:
            check_writable(out / name, input_paths)
    comparison = kinrec.compare(
        split, models or None, negatives=negatives, k=k or DEFAULT_CUTOFFS, seeds=seeds, sources=sources,
        max_users=max_users, refit=refit, folder=out, device=device, threads=threads, cluster=cluster,
    )  # fmt: skip
    _print_results(comparison)
    if out:
        _write_results(comparison, make_directory(out))


def print_verdict(comparison: "kinrec.Comparison") -> None:
    fields = (f"{title}: {text}" for title, text in comparison.protocol_fields.items())
    print(escape_control_codes("\n".join([*comparison.verdict_sentences, "", *fields])))


def _print_results(comparison: "kinrec.Comparison") -> None:
    from kinrec.evaluation.results import LEGEND

    print_verdict(comparison)
    for table in comparison.build_tables():
        print_text_table(table)
    print(escape_control_codes("\n".join(["", LEGEND, *comparison.notes])))


def _write_results(comparison: "kinrec.Comparison", output_directory: Path) -> None:
    from kinrec.data.output import write_table

    write_table([comparison.sources], output_directory / ABLATION_FILE)
    for path in (output_directory / name for name in RESULT_FILES):
        try:
            comparison.save(path)
            print_message(f"Wrote {path}.")
        except MissingExtraError as error:
            print_message(f"Did not write {path}. {error}")


def _parse_models(model_arguments: list[str], list_arguments: list[str]) -> dict[str, Any]:
    """Return the models of --model and the precomputed recommendations of --lists, by label."""
    specs = [
        spec.strip()
        for argument in model_arguments
        for spec in ([argument] if argument.endswith(".json") else argument.split(","))
    ]
    models: list[tuple[str, Any]] = [
        (spec, _import_model(spec) if re.fullmatch(r"[\w.]+:\w+", spec) else spec) for spec in specs
    ]
    for name, text in map(split_name, list_arguments):
        table = parse_table(text)
        models.append((name or (table.name if isinstance(table, Path) else str(table)), table))
    labels = [label for label, _ in models]
    if duplicates := [label for label in labels if labels.count(label) > 1]:
        raise KinrecError(f"Two models have the label {duplicates[0]!r}.")
    return dict(models)


def _import_model(name: str) -> Any:
    """Resolve MODULE:NAME, also in the working directory, and instantiate the result if it is callable."""
    sys.path.append(str(Path.cwd()))
    try:
        model = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise KinrecError(f"Cannot import {name}: {error}.") from error
    return model() if callable(model) else model
