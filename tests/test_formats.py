"""Workbooks, archives, Parquet directories, MATLAB files and Python objects."""

import bz2
import gzip
import lzma
import os
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from zipfile import ZipFile

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from scipy.io import savemat
from synthetic_data import build_table, get_events
from table_reading import read_input
from xlsxwriter import Workbook

import kinrec
from kinrec import KinrecError

ROWS = [("007", "café", 2.0), ("7", "NA", 1.5), ("é", "1e5", 1.0)]
FRAME = build_table(ROWS, ("user", "item", "weight"))
CSV = FRAME.write_csv().encode()


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_workbook(**sheets):
    with Workbook("shop.xlsx", {"default_date_format": "dd/mm/yyyy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 1, row)
    return "shop.xlsx"


def write_archive(**members):
    with ZipFile("shop.zip", "w") as file:
        for name, content in members.items():
            file.writestr(name, content)
    return "shop.zip"


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("rows[1].parquet", FRAME.write_parquet),
        ("rows.jsonl", FRAME.write_ndjson),
        ("rows.json", FRAME.write_json),
        ("rows.feather", FRAME.write_ipc),
        ("rows.XLSX", FRAME.write_excel),
        ("rows.csv.gz", lambda file: file.write(gzip.compress(CSV))),
        ("rows.bz2", lambda file: file.write(bz2.compress(CSV))),
        ("rows.csv.xz", lambda file: file.write(lzma.compress(CSV))),
        ("rows.json.gz", lambda file: file.write(gzip.compress(FRAME.write_ndjson().encode()))),
    ],
)
def test_file_formats_give_the_same_rows_and_truncated_files_are_refused(name, write):
    with Path(name).open("wb") as file:
        write(file)
    assert get_events(kinrec.load(name)) == ROWS
    os.truncate(name, Path(name).stat().st_size - 9)
    with pytest.raises(KinrecError, match="rows"):
        kinrec.load(name)


@pytest.mark.parametrize(
    "table_input",
    [
        FRAME.lazy(),
        FRAME.to_dicts(),
        FRAME.to_dict(as_series=False),
        list(FRAME.to_pandas().itertuples(index=False)),
        FRAME.to_pandas(),
        FRAME.to_pandas().set_index("user"),
        FRAME.to_pandas().astype({"user": "category", "item": object}),
        FRAME.to_arrow(),
        FRAME.to_arrow().to_batches()[0],
        nx.DiGraph([(user, item, {"weight": weight}) for user, item, weight in ROWS]),
    ],
)
def test_python_objects_give_the_same_rows(table_input):
    assert get_events(kinrec.load(table_input)) == ROWS


@pytest.mark.parametrize(
    "table_input",
    [
        pd.DataFrame([(1, 20), (2, 10)]),
        [(1, 20), (2, 10)],
        pl.read_csv(b"1,20\n2,10\n", has_header=False),
        pd.DataFrame({"user": pd.Series([1, 2], dtype=object), "item": pd.Categorical([20, 10])}),
        pd.DataFrame({"user": [1, 2, None], "item": pd.array([20, 10, 10], dtype="Int16")}),
        pa.table({"user": [Decimal(1), Decimal(2)], "item": pa.array([20, 10], pa.uint8())}),
        *(
            matrix_type(sparse.coo_array(([1, 1, 0], ([1, 2, 2], [20, 10, 5]))))
            for matrix_type in (sparse.csr_matrix, sparse.dok_array)
        ),
        nx.DiGraph([(1, 20), (2, 10)]),
    ],
)
def test_integer_ids_stay_integers(table_input):
    assert kinrec.fit(kinrec.load(table_input), "popular").recommend().select("user", "item").rows() == [
        (1, 10),
        (2, 20),
    ]


def test_links_are_read_from_a_graph_or_a_matrix():
    rows = build_table([(0, "x"), (1, "x")])
    assert kinrec.load(rows, nx.DiGraph([(0, 1)])).get_link_frame().rows() == [(0, 1)]
    assert kinrec.load(rows, nx.Graph([(0, 1)])).get_link_frame().rows() == [(0, 1), (1, 0)]
    assert kinrec.load(rows, sparse.csr_array([[0, -1], [True, 0]])).get_link_frame().rows() == [(1, 0)]


def test_undirected_interaction_graph_requires_the_bipartite_attribute():
    graph = nx.Graph([("x", "a"), ("b", "x")])
    with pytest.raises(KinrecError, match="bipartite=0"):
        kinrec.load(graph)
    nx.set_node_attributes(graph, {"a": 0, "b": 0, "x": 1}, "bipartite")
    assert get_events(kinrec.load(graph)) == [("a", "x", 1), ("b", "x", 1)]


def test_arrow_column_is_an_id_list():
    model = kinrec.fit(kinrec.load(FRAME), "popular")
    for users in pa.chunked_array([["7"], ["é"]]), pa.array(["7", "é"]), pa.table({"user": ["7", "é"]}):
        assert model.recommend(users, k=1)["user"].to_list() == ["7", "é"]


def test_workbook_sheet_is_selected_by_its_header():
    orders = [["Orders"], [], ["User", "Item", "Date"], [7, "007", datetime(1970, 1, 2)], [], [12345678901234, 1.5]]
    path = write_workbook(
        Notes=[["Exported today"]], Orders=orders, Follows=[["follower", "followee"], [7, 8]], Empty=[]
    )
    data = kinrec.load(path, links=path)
    assert data.to_frame().select("user", "item", "timestamp").rows() == [
        ("12345678901234", "1.5", None),
        ("7", "007", 86400),
    ]
    assert data.get_link_frame().rows() == [("7", "8")]
    assert data.notes["other tables beside shop.xlsx/Orders, not read as this one"] == 2


def test_workbook_sheet_is_selected_by_path():
    path = write_workbook(May=[["user", "item"], ["a", "x"]], June=[[], ["user", "item", "qty"], ["b", "y", "few"]])
    with pytest.raises(KinrecError, match=r"several tables: 'May', 'June'. Name one, as in shop\.xlsx/May"):
        kinrec.load(path)
    assert get_events(kinrec.load(f"{path}/May")) == [("a", "x", 1)]
    with pytest.raises(KinrecError, match=r"shop\.xlsx/June, row 3, column 'qty'"):
        kinrec.load(f"{path}/June")
    with pytest.raises(KinrecError, match="Did you mean 'June'"):
        kinrec.load(f"{path}/Juni")


def test_archive_member_is_the_only_one_or_selected_by_path():
    assert get_events(kinrec.load(write_archive(**{"shop/a.csv": CSV, "__MACOSX/shop/._a.csv": b"\0"}))) == ROWS
    path = write_archive(**{"shop/a.dat": "1::2", "shop/b.dat": "3::4"})
    assert get_events(kinrec.load(f"{path}/shop/b.dat")) == [("3", "4", 1)]
    with pytest.raises(KinrecError, match="several tables"):
        kinrec.load(path)


@pytest.mark.parametrize("path", ["shop", "shop/**/*.parquet", "shop/*"])
def test_directory_or_pattern_is_one_table_with_partition_columns(path):
    rows = build_table([(1, 1, "books"), (2, 1, "old films"), (2, 2, "books")], ("user", "item", "domain"))
    rows.write_parquet("shop", partition_by="domain")
    for file in Path("shop").rglob("*.parquet"):
        pl.read_parquet(file, hive_partitioning=False).drop("domain", strict=False).write_parquet(file)
    Path("shop/_SUCCESS").touch()
    assert sorted(kinrec.load(path).to_frame().select(rows.columns).rows()) == sorted(rows.rows())


def test_files_of_a_directory_may_differ_in_types_but_not_in_roles():
    Path("shop").mkdir()
    pl.DataFrame({"user": [7], "item": ["x"], "qty": [1]}).write_parquet("shop/a.parquet")
    pl.DataFrame({"item": ["y"], "user": ["007"], "qty": ["2"]}).write_parquet("shop/b.parquet")
    assert get_events(kinrec.load("shop")) == [("007", "y", 2), ("7", "x", 1)]
    pl.DataFrame({"user": [7, 8], "item": "x", "qty": ["1", "few"]}).write_parquet("shop/c.parquet")
    with pytest.raises(KinrecError, match=r"shop/c\.parquet, row 2, column 'qty'"):
        kinrec.load("shop")
    pl.DataFrame({"user": [7], "item": ["x"]}).write_parquet("shop/c.parquet")
    with pytest.raises(KinrecError, match="only one has a weight column"):
        kinrec.load("shop")


@pytest.mark.parametrize(("path", "message"), [(".", "no Parquet file"), ("*.csv", "No such file"), ("", "empty")])
def test_path_without_tables_is_refused(path, message):
    with pytest.raises(KinrecError, match=message):
        kinrec.load(path)


@pytest.mark.parametrize(
    "matrix", [[[1, 10, 28, 5, 3, 1000], [2, 20, 28, 1, 3, 2000]], [[1, 10, 5, 1000], [2, 20, 1, 2000]]]
)
def test_matlab_matrix_has_the_default_or_the_ciao_column_order(matrix):
    savemat("rating.mat", {"rating": np.array(matrix, float)})
    rows = read_input("rating.mat").rows["user", "item", "rating", "timestamp"].rows()
    assert rows == [(1, 10, 5, 1000), (2, 20, 1, 2000)]


def test_numeric_workbook_cells_keep_their_value_and_rounded_ids_are_refused():
    long_id = 1234567890123456789
    rows = [["user", "item", "qty", "timestamp"], [str(long_id), "x", 1.125, 1706659200 * 10**6]]
    table = read_input(write_workbook(Orders=rows), decimal="comma")
    assert table.rows["user", "weight", "timestamp"].rows() == [(str(long_id), 1.125, 1706659200)]
    with pytest.raises(KinrecError, match=r"row 3, column 'user'.*was rounded"):
        read_input(write_workbook(Orders=[*rows, [long_id, "x"]]))


@pytest.mark.parametrize("path", ["lake", "lake/**/*.parquet", "lake/day=1", "lake/day=1/a.parquet"])
@pytest.mark.parametrize(
    ("marker", "name"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("_temporary/0/a.parquet", "Spark"),
    ],
)
def test_table_with_superseded_files_is_refused_by_name(path, marker, name):
    for file in (Path("lake", marker), Path("lake/day=1/a.parquet")):
        file.parent.mkdir(parents=True)
        FRAME.write_parquet(file)
    with pytest.raises(KinrecError, match=name):
        read_input(path)
