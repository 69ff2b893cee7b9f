"""Starting the server, in one process or in several."""

import ipaddress
import json
import os
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from kinrec.api.plugins import import_plugins
from kinrec.data.input_tables import Tables
from kinrec.persistence.model_file import check_model_file
from kinrec.serving.app import create_app
from kinrec.serving.config import TOKEN_VARIABLE, ServerConfig, load_config
from kinrec.serving.folding.scheduler import fold_in_background
from kinrec.serving.folding.succession import ModelSuccession
from kinrec.serving.hot_reload import Watcher
from kinrec.serving.logs import configure_logs
from kinrec.serving.metrics import MULTIPROCESS_DIRECTORY_VARIABLE
from kinrec.serving.model_loader import ModelLoader
from kinrec.serving.shared_memory import SharedModelDirectory
from kinrec.serving.store_access import open_store
from kinrec.serving.worker import WORKER_ARGUMENTS_VARIABLE
from kinrec.utils.errors import KinrecError
from kinrec.utils.keywords import reject_unknown_keywords

SHUTDOWN_TIMEOUT_SECONDS = 10
#: On a busy machine, a healthy worker misses the default of 5 s and is killed. One that dies in a ping costs this long.
WORKER_PING_TIMEOUT_SECONDS = 30
# A worker unpickles uvicorn's config before it can answer a health check. If the config held the objects themselves,
# their imports could exceed the check's timeout on a busy machine, and uvicorn would kill the worker.
PROTOCOL_IMPORT_STRING = "kinrec.serving.protocol:LimitedHttpProtocol"
WORKER_FACTORY_IMPORT_STRING = "kinrec.serving.worker:create_worker_app"


@reject_unknown_keywords
def serve(
    model: str | os.PathLike[str],
    host: str | None = None,
    port: int | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    token: str | None = None,
    store: str | os.PathLike[str] | None = None,
    update_interval: float | None = None,
    stale_timeout: float | None = None,
    log_requests: bool | None = None,
    titles: Tables | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    separator: str | None = None,
) -> None:
    """Serve a model file over HTTP until interrupted, and reload it when it changes.

    An argument that is None comes from its environment variable, such as KINREC_STORE, or else from `config`, or else
    has its default. `kinrec.serving.config.ServerConfig` has the meaning and the default of each.

    Args:
        host: An address other than loopback requires `token`.
        config: A TOML file with any of the other arguments but `model`. Its paths are relative to its directory.
        titles: With `columns`, `encoding` and `separator`, the arguments of `Recommender.with_titles`. Files are
            read again when they change.

    Raises:
        ModelFileError: The file cannot be loaded at startup, or later for longer than `stale_timeout`.
    """
    server_config = load_config(
        model,
        config,
        host=host,
        port=port,
        workers=workers,
        token=token,
        store=store,
        update_interval=update_interval,
        stale_timeout=stale_timeout,
        log_requests=log_requests,
        titles=titles,
        columns=columns,
        encoding=encoding,
        separator=separator,
    )
    _run_server(server_config)


def _run_server(config: ServerConfig) -> None:
    _check_address(config)
    configure_logs()
    import_plugins()
    check_model_file(config.model)  # A mistyped path must not get a store.
    with open_store(config) or nullcontext() as store:
        succession = ModelSuccession(config.model.absolute(), store)
        loader = ModelLoader(
            succession, config.titles, columns=config.columns, encoding=config.encoding, separator=config.separator
        )
        run_processes = _run_single_process if config.workers == 1 else _run_workers
        run_processes(config, loader, succession)


def _run_single_process(config: ServerConfig, loader: ModelLoader, succession: ModelSuccession) -> None:
    watcher, has_fold_failed = Watcher(loader.get_signature, loader.load_model), threading.Event()
    server = uvicorn.Server(_build_uvicorn_config(create_app(watcher, config, has_fold_failed.is_set), config))
    with (
        watcher.watch_in_background(config.stale_timeout, partial(setattr, server, "should_exit", True)),
        fold_in_background(
            config, succession, lambda failed: has_fold_failed.set() if failed else has_fold_failed.clear()
        ),
        suppress(KeyboardInterrupt),
    ):
        server.run()


def _run_workers(config: ServerConfig, loader: ModelLoader, succession: ModelSuccession) -> None:
    """This process loads each model, schedules the folds, and supervises the workers, which serve."""

    def publish_model() -> None:
        shared.publish_model(loader.load_model)
        succession.record_served(shared.map_cold_model().model.snapshot)  # Frees this process's own copy.

    with (
        tempfile.TemporaryDirectory(prefix="kinrec-") as directory,
        closing(succession),  # Windows cannot delete a file that is mapped.
        _set_environment_variable(MULTIPROCESS_DIRECTORY_VARIABLE, directory),
        _set_environment_variable(WORKER_ARGUMENTS_VARIABLE, json.dumps([directory, config.serialize_for_worker()])),
    ):
        shared = SharedModelDirectory(Path(directory))
        watcher = Watcher(loader.get_signature, publish_model)
        uvicorn_config = _build_uvicorn_config(WORKER_FACTORY_IMPORT_STRING, config)
        with uvicorn_config.bind_socket() as listener:
            supervisor = Multiprocess(uvicorn_config, [listener])
            with (
                watcher.watch_in_background(config.stale_timeout, supervisor.should_exit.set),
                fold_in_background(config, succession, partial(shared.set_failed, "fold")),
            ):
                supervisor.run()


def _build_uvicorn_config(app: ASGIApp | str, config: ServerConfig) -> uvicorn.Config:
    """`app` is an application, or the import string of its factory."""
    return uvicorn.Config(
        app,
        factory=isinstance(app, str),
        host=config.host,
        port=config.port,
        workers=config.workers,  # Also when it is 1, or uvicorn would read WEB_CONCURRENCY.
        http=PROTOCOL_IMPORT_STRING,
        ws="none",
        proxy_headers=False,
        log_config=None,
        log_level="info",
        access_log=False,  # URLs contain user ids.
        timeout_worker_healthcheck=WORKER_PING_TIMEOUT_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )


def _check_address(config: ServerConfig) -> None:
    """Fail before the model is loaded, which can take long."""
    host, port = config.host, config.port
    try:
        addresses = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        if not config.token and not all(ipaddress.ip_address(address[4][0]).is_loopback for address in addresses):
            raise KinrecError(
                f"Responses reveal users' histories, so serving on {host!r} needs a token. "
                f"Set {TOKEN_VARIABLE} to a long secret, or use the host 127.0.0.1."
            )
        socket.create_server((host, port), family=addresses[0][0]).close()
    except (OSError, UnicodeError, OverflowError) as error:
        raise KinrecError(f"Cannot listen on {host}, port {port}: {error}.") from error


@contextmanager
def _set_environment_variable(name: str, value: str) -> Iterator[None]:
    previous_value, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if previous_value is None:
            del os.environ[name]
        else:
            os.environ[name] = previous_value
