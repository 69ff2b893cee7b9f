"""The input files that every test of the released interface finds in its working directory."""

import numpy as np
import polars as pl
import pytest
from released.interface import IALS_SETTINGS, load_dataset

import kinrec


@pytest.fixture(scope="session")
def input_directory(tmp_path_factory):
    """Small tables and a model of them. The user `movies-only` has no books, and `links-only` has no rows."""
    directory, rng = tmp_path_factory.mktemp("interface"), np.random.default_rng(0)
    users = [f"u{number}" for number in range(60)]

    def generate_rows(prefix, row_users):
        pairs = [
            (user, f"{prefix}{2 * item + index % 2}")
            for index, user in enumerate(row_users)
            for item in rng.choice(15, 6, replace=False)
        ]
        times = 1_700_000_000 + rng.permutation(len(pairs))
        rows = pl.DataFrame(pairs, schema=["user", "item"], orient="row")
        return rows.with_columns(rating=4, weight=pl.int_range(pl.len()) % 3 + 1, timestamp=times)

    books = generate_rows("b", users)
    generate_rows("m", [*users, "movies-only"]).write_parquet(directory / "movies.parquet")
    links = [(user, users[(index + step) % len(users)]) for index, user in enumerate(users) for step in (2, 6)]
    items = [f"b{number}" for number in range(30)]
    index = pl.int_range(pl.len()) % 6
    tables = {
        "books": books,
        "train": books.filter(index > 1),
        "valid": books.filter(index == 1),
        "test": books.filter(index == 0),
        "follows": pl.DataFrame([*links, ("links-only", "u0")], schema=["source", "target"], orient="row"),
        "today": pl.DataFrame({"user": "newcomer", "item": ["b0", "b2"]}),
        "new-follows": pl.DataFrame({"source": ["newcomer"], "target": ["u0"]}),
        "titles": pl.DataFrame({"item": items, "title": [item.upper() for item in items]}),
        "users": pl.DataFrame({"user": users[:10]}),
        "blocked": pl.DataFrame({"user": ["u4"]}),
        "only": pl.DataFrame({"item": items[:20]}),
        "exclude": pl.DataFrame({"item": ["b4"]}),
        "lists": pl.DataFrame({"user": users, "item": "b1", "rank": 1}),
    }
    for name, table in tables.items():
        table.write_csv(directory / f"{name}.csv")
    asin = "B" + pl.col("item").str.slice(1).str.zfill(9)
    books.select("user", asin.alias("item"), "rating", "timestamp").write_csv(
        directory / "amazon.csv", include_header=False
    )
    kinrec.fit(load_dataset(directory), "ials", progress=False, **IALS_SETTINGS).save(directory / "shop.kinrec")
    return directory


@pytest.fixture(autouse=True)
def copy_inputs(input_directory, tmp_path, monkeypatch):
    for path in input_directory.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    monkeypatch.chdir(tmp_path)
