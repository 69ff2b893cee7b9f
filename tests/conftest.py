import os
import shutil

import pytest
import torch
from hypothesis import settings
from postgresql import run_postgresql

from kinrec.cli import main

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # On tiny tensors, more threads only add synchronization.


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.environ.get("KINREC_TEST_SLOW"):
        pytest.skip("KINREC_TEST_SLOW is not set")


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """A function that runs the command in a temporary directory, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture
def page():
    """A page in Chromium, with a phone's viewport width."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_page(viewport={"width": 400, "height": 800})
        browser.close()


@pytest.fixture(scope="session")
def postgresql():
    with run_postgresql("fsync=off") as server:
        yield server


@pytest.fixture
def postgresql_url(postgresql):
    """The URL of an empty database. It has a password."""
    return postgresql.create_database()


@pytest.fixture(params=["sqlite", "postgresql"])
def store_url(request, tmp_path):
    """The URL of an empty store of each kind."""
    is_sqlite = request.param == "sqlite"
    return f"sqlite:///{tmp_path / 'events.store'}" if is_sqlite else request.getfixturevalue("postgresql_url")
