"""Kills, full disks and interrupts, each caused for real in a separate process."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import polars as pl
import pytest
from synthetic_data import generate_follows, generate_purchases

import kinrec

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and limits")

CLI_PROGRAM = "import sys, kinrec.cli; kinrec.cli.main(sys.argv[1:])"
BATCH_PROGRAM = """
import json, sys, kinrec.cli
for arguments in json.loads(sys.argv[1]):
    try:
        kinrec.cli.main(arguments)
    except SystemExit as error:
        print("exit status", error.code, file=sys.stderr)
"""
#: No file can grow past 2 kB. A write fails as on a full disk or, if SIGXFSZ is not ignored, kills the process.
FULL_DISK_SETUP = (
    "import resource, sys; sys.dont_write_bytecode = True; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000));"
)
KILL_DURING_WRITE_SETUP = FULL_DISK_SETUP + (
    "import signal; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); signal.signal(signal.SIGXFSZ, signal.SIG_DFL);"
)
WRITING_COMMANDS = [
    ("fit", "books.csv", "--model", "popular", "--out", "previous.kinrec"),
    *(("recommend", "model", "--out", f"previous.{suffix}") for suffix in ("csv", "parquet", "jsonl")),
]
TIMEOUT_SECONDS = 120


@pytest.fixture(autouse=True)
def _create_input_files(run):
    generate_purchases("book").write_csv("books.csv")
    generate_follows().write_csv("follows.csv")
    run("fit", "books.csv", "--model", "popular", "--out", "model")
    run("recommend", "model")  # Compiles the kernels while their cache can still be written.


def start_command(*arguments, setup_code=""):
    command = [sys.executable, "-c", setup_code + CLI_PROGRAM, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_for_exit(process):
    try:
        stderr = process.communicate(timeout=TIMEOUT_SECONDS)[1]
    finally:
        process.kill()
    return process.returncode, stderr


def wait_for_file(pattern, process):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not any(Path().glob(pattern)):
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.005)


def list_file_names():
    return {path.name for path in Path().iterdir()}


def test_full_disk_leaves_previous_files_intact_and_no_temporary_files(run):
    """One process runs all the commands, as its startup takes longer than they do."""
    comparison = "compare", "books.csv", "--model", "popular", "--out", "results"
    run(*comparison)
    paths = [Path(arguments[-1]) for arguments in WRITING_COMMANDS]
    for path in paths:
        path.write_text("previous")
    expected_contents = {path: path.read_bytes() for path in [*paths, Path("results/results.json")]}
    expected_names = list_file_names()
    command = [sys.executable, "-c", FULL_DISK_SETUP + BATCH_PROGRAM, json.dumps([*WRITING_COMMANDS, comparison])]
    stderr = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=True).stderr
    *messages, _, remainder = stderr.split("exit status 2\n")
    assert remainder == ""
    for path, message in zip(paths, messages, strict=True):
        assert (message.count("\n"), f"Cannot write {path}" in message, "too large" in message) == (1, True, True)
    assert {path: path.read_bytes() for path in expected_contents} == expected_contents
    assert list_file_names() == expected_names


@pytest.mark.parametrize("arguments", WRITING_COMMANDS)
def test_kill_during_write_leaves_previous_file_intact(arguments):
    Path(arguments[-1]).write_text("previous")
    assert wait_for_exit(start_command(*arguments, setup_code=KILL_DURING_WRITE_SETUP))[0] == -signal.SIGXFSZ
    assert Path(arguments[-1]).read_text() == "previous"


def test_full_disk_on_standard_output_is_an_error():
    with Path("/dev/full").open("w") as full_device:
        command = [sys.executable, "-c", CLI_PROGRAM, "recommend", "model", "--user", "red-1"]
        result = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (2, "Error: [Errno 28] No space left on device\n")


@pytest.mark.parametrize(
    "command",
    [
        ("fit", "--out", "/proc/model"),
        ("compare", "--out", "/proc/sys"),
        ("tune", "--model", "auto", "--out", "/proc/a.json"),
    ],
)
def test_unwritable_output_is_rejected_before_training(run, command, monkeypatch):
    monkeypatch.setattr(kinrec.Auto, "fit", lambda *_: pytest.fail("Training started."))
    exit_code, _, stderr = run(*command, "books.csv")
    assert exit_code == 2
    assert "Cannot write" in stderr


@pytest.mark.parametrize("name", ["loop", "loop.csv"])
@pytest.mark.parametrize(
    "command", [("fit", "books.csv"), ("recommend", "model"), ("compare", "books.csv", "--model", "popular")]
)
def test_symbolic_link_loop_as_output_is_a_plain_error(run, command, name):
    Path(name).symlink_to(name)
    exit_code, _, stderr = run(*command, "--out", name)
    assert (exit_code, f"Cannot write {name}: Too many levels of symbolic links" in stderr) == (2, True)


def test_input_is_not_overwritten_through_a_link(run):
    Path("symlink").symlink_to("books.csv")
    os.link("books.csv", "hardlink")
    for name in "symlink", "hardlink":
        assert "one of the inputs" in run("fit", "books.csv", "--out", name)[2]


def test_interrupted_fit_resumes_to_the_same_model(run):
    fit_arguments = (
        "fit",
        "books.csv",
        "--links",
        "follows.csv",
        "--model",
        "cal preset=paper dim=8 epochs=60",
        "--threads",
        1,
    )
    process = start_command(*fit_arguments, "--out", "resumed")
    wait_for_file("resumed.checkpoint", process)
    process.send_signal(signal.SIGINT)
    assert wait_for_exit(process) == (130, "\nInterrupted.\n")
    assert list_file_names() == {"books.csv", "follows.csv", "model", "resumed.checkpoint"}
    assert "Resuming from resumed.checkpoint" in run(*fit_arguments, "--out", "resumed", "--resume")[2]
    run(*fit_arguments, "--out", "uninterrupted")
    assert run("recommend", "resumed") == run("recommend", "uninterrupted")
    assert not Path("resumed.checkpoint").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_ends_command_blocked_in_native_code_and_removes_temporary_files(signal_number):
    blocking_setup = (
        "import hashlib, pathlib, kinrec.api.routing;"
        "kinrec.api.routing.ScorerRouter.recommend_items = lambda *_: "
        "(pathlib.Path('blocked').touch(), hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1));"
    )
    process = start_command("recommend", "model", "--out", "lists.csv", setup_code=blocking_setup)
    wait_for_file("blocked", process)
    time.sleep(0.1)
    process.send_signal(signal_number)
    assert wait_for_exit(process)[0] == 128 + signal_number
    assert list_file_names() == {"books.csv", "follows.csv", "model", "blocked"}


def test_address_space_limit_bounds_available_memory():
    pl.DataFrame({"user": range(100_000), "item": range(100_000)}).write_parquet("large.parquet")
    limit_setup = (
        "import resource, psutil, polars, kinrec.api.fitting; kinrec.check('large.parquet');"
        "resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2 * 10**9,) * 2);"
    )
    exit_code, stderr = wait_for_exit(
        start_command("fit", "large.parquet", "--set", "factors=4096", "--out", "new", setup_code=limit_setup)
    )
    assert exit_code == 2
    assert "GB of memory" in stderr
