"""Importing the user's modules that register models and pipeline stages. Opening a model file never does."""

import os
import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from kinrec.utils.errors import KinrecError

#: Holds module names, separated by commas or whitespace.
PLUGINS_VARIABLE = "KINREC_PLUGINS"


def add_plugins(module_names: Iterable[str]) -> None:
    """Append `module_names` to KINREC_PLUGINS, which worker processes inherit."""
    os.environ[PLUGINS_VARIABLE] = ",".join([os.environ.get(PLUGINS_VARIABLE, ""), *module_names])


def import_plugins() -> None:
    """Import the modules of KINREC_PLUGINS, in order."""
    if not (names := os.environ.get(PLUGINS_VARIABLE, "").replace(",", " ").split()):
        return
    # Last, so that a file in the working directory cannot shadow an installed package.
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.append(working_directory)
    for name in names:
        _import_plugin(name)


def _import_plugin(name: str) -> None:
    if not all(map(str.isidentifier, name.split("."))) or name.endswith(".py"):
        raise KinrecError(f"A plug-in is a module name, such as my_models for the file my_models.py, got {name!r}.")
    try:
        import_module(name)
    except ModuleNotFoundError as error:
        raise KinrecError(
            f"Cannot import the plug-in {name!r}: {error}. Modules must be installed, on PYTHONPATH, or in the "
            "working directory."
        ) from error
