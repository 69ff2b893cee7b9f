"""The `kinrec reproduce` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import kinrec
from kinrec.cli.options import Cluster, Device, Threads
from kinrec.cli.terminal import escape_control_codes, print_message


def reproduce(
    paper: Annotated[Literal["daso", "cal"], Argument(help="The paper whose experiments to run.")],
    data: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Holds one subdirectory per dataset.  [default: download them]")
    ] = None,
    out: Annotated[
        Path, Option(metavar="DIRECTORY", help="The output directory. An interrupted run resumes from it.")
    ] = Path("reproduction"),
    only: Annotated[
        list[str] | None, Option(metavar="EXPERIMENT", help="Such as table-2 or figure-4. Repeat for several.")
    ] = None,
    datasets: Annotated[
        list[str] | None, Option("--dataset", metavar="NAME", help="Such as lastfm. Repeat for several.")
    ] = None,
    seeds: Annotated[int, Option(metavar="N", help="The number of seeds where a comparison could be close.")] = 3,
    trials: Annotated[
        int | None, Option(metavar="N", help="Instead, search each model's settings with N trials on validation data.")
    ] = None,
    models: Annotated[
        list[str] | None,
        Option("--model", metavar="NAME", help="With --trials, search only this. Can be repeated."),
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Run a smoke test on a few users and epochs.")] = False,
    device: Device = "auto",
    threads: Threads = None,
    cluster: Cluster = None,
) -> None:
    """Reproduce a paper's tables and figures, and test its claims.

    A full run takes hours, and resumes after an interruption. Several processes with one --out share the work.

    Example: kinrec reproduce cal --quick
    """
    path = kinrec.reproduce(
        paper,
        data,
        out,
        only=only,
        datasets=datasets,
        seeds=seeds,
        trials=trials,
        models=models,
        quick=quick,
        device=device,
        threads=threads,
        cluster=cluster,
    )
    print(escape_control_codes(path.read_text("utf-8")))
    print_message(
        f"Wrote {path}, " + (f"and the records in {out / 'searches'}." if trials else "its plots and its JSON.")
    )
