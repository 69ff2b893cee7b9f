"""The manual's examples run, and its reference is current. `make docs` checks its links."""

import re
import runpy
import shlex
import shutil
import tomllib
from argparse import ArgumentParser
from pathlib import Path
from unittest.mock import patch

import httpx
import polars as pl
import pytest
from servers import run_server
from synthetic_data import build_table

import kinrec
from kinrec.cli.demo import TABLE_NAMES
from kinrec.data.sources.synthetic import generate_shop
from kinrec.models import MODELS

ROOT = Path(__file__).parent.parent
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
#: `sh` and `python` blocks run. A `bash` block needs the network, a service or minutes, and is only parsed.
CODE_BLOCK = re.compile(r"^```(sh|bash|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)
REFERENCE = runpy.run_path(str(ROOT / "docs/tools/reference.py"))
COMMANDS = dict(REFERENCE["walk_commands"]())
FAST_AUTO_SETTINGS = {"folds": 1, "max_trees": 2, "factors": 8, "popularity_prior": False}


def parse_command(words):
    words = words[2:] if words[0] == "--plugin" else words
    name = max((name for name in COMMANDS if words[: len(name.split())] == name.split()), key=len)
    assert name, words
    COMMANDS[name].make_context(name, words[len(name.split()) :])


def split_commands(block):
    """Yield the words of each command of a shell block. A quoted argument can span lines."""
    for command in re.findall(r"""(?:#.*|'[^']*'|"[^"]*"|[^\n])+""", block.replace("\\\n", "")):
        if words := shlex.split(command, comments=True):
            yield words


def send_curl_request(client, words):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("url", type=httpx.URL)
    parser.add_argument("-X", dest="method")
    parser.add_argument("-H", dest="headers", action="append", default=[])
    parser.add_argument("-d", dest="body")
    arguments = parser.parse_args(words)
    method = arguments.method or ("POST" if arguments.body else "GET")
    headers = [header.split(": ") for header in arguments.headers]
    return client.request(method, arguments.url.raw_path.decode(), content=arguments.body, headers=headers)


@pytest.fixture(scope="module", autouse=True)
def shorten_auto_fits():
    with patch.multiple(kinrec.Auto, presets={"fast": FAST_AUTO_SETTINGS}, select_presets=lambda _: ["fast"]):
        yield


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """The tables of `kinrec demo --tables shop` for a small shop, the other files of the examples, and a model."""
    directory, shop = tmp_path_factory.mktemp("examples"), generate_shop(150)
    tables = {f"shop/{name}.csv": getattr(shop, name) for name in TABLE_NAMES} | {
        "today.csv": build_table([("newcomer", "ocean-atlas-2", "view")], ("customer_id", "sku", "event_type")),
        "new-follows.csv": build_table([("newcomer", "shopper-001")], shop.follows.columns),
        "leavers.csv": build_table([("shopper-042",)], ["user"]),
        "lists.csv": shop.log.select(user="customer_id", item="sku").unique(maintain_order=True),
    }
    (directory / "shop").mkdir()
    for name, frame in tables.items():
        frame.write_csv(directory / name)
    log, follows, products = (directory / f"shop/{name}.csv" for name in ("log", "follows", "products"))
    kinrec.fit(kinrec.load(log, follows, items=products), threads=1).save(directory / "shop.kinrec")
    return directory


@pytest.fixture(scope="module")
def client(example_directory, tmp_path_factory):
    """The server that stands in for each `kinrec serve` of the examples."""
    model_path = shutil.copy(example_directory / "shop.kinrec", tmp_path_factory.mktemp("server"))
    with run_server(Path(model_path)) as client:
        yield client


@pytest.fixture
def run_page(example_directory, run, request):
    """A function that runs a page's examples in a copy of `example_directory`, and returns the responses to curl."""
    shutil.copytree(example_directory, Path(), dirs_exist_ok=True)
    responses = []

    def run_command(language, words):
        match language, words:
            case ("bash", ["kinrec", *_]) | ("sh", ["kinrec", "serve", *_]):
                parse_command(words[1:])
            case "sh", ["kinrec", *arguments]:
                status, _, stderr = run(*arguments)
                assert status == 0, f"{words}\n{stderr}"
            case "sh", ["curl", *arguments]:
                responses.append(send_curl_request(request.getfixturevalue("client"), arguments))
                assert responses[-1].is_success, f"{words}\n{responses[-1].text}"
            case _:
                assert language == "bash" or words[0] == "export", words

    def run_examples(name):
        namespace = {"__name__": __name__, "kinrec": kinrec, "pl": pl, "model": kinrec.open("shop.kinrec")}
        for language, block in CODE_BLOCK.findall(PAGES[name]):
            if language == "python":
                exec(compile(block, name, "exec"), namespace)
            else:
                for words in split_commands(block):
                    run_command(language, words)
        return responses

    with patch.dict(MODELS):  # An example can register a model.
        yield run_examples


def test_tutorial_lists_follow_posted_events_and_stock(run_page, client):
    lists = [response.json() for response in run_page("docs/tutorial.md") if response.url.path == "/recommend"]
    assert [record["basis"] for record in lists] == ["popular", "history", "history", "popular"]
    for where, expected_count in ("in_stock", 0), ("NOT in_stock", 1):
        response = client.get("/recommend", params={"only": "space-novel-5", "where": where})
        assert len(response.json()["items"]) == expected_count


@pytest.mark.parametrize("name", [name for name in PAGES if CODE_BLOCK.search(PAGES[name]) and "tutorial" not in name])
def test_examples_run(run_page, name):
    run_page(name)


@pytest.mark.parametrize("name", [name for name in COMMANDS if name])
def test_each_help_has_an_example_that_parses(name):
    [example] = re.findall(r"Example: kinrec (.*)", COMMANDS[name].help, re.DOTALL)
    assert example.startswith(name)
    parse_command(shlex.split(example))


def test_readme_links_to_every_page():
    linked_pages = set(re.findall(r"\((docs/[\w/-]+\.md)", PAGES["README.md"]))
    assert linked_pages == {name for name in PAGES if re.match("docs/(?!reference/)", name)}


def test_reference_index_is_current():
    assert PAGES["docs/reference.md"] == REFERENCE["render_index_page"](), "Run `make reference`."


def test_reference_names_every_extra():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    table = PAGES["docs/reference.md"].split("## Extras")[1].split("##")[0]
    assert extras.keys() - {"dev", "benchmarks"} <= set(re.findall(r"`(\w+)`", table))
