"""The library versions that an evaluation result depends on."""

import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

LIBRARIES = ("kinrec", "numba", "numpy", "polars", "scipy", "torch")


@cache
def get_library_versions() -> dict[str, str]:
    """Return the version of Python and of each installed library of `LIBRARIES`. PyTorch is optional."""
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions
