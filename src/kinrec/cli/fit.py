"""kinrec fit"""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

import kinrec
from kinrec.cli import options
from kinrec.cli.terminal import print_message
from kinrec.utils.files import check_writable


def fit(
    *,
    tables: options.Tables,
    out: Annotated[Path, Option(metavar="MODEL", help="The model file to write.")],
    links: options.Links = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="See `kinrec models`; or a .json from `kinrec tune`.  [default: auto]")
    ] = None,
    settings: options.Settings = None,
    load_options: options.LoadGroup,
    where: Annotated[
        str | None, Option(metavar="EXPRESSION", help="A standing rule that every listed item meets.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="On a CPU, the same seed gives the same model.")] = 0,
    device: options.Device = "auto",
    threads: options.Threads = None,
    cluster: options.Cluster = None,
    resume: Annotated[bool, Option("--resume", help="Continue a neural fit from MODEL.checkpoint.")] = False,
    tensorboard: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Write the learning curves there as TensorBoard logs.")
    ] = None,
    force: options.Force = False,
) -> None:
    """Fit a model to tables of interactions, and save it.

    Example: kinrec fit books=books.csv movies=movies.parquet --links follows.csv --out shop.kinrec
    """
    from kinrec.api.lineage import count_events
    from kinrec.api.saving import check_event_loss
    from kinrec.models import DEFAULT_MODEL, parse_model
    from kinrec.training.cluster import connect_workers

    start_time = time.perf_counter()
    config = parse_model(model or DEFAULT_MODEL, options.parse_key_values(settings, "--set KEY=VALUE"))
    config.check_dependencies()
    input_paths = options.list_input_paths(tables, [model] if model else None, links=links)
    check_writable(out, [*input_paths, *options.find_paths(load_options)])
    checkpoint = out.with_name(f"{out.name}.checkpoint")
    with connect_workers(cluster, threads):  # Both steps share one connection.
        data = kinrec.load(options.parse_tables(tables), links, cluster=cluster, **load_options)
        if not force:  # `save` checks again under the lock, but only after the training time has been spent.
            check_event_loss(out, data.users, count_events(data.interactions))
        recommender = kinrec.fit(
            data,
            config,
            where=where,
            seed=seed,
            device=device,
            threads=threads,
            checkpoint=checkpoint,
            resume=resume,
            cluster=cluster,
            tensorboard=tensorboard,
        )
    recommender.save(out, force=force)
    if config.uses_torch and not cluster:
        checkpoint.unlink(missing_ok=True)
    print_message(f"{data.summary()}\n{recommender.summary()}")
    print_message(f"Saved {out} after {time.perf_counter() - start_time:.1f} s.")
