"""The server's settings. An argument overrides the environment, which overrides the config file."""

import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict
from sqlalchemy import URL

from kinrec.serving.store.engines import parse_store_location
from kinrec.utils.errors import KinrecError, build_unknown_name_error
from kinrec.utils.paths import expand_path

TOKEN_VARIABLE = "KINREC_TOKEN"


class ServerConfig(BaseSettings):
    """Each field is a keyword of `kinrec.serve`, a key of the config file, and a variable such as KINREC_STORE."""

    model_config = SettingsConfigDict(frozen=True, env_prefix="KINREC_", hide_input_in_errors=True)

    model: Path = Field(description="The model file. Only the argument gives it.")
    host: str = Field("127.0.0.1", description="The address to listen on. Any but loopback requires `token`.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on.")
    workers: int = Field(1, ge=1, description="The number of processes. They share one copy of the model.")
    token: SecretStr | None = Field(None, description="The bearer token that requests must send.")
    store: SecretStr | None = Field(
        None, description="The PostgreSQL URL or SQLite file that keeps posted events, by default `MODEL.store`."
    )
    update_interval: float = Field(60, gt=0, description="The seconds between updates of the model from the store.")
    stale_timeout: float = Field(
        60, ge=0, description="The seconds for which a model is still served while its changed file cannot be loaded."
    )
    log_requests: bool = Field(True, description="Whether to log a line of JSON for each request.")
    titles: Any = Field(None, description="A table of `item` and `title`, or one for each domain, as in `--items`.")
    columns: Mapping[str, Any] | None = Field(None, description="The column of each role in `titles`.")
    encoding: str | None = Field(None, description="The encoding of `titles`, by default detected.")
    separator: str | None = Field(None, description="The field separator of `titles`, by default detected.")

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """`load_config` merges the sources itself, so that an error can name the source of its value."""
        return (init_settings,)

    @field_validator("token")
    @classmethod
    def _strip_token(cls, token: SecretStr | None) -> SecretStr | None:
        return token and (SecretStr(token.get_secret_value().strip()) or None)

    @field_validator("store", mode="before")
    @classmethod
    def _normalize_store(cls, store: object) -> object:
        return _resolve_store(store, Path.cwd())

    @property
    def store_url(self) -> URL:
        """The URL of `store`, by default SQLite at MODEL.store."""
        return parse_store_location(self.store.get_secret_value() if self.store else Path(f"{self.model}.store"))

    def serialize_for_worker(self) -> str:
        """Return the JSON for `model_validate_json`. It has the secrets in clear, and lacks `titles` and `columns`."""
        secrets = {name: value.get_secret_value() for name, value in self if isinstance(value, SecretStr)}
        return json.dumps(self.model_dump(exclude={"titles", "columns"}) | secrets, default=os.fspath)


def load_config(
    model: str | os.PathLike[str], config_path: str | os.PathLike[str] | None = None, **arguments: object
) -> ServerConfig:
    """Combine the TOML file at `config_path`, the environment, and those `arguments` that are not None."""
    file_settings = {} if config_path is None else _read_config_file(expand_path(config_path))
    environment_settings = _read_environment()
    arguments = {name: value for name, value in arguments.items() if value is not None}
    try:
        return ServerConfig.model_validate(
            file_settings | environment_settings | arguments | {"model": expand_path(model)}
        )
    except ValidationError as error:
        detail = error.errors()[0]
        if isinstance(cause := detail.get("ctx", {}).get("error"), KinrecError):
            raise cause from None
        name = str(detail["loc"][0])
        subject = name
        if name not in arguments:
            subject = f"KINREC_{name.upper()}" if name in environment_settings else f"{name} in {config_path}"
        requirement = detail["msg"].removeprefix("Input should ")
        value = "" if name in ("token", "store") else f", got {detail['input']!r}"
        raise KinrecError(f"{subject} must {requirement}{value}.").with_argument(name) from None


def _read_environment() -> dict[str, Any]:
    """Return the settings of the KINREC_ variables that are not blank."""
    try:
        settings = {name: value for name, value in EnvSettingsSource(ServerConfig)().items() if str(value).strip()}
    except ValueError as error:
        raise KinrecError(f"Cannot read the environment: {error}.") from None
    if settings.get("port", "").startswith("tcp://"):  # Kubernetes sets this for a service that is named kinrec.
        del settings["port"]
    return settings


def _read_config_file(path: Path) -> dict[str, Any]:
    """Return the file's settings, with their paths resolved against its directory."""
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise KinrecError(f"Cannot read the TOML config file {path}: {error}.") from None
    names = [name for name in ServerConfig.model_fields if name != "model"]
    for name in settings:
        if name not in names:
            raise KinrecError(f"{path}: {build_unknown_name_error('setting', name, names)}")
    directory = path.absolute().parent
    if "store" in settings:
        settings["store"] = _resolve_store(settings["store"], directory)
    if "titles" in settings:
        settings["titles"] = _resolve_table_paths(settings["titles"], directory)
    return settings


def _resolve_store(store: object, directory: Path) -> object:
    """Convert a SQLite path or URL to an absolute path, in which a relative one is resolved against `directory`."""
    if not isinstance(store, str | os.PathLike):
        return store
    url = parse_store_location(store, directory)
    return url.database if url.drivername == "sqlite" else store


def _resolve_table_paths(tables: object, directory: Path) -> object:
    if isinstance(tables, dict):
        return {domain: _resolve_table_paths(table, directory) for domain, table in tables.items()}
    if isinstance(tables, list):
        return [_resolve_table_paths(table, directory) for table in tables]
    return directory / expand_path(tables) if isinstance(tables, str) and "://" not in tables else tables
