"""Downloads come from a loopback server. The real files are served if KINREC_TEST_RAW names their directory."""

import gc
import gzip
import hashlib
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import polars as pl
import pytest
from scipy.io import savemat
from synthetic_data import build_table

import kinrec
from kinrec.data.sources import downloads
from kinrec.data.sources.k_core import filter_k_core
from kinrec.data.sources.public import PUBLIC_DATASETS


@pytest.fixture
def start_mirror(monkeypatch, tmp_path):
    """Return a function that serves a directory as the mirror, and returns the list of requested paths."""
    servers, requested_paths = [], []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requested_paths.append(self.path)

    def start_server(directory):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("KINREC_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("KINREC_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        return requested_paths

    yield start_server
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def synthetic_mirror(start_mirror, tmp_path, monkeypatch):
    """A tiny Epinions in the publisher's format."""
    (directory := tmp_path / "mirror" / "epinions").mkdir(parents=True)
    (directory / "catalog_epinion.txt").write_bytes(b"1 Games\r\n2 Cars & Motorsports\r\n")
    matrices = {"rating": [[2798, 1, 1, 5], [2800, 2, 2, 3]], "trustnetwork": np.uint16([[2798, 2799]])}
    with ZipFile(directory / "epinions.zip", "w") as archive:
        for name, matrix in matrices.items():
            savemat(tmp_path / "part.mat", {name: matrix})
            archive.write(tmp_path / "part.mat", f"epinions/{name}.mat")
    for path in directory.iterdir():
        monkeypatch.setitem(
            downloads.FILES, f"epinions/{path.name}", ("", hashlib.sha256(path.read_bytes()).hexdigest())
        )
    return start_mirror(directory.parent)


@pytest.fixture
def real_data(start_mirror):
    if not (directory := os.environ.get("KINREC_TEST_RAW")):
        pytest.skip("KINREC_TEST_RAW names no directory of the publishers' files")
    start_mirror(directory)
    return Path(directory)


def test_data_command_lists_terms_and_credit(run):
    status, out, _ = run("data")
    assert (status, out.count("Terms:"), out.count("Credit:")) == (0, 5, 5)
    assert "Non-commercial" in out


def test_fetch_corrects_ids_splits_by_category_and_downloads_once(run, synthetic_mirror):
    assert run("data", "fetch", "epinions", "--category", "CARS & motorsports", "--out", "cars")[0] == 0
    assert pl.read_parquet("cars/interactions.parquet").rows() == [(2800, 2, "cars & motorsports", 3)]
    assert pl.read_parquet("cars/links.parquet").rows() == [(2798, 2800)]
    assert "Tang" in Path("cars/SOURCE.txt").read_text()
    assert kinrec.fetch("epinions").interactions.columns == ["user", "item", "rating"]
    assert kinrec.fetch("epinions", categories=True).interactions["domain"].n_unique() == 2
    assert len(synthetic_mirror) == 2


def test_checksum_mismatch_is_refused_and_a_corrupt_cache_is_replaced(run, synthetic_mirror, tmp_path):
    kinrec.fetch("epinions")
    (tmp_path / "cache/epinions/epinions.zip").write_text("damaged")
    assert len(kinrec.fetch("epinions").links) == 1
    (tmp_path / "cache/epinions/epinions.zip").unlink()
    (tmp_path / "mirror/epinions/epinions.zip").write_text("changed")
    status, _, error = run("data", "fetch", "epinions", "--out", "new")
    assert (status, "SHA256" in error, Path("new").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("douban", "--out", "new"), "Cannot fetch"),
        (("movielens", "--out", "new"), "no public data set"),
        (("epinions", "--category", "game", "--out", "new"), "Did you mean 'games'"),
        (("epinions", "--out", "mirror"), "exists already"),
    ],
)
def test_fetch_error_names_the_cause(run, synthetic_mirror, arguments, message):
    status, _, error = run("data", "fetch", *arguments)
    assert status == 2
    assert message in error
    gc.collect()  # A connection that was left open warns now, and fails this test rather than a later one.


def test_default_urls_are_pinned_to_commits(monkeypatch):
    monkeypatch.delenv("KINREC_MIRROR", raising=False)
    assert all(len(downloads.get_url(name).split("/")[5]) == 40 for name in downloads.FILES)
    assert "Epinion%26Ciao" in downloads.get_url("ciao/rating_with_timestamp.mat")


REAL_SIZES = {
    "ciao": (282_650, 111_781),
    "epinions": (912_441, 355_503),
    "lastfm": (92_834, 25_434),
    "filmtrust": (35_494, 1_853),
    "douban": (96_041, 69_709),
}


@pytest.mark.parametrize("name", PUBLIC_DATASETS)
def test_real_files_pass_their_checksums_and_load(real_data, name):
    tables = kinrec.fetch(name)
    matrices = kinrec.load(tables.interactions.drop("rating", strict=False), tables.links).interactions
    assert tuple(matrix.nnz for matrix in matrices.relations) == REAL_SIZES[name]


@pytest.mark.parametrize(
    ("name", "tables", "links"),
    [
        ("ciao", "ciao/rating.mat", "ciao/trustnetwork.mat"),
        ("ciao", "ciao/rating_with_timestamp.mat", "ciao/trustnetwork.mat"),
        ("epinions", "epinions/epinions.zip", "epinions/epinions.zip"),
        ("lastfm", "lastfm/user_artists.dat", "lastfm/user_friends.dat"),
        ("filmtrust", "filmtrust/ratings.txt", "filmtrust/trust.txt"),
        ("douban", {"books": "douban/book_ratings.dat", "music": "douban/music_ratings.dat"}, None),
    ],
)
def test_real_files_load_as_published_and_only_epinions_trust_is_flagged(real_data, monkeypatch, name, tables, links):
    monkeypatch.chdir(real_data)
    data = kinrec.load(tables, links, columns={"rating": ""})
    assert tuple(matrix.nnz for matrix in data.interactions.relations) == REAL_SIZES[name]
    assert ["no signal" in finding.text for finding in kinrec.check(data).serious] == [True] * (name == "epinions")


def test_corrected_epinions_links_pass_the_check(real_data):
    tables = kinrec.fetch("epinions")
    assert not kinrec.check(tables.interactions, tables.links).serious


def test_last_fm_titles_keep_their_quotes(real_data):
    model = kinrec.fit(kinrec.load(real_data / "lastfm/user_artists.dat"), "popular")
    assert (
        model.with_titles(real_data / "lastfm/artists.dat").recommend("stranger", only=[1686])["title"][0]
        == '"Weird Al" Yankovic'
    )


def test_k_core_filter_iterates_until_all_minimums_hold():
    rows = [(domain, user, item) for domain in "xy" for user in "ab" for item in "12"]
    # Dropping item 4 leaves c too few rows in x, which unshares c, which leaves item 3 of y too few users.
    extra = [("x", "c", "1"), ("x", "c", "4"), ("y", "c", "1"), ("y", "c", "3"), ("y", "a", "3")]
    all_rows = build_table(rows + extra, ("domain", "user", "item"))
    assert filter_k_core(all_rows, 2, 2, shared_users=True).rows() == rows
    assert filter_k_core(all_rows, 2, 2, shared_users=False).rows() == rows + extra[2:]


def test_amazon_files_of_each_edition_become_one_table(run):
    Path("2014.csv").write_text("AUSER,0001234567,5.0,100\nAUSER,0001234567,4.0,200\nALONE,B00000000A,1.0,100\n")
    Path("2018.csv.gz").write_bytes(gzip.compress(b"B00000000B,AUSER,3.0,300\n"))
    Path("2023.csv").write_text("user_id,parent_asin,rating,timestamp\nAUSER,B00000000C,2.0,400000\n")
    files = "a=2014.csv", "b=2018.csv.gz", "c=2023.csv"
    assert "leave a domain without rows" in run("data", "amazon", *files, "--out", "new")[2]
    assert run("data", "amazon", *files, "--min-user-rows", 1, "--min-item-rows", 1, "--out", "new")[0] == 0
    assert pl.read_parquet("new/interactions.parquet").rows() == [
        ("a", "AUSER", "0001234567", 4, 200),
        ("b", "AUSER", "B00000000B", 3, 300),
        ("c", "AUSER", "B00000000C", 2, 400),
    ]
    Path("other.csv").write_text("1,2,3,4\n")
    assert "not an Amazon ratings file" in run("data", "amazon", "other.csv", "--out", "other")[2]
