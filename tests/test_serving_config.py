"""The server's settings: precedence, paths, errors and secrets."""

import math
import traceback
from pathlib import Path

import pytest

from kinrec import KinrecError
from kinrec.serving.config import ServerConfig, load_config


@pytest.fixture
def write_config(tmp_path, monkeypatch):
    for name in ServerConfig.model_fields:
        monkeypatch.delenv(f"KINREC_{name.upper()}", raising=False)

    def write_text(text):
        (path := tmp_path / "kinrec.toml").write_text(text)
        return path

    return write_text


def test_argument_overrides_environment_which_overrides_file(write_config, monkeypatch):
    path = write_config('port = 1\nworkers = 2\nupdate_interval = 3\ntoken = "from-file"')
    for name, value in {"PORT": "4", "WORKERS": "5", "TOKEN": " "}.items():
        monkeypatch.setenv(f"KINREC_{name}", value)
    config = load_config("model", path, port=0, workers=None)
    assert (config.port, config.workers, config.update_interval, config.stale_timeout) == (0, 5, 3, 60)
    assert config.token.get_secret_value() == "from-file"


def test_kubernetes_service_address_is_not_a_port(write_config, monkeypatch):
    monkeypatch.setenv("KINREC_PORT", "tcp://127.0.0.1:80")
    assert load_config("model").port == 8000


@pytest.mark.parametrize("store", ["data/events.db", "sqlite:///data/events.db"])
def test_paths_are_relative_to_their_source(write_config, store):
    path = write_config(f'store = "{store}"\ntitles = {{books = "titles.csv"}}')
    config = load_config("model", path)
    assert Path(config.store_url.database) == path.parent / "data/events.db"
    assert config.titles == {"books": path.parent / "titles.csv"}
    assert Path(load_config("model", path, store=store).store_url.database) == Path.cwd() / "data/events.db"
    assert Path(load_config("shop.kinrec").store_url.database) == Path.cwd() / "shop.kinrec.store"


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("update-interval = 5", "no setting 'update-interval'. Did you mean 'update_interval'"),
        ("port = 70000", "port in .*kinrec.toml must be less than or equal to 65535, got 70000"),
        ("update_interval = 0", "update_interval in .* must be greater than 0"),
        ('store = "sqlite:///:memory:"', "store must be a path"),
        ("port: 1", "Cannot read the TOML config file .* line 1"),
    ],
)
def test_invalid_file_is_refused_with_the_cause(write_config, run, text, expected_message):
    exit_code, _, stderr = run("serve", "model", "--config", write_config(text))
    with pytest.raises(KinrecError, match=expected_message) as raised:
        load_config("model", write_config(text))
    assert (exit_code, str(raised.value) in stderr) == (2, True)


@pytest.mark.parametrize(
    "store", ["postgresql://shop:hunter2@db:x/events", "postgresql:/shop:hunter2@db", "host=db password=hunter2"]
)
def test_invalid_store_is_refused_without_its_password(write_config, monkeypatch, store):
    monkeypatch.setenv("KINREC_STORE", store)
    with pytest.raises(KinrecError, match=r"The URL .* must") as raised:
        load_config("model")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_secrets_reach_workers_and_no_representation(write_config):
    config = load_config("model", token="hunter2", store="postgresql://shop:hunter2@db/events", stale_timeout=math.inf)
    assert "hunter2" not in f"{config} {config!r} {config.model_dump_json()} {config.store_url} {config.store_url!r}"
    assert ServerConfig.model_validate_json(config.serialize_for_worker()) == config
    assert config.store_url.password == "hunter2"
