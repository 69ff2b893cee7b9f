"""A worker process of a server with several."""

import json
import multiprocessing
import os
import shutil
import signal
import threading
from functools import partial
from pathlib import Path

from fastapi import FastAPI

from kinrec.api.plugins import import_plugins
from kinrec.serving.app import create_app
from kinrec.serving.config import ServerConfig
from kinrec.serving.hot_reload import Watcher
from kinrec.serving.logs import configure_logs
from kinrec.serving.shared_memory import SharedModelDirectory

#: A JSON array of the shared model's directory and the serialized `ServerConfig`.
WORKER_ARGUMENTS_VARIABLE = "KINREC_WORKER_ARGUMENTS"


def create_worker_app() -> FastAPI:
    """The application factory that uvicorn calls in each worker process."""
    directory, config_json = json.loads(os.environ[WORKER_ARGUMENTS_VARIABLE])
    config = ServerConfig.model_validate_json(config_json)
    shared = SharedModelDirectory(Path(directory))
    stop_worker = partial(signal.raise_signal, signal.SIGTERM)

    def stop_with_parent() -> None:
        """A parent that gets SIGKILL can neither stop its workers nor delete the shared model."""
        parent_process = multiprocessing.parent_process()
        assert parent_process is not None
        parent_process.join()
        shutil.rmtree(shared.path, ignore_errors=True)
        stop_worker()

    threading.Thread(target=stop_with_parent, daemon=True).start()
    configure_logs()
    import_plugins()
    watcher = Watcher(shared.get_latest_generation, shared.map_latest_model)
    app = create_app(watcher, config, shared.has_parent_failed)
    # It is never exited, as it lasts as long as the process. The reference keeps it from being collected.
    app.state.watch_context = watcher.watch_in_background(config.stale_timeout, stop_worker)
    app.state.watch_context.__enter__()
    return app
