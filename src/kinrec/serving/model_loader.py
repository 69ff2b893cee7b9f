"""Loading the model that a server serves."""

import logging
import os
import time
from typing import Any

from kinrec.api.recommender import Recommender
from kinrec.data.input_tables import Tables, flatten_tables
from kinrec.persistence.model_file import read_model_file
from kinrec.serving.folding.succession import ModelSuccession
from kinrec.serving.hot_reload import LoadedModel
from kinrec.serving.logs import log_event
from kinrec.utils.errors import KinrecError
from kinrec.utils.files import FileSignature, get_file_signature
from kinrec.utils.paths import expand_path, list_files

logger = logging.getLogger("kinrec")


class ModelLoader:
    """Opens a model file, catches it up with the store, adds the titles, and warms the model up."""

    def __init__(self, succession: ModelSuccession, titles: Tables | None = None, **title_options: Any) -> None:
        """`titles` and `title_options` are the arguments of `Recommender.with_titles`."""
        self._succession, self._path = succession, succession.path
        self._titles, self._title_options = titles, title_options
        self._previous_titles: Tables | None = None

    def get_signature(self) -> list[FileSignature | None]:
        """Return a value that changes when the model file or a titles file does."""
        tables = [] if self._titles is None else [table for _, table in flatten_tables(self._titles)]
        paths = [expand_path(table) for table in tables if isinstance(table, str | os.PathLike)]
        title_files = [file for path in paths for file in list_files(path) if file.is_file()]
        return [get_file_signature(file) for file in (self._path, *title_files)]

    def load_model(self) -> LoadedModel:
        signature, start_time = get_file_signature(self._path), time.monotonic()
        snapshot = self._succession.prepare_model(read_model_file(self._path), signature)
        model = self._add_titles(Recommender(snapshot))
        model.warm()
        self._succession.record_served(snapshot)
        identity, seconds = snapshot.identity, round(time.monotonic() - start_time, 3)
        log_event(
            "model_loaded",
            model_id=identity.id,
            fitted_at=identity.fitted_at,
            updated_at=identity.updated_at,
            seconds=seconds,
        )
        return LoadedModel(model, self._path, signature, time.time())

    def _add_titles(self, model: Recommender) -> Recommender:
        """Unreadable titles must not delay a new model, which may be the one that forgets a user."""
        if self._titles is None:
            return model
        try:
            model = model.with_titles(self._titles, **self._title_options)
        except KinrecError as error:
            if self._previous_titles is None:
                raise
            logger.warning("The new model is served with the previous titles. %s", error)
            return model.with_titles(self._previous_titles, {name: name for name in ("item", "title")})
        self._previous_titles = model.titles
        return model
