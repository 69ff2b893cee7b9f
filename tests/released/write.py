"""Save models of generated tables in the current format, each with a Parquet file of its query results,
and a served model with its event store.

Run `python tests/released/write.py` once for each new format, or with fixture names to add only those. It never
overwrites a file.
"""

import logging
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import kinrec

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))

from released import live, queries

CLUSTER_COUNT = 8
#: By domain. The item graphs of timed events grow with the square of these. A single table has more items than
#: `auto` has candidates.
ITEM_COUNTS, SINGLE_TABLE_ITEM_COUNT = (100, 50), 400
#: Per fixture: the model and settings, and the arguments of `generate_dataset`. They cover every scorer and fold-in.
FIXTURES = {
    "auto-event-log": ("auto factors=8 folds=3 max_trees=20", {"user_count": 400, "event_log": True}),
    "auto-high-effort": ("auto effort=high factors=4 folds=1 max_trees=5", {"user_count": 400}),
    "auto-single-table": ("auto factors=8 folds=2 max_trees=10", {"user_count": 500, "single_table": True}),
    "ials-integer-ids": ("ials factors=8", {"integer_ids": True}),
    "ials-updated": ("ials factors=8", {"undirected": True}),
    "knn-timed": ("knn similar_items=20", {}),
    "daso-links": ("daso dim=8 epochs=1", {}),
    "cal-domains": ("cal dim=8 epochs=1", {}),
    "popular-counts": ("popular", {}),
    "trending-counts": ("trending", {}),
    "bpr-factors": ("bpr dim=8 epochs=3", {}),
    "cdae-autoencoder": ("cdae dim=8 epochs=3", {}),
    "mlp-network": ("mlp dim=8 epochs=2", {}),
}
LIVE_FIXTURE = "live"
MAX_SEEDS = 10
SESSION_SECONDS = 3_000_000


def get_current_format():
    rows = pl.DataFrame({"user": ["a", "a", "b"], "item": ["x", "y", "x"]})
    return kinrec.fit(kinrec.load(rows), "popular", progress=False).info()["format"]


def generate_dataset(seed, user_count=160, integer_ids=False, single_table=False, undirected=False, event_log=False):
    """Users prefer one cluster of items and follow users of that cluster. Low item numbers are the most popular."""
    rng, rows, links = np.random.default_rng(seed), [], []
    for user in range(user_count):
        group = min(user // queries.GROUP_SIZE * queries.GROUP_SIZE, queries.REGULAR)
        domain_indexes = {queries.LINKS_ONLY: (), queries.FILMS_ONLY: (1,), queries.BOOKS_ONLY: (0,)}.get(group, (0, 1))
        for index in domain_indexes:
            items = np.arange(SINGLE_TABLE_ITEM_COUNT if single_table else ITEM_COUNTS[index])
            # Some users start late in a domain, so that a split by time has cold users.
            start = rng.uniform(0.8, 1) if rng.random() < 0.25 else 0
            for time in rng.uniform(start, 1, 2 + rng.geometric(0.14)):
                # The preferred cluster shifts by one halfway through, so that recency is informative.
                is_preferred = items % CLUSTER_COUNT == (user + (time > 0.5)) % CLUSTER_COUNT
                odds = np.where(is_preferred, 25, 1) / (items + 20)
                timestamp = queries.END_TIME - int((1 - time) * 3e7)
                rating = 1 if rng.random() < 0.06 else int(rng.integers(3, 6))
                item = rng.choice(items, p=odds / odds.sum())
                rows.append((user, queries.DOMAINS[index], item, int(rng.geometric(0.5)), rating, timestamp))
        if group != queries.WITHOUT_LINKS:
            users = np.arange(user_count)
            odds = np.where(users % CLUSTER_COUNT == user % CLUSTER_COUNT, 30.0, 1.0) * rng.random(user_count)
            odds[queries.WITHOUT_LINKS : queries.REGULAR] = 0
            for target in rng.choice(users, rng.integers(2, 7), p=odds / odds.sum()):
                links += [(user, target), (target, user)] if rng.random() < 0.3 else [(user, target)]

    def build_table(records, columns, prefixes):
        table = pl.DataFrame(dict(zip(columns, map(np.array, zip(*records, strict=True)), strict=True)))
        ids = (pl.Series(name, queries.format_ids(prefix, table[name], integer_ids)) for name, prefix in prefixes)
        return table.with_columns(ids)

    columns = "user", "domain", "item", "weight", "rating", "timestamp"
    table = build_table(rows, columns, [("user", "u"), ("item", "i")])
    if single_table:
        return kinrec.load(table.filter(domain="books").select("user", "item").unique(maintain_order=True))
    link_table = build_table(links, ("source", "target"), [("source", "u"), ("target", "u")])
    if not event_log:
        return kinrec.load(table, link_table, min_rating=3, undirected=undirected)
    session = pl.struct("user", pl.col("timestamp") // SESSION_SECONDS).rank("dense")
    event = pl.when(pl.col("weight") > 2).then(pl.lit("purchase")).otherwise(pl.lit("view"))
    table = pl.concat([table, table.gather_every(7).with_columns(pl.col("timestamp") - 60)])  # Repeats.
    users = pl.DataFrame({"user": f"u{user}", "segment": f"s{user % CLUSTER_COUNT}"} for user in range(user_count))
    table = table.with_columns(session=session, event=event)
    return kinrec.load(table, link_table, min_rating=3, items=generate_items(), user_features=users)


def generate_items():
    """Attributes of every kind. `queries.NEW_ITEMS` have no event."""
    return pl.DataFrame(
        {
            "domain": domain,
            "item": f"i{item}",
            "title": f"Volume {item % 5} of theme{item % CLUSTER_COUNT}, edition {item}",
            "category": f"c{item % CLUSTER_COUNT}",
            "tags": [f"t{item % 3}", f"t{3 + item % 4}"],
            "vector": [float(item % CLUSTER_COUNT == cluster) for cluster in range(CLUSTER_COUNT)],
            "price": 5.0 + item % 30,
            "in_stock": item % 9 > 0,
            "published": queries.END_TIME - 31_000_000 - 1000 * item,
        }
        for domain, item_count in zip(queries.DOMAINS, ITEM_COUNTS, strict=True)
        for item in [*range(item_count), *queries.NEW_ITEMS]
    )


def has_required_parts(name, model):
    """Whether the fit kept the optional parts that the fixture `name` exists to cover."""
    info = model.info()
    notes = " ".join(info["notes"])
    if name == "auto-event-log":
        return bool(re.search(r"\b[1-9]\d* trees", notes)) and "sessions:" in notes
    if name == "auto-high-effort":
        return any(entry["name"] in ("daso", "cal") and entry["gain"] > 0 for entry in info["contributions"])
    return True


def fit_fixture(name):
    settings, options = FIXTURES[name]
    for seed in range(MAX_SEEDS):
        model = kinrec.fit(generate_dataset(seed, **options), settings, threads=1, progress=False)
        if has_required_parts(name, model):
            break
    else:
        sys.exit(f"No seed below MAX_SEEDS={MAX_SEEDS} gives the parts that {name} requires.")
    if name == "auto-event-log":
        return model.update(forget=["u150"], forget_item=[{"item": "i99", "domain": "books"}])
    if name.endswith("-updated"):
        rows = {"user": ["u8000", "u8000", "u81"], "item": ["i1", "i8000", "i8000"], "timestamp": queries.END_TIME}
        links = pl.DataFrame({"source": ["u8000"], "target": ["u82"]})
        return model.update({"books": pl.DataFrame(rows)}, links, forget=["u150"])
    return model


def record_results(model):
    """The results of every suite in one frame, with the columns `suite` and `query`."""
    frames = [
        frame.with_columns(suite=pl.lit(suite), query=pl.lit(query))
        for suite, run_suite in queries.SUITES.items()
        for query, frame in run_suite(queries.Queries(model)).items()
    ]
    return pl.concat(frames, how="diagonal_relaxed")


def write_fixtures(output_directory, names):
    paths = [output_directory / f"{name}{suffix}" for name in names for suffix in ("", ".kinrec", ".parquet")]
    if existing := [path.name for path in paths if path.exists()]:
        sys.exit(f"Refusing to overwrite {', '.join(existing)} in {output_directory}.")
    output_directory.mkdir(exist_ok=True)
    for name in names:
        if name == LIVE_FIXTURE:
            model = kinrec.fit(generate_dataset(0, 120, event_log=True), "ials factors=8", threads=1, progress=False)
            live.write_fixture(output_directory / name, model)
            print(f"Wrote {name}.", flush=True)
            continue
        with tempfile.TemporaryDirectory() as temporary_directory:
            fit_fixture(name).save(path := Path(temporary_directory, "model.kinrec"))
            results = record_results(kinrec.open(path))
            (output_directory / f"{name}.kinrec").write_bytes(path.read_bytes())
        results.write_parquet(output_directory / f"{name}.parquet", compression_level=19, statistics=False)
        print(f"Wrote {name}: {len(results):,} result rows.", flush=True)


if __name__ == "__main__":
    logging.getLogger("kinrec").setLevel(logging.ERROR)
    write_fixtures(
        Path(__file__).with_name(f"format-{get_current_format()}"), sys.argv[1:] or [*FIXTURES, LIVE_FIXTURE]
    )
