"""The `kinrec tune` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import kinrec
from kinrec.cli.options import (
    Cluster,
    Device,
    Links,
    LoadGroup,
    Settings,
    Tables,
    Threads,
    find_paths,
    list_input_paths,
    parse_key_values,
)
from kinrec.cli.splitting import SplitGroup, Task, ValidationTables, split_tables
from kinrec.cli.terminal import print_message, print_table
from kinrec.utils.errors import KinrecError
from kinrec.utils.files import check_writable


def tune(
    *,
    tables: Tables,
    model: Annotated[str, Option(metavar="NAME", help="See `kinrec models`.")],
    out: Annotated[Path, Option(metavar="FILE.json", help="The output file, for --model of fit and compare.")],
    links: Links = None,
    trials: Annotated[
        int | None, Option(metavar="N", help="The maximum number of trials.  [default: 30, without --seconds]")
    ] = None,
    seconds: Annotated[float | None, Option(metavar="N", help="The time budget. No trial starts after it.")] = None,
    settings: Settings = None,
    split_options: SplitGroup,
    task: Task = None,
    valid: ValidationTables = None,
    seed: Annotated[int, Option(metavar="N", help="The seed of the sampler and of each fit.")] = 0,
    load_options: LoadGroup,
    device: Device = "auto",
    threads: Threads = None,
    cluster: Cluster = None,
    cache: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Keeps finished trials, from which the same search resumes.")
    ] = None,
) -> None:
    """Search a model's hyperparameters on a validation set.

    It splits the tables as `compare` does, and never reads the test set.

    Example: kinrec tune orders.csv --model bpr --seconds 300 --out bpr.json
    """
    from kinrec.models import parse_model
    from kinrec.training.validation import VALIDATION_K

    initial_model = parse_model(model, parse_key_values(settings, "--set KEY=VALUE"))
    initial_model.check_dependencies()
    if out.suffix != ".json":
        raise KinrecError(f"--out must end in .json, by which --model distinguishes it from a model name, got {out}.")
    check_writable(out, [*list_input_paths(tables, valid, links=links), *find_paths(load_options)])
    split = split_tables(tables, valid, None, links, load_options, split_options, task)
    tuned = kinrec.tune(
        split,
        initial_model,
        trials=trials,
        seconds=seconds,
        seed=seed,
        device=device,
        threads=threads,
        cluster=cluster,
        cache=cache,
    )
    tuned.save(out)
    record = tuned.record
    print_table(("setting", "value"), [(key, str(value)) for key, value in record["settings"].items()])
    print_message(
        f"Validation NDCG@{VALIDATION_K}: {record['quality']:.4f} for the best of {len(record['trials'])} trials, "
        f"{record['trials'][0]['quality']:.4f} for the defaults, and {record['popular_quality']:.4f} for popular. "
        f"Split: {split.name}. Saved {out}."
    )
