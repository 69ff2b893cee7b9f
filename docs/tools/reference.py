"""Renders the reference from the code. As a script, it rewrites the index at the end of docs/reference.md."""

import inspect
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

import typer

import kinrec
from kinrec.cli import app
from kinrec.models import MODELS, Model
from kinrec.serving.app import create_app
from kinrec.serving.config import ServerConfig

INDEX_PATH = Path(__file__).parents[1] / "reference.md"
INDEX_MARKER = "<!-- `make reference` generates the rest of this page. -->"

#: The public members of the classes whose other members only kinrec's own layers use.
PUBLIC_MEMBERS = {
    "Comparison": ["verdict", "lifts", "metrics", "sources", "examples", "runs", "notes", "save"],
    "Dataset": ["summary", "get_item_frames", "get_user_frame"],
    "Recommender": [name for name in vars(kinrec.Recommender) if name[0] != "_" and name != "snapshot"],
    "Split": ["of", "given"],
}

JsonSchema = dict[str, Any]


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table, or an empty string if there are no `rows`."""
    lines = [f"| {' | '.join(_escape_cell(cell) for cell in row)} |" for row in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines]) if lines else ""


def _escape_cell(text: str) -> str:
    return " ".join(text.split()).replace("|", " or ")


def format_names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def format_value(value: object) -> str:
    return "" if value is None else f"`{json.dumps(value, default=str)}`"


def join_blocks(blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def walk_commands(command: Any = None, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each command with its words after `kinrec`, starting with the top-level command, whose name is empty."""
    command = command or typer.main.get_command(app)
    yield name, command
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from walk_commands(subcommand, f"{name} {word}".strip())


def render_commands() -> str:
    blocks = []
    for name, command in walk_commands():
        context = typer.Context(command, info_name=f"kinrec {name}".strip())
        usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
        description = re.sub(r"Example: (.*)", r"Example: `\1`", command.help, flags=re.DOTALL)
        records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
        table = format_table(
            ("Parameter", "Description"), ((f"`{form}`", text.replace("[", r"\[")) for form, text in records)
        )
        blocks += f"## {name or 'kinrec'}", f"    {usage}", description, table
    return join_blocks(blocks)


def render_python_api() -> str:
    """Return mkdocstrings directives, functions first. The fields of a model are on the page of the settings."""
    names = sorted(kinrec.__all__, key=lambda name: (_is_model(name), name[0].isupper(), name))
    return join_blocks(f"::: kinrec.{name}\n    options: {{members: {_list_members(name) or False}}}" for name in names)


def _is_model(public_name: str) -> bool:
    value = getattr(kinrec, public_name)
    return inspect.isclass(value) and issubclass(value, Model)


def _list_members(public_name: str) -> list[str]:
    value = getattr(kinrec, public_name)
    if not inspect.isclass(value) or issubclass(value, Model | Exception):
        return []
    own_names = dict.fromkeys([*inspect.get_annotations(value), *vars(value)])
    return PUBLIC_MEMBERS.get(public_name) or [name for name in own_names if name[0] != "_"]


def render_model_settings() -> str:
    blocks = []
    for name, model_class in MODELS.items():
        model = model_class()
        rows = (
            (f"`{key}`", format_value(getattr(model, key)), field.description or "")
            for key, field in model_class.model_fields.items()
        )
        summary = inspect.getdoc(model_class).partition("\n\n")[0]
        blocks += f"## {name}", summary, format_table(("Setting", "Default", "Description"), rows)
        if space := model.get_tuning_space():
            blocks.append(f"`kinrec tune` searches {format_names(space)}.")
    return join_blocks(blocks)


def build_openapi_schema() -> JsonSchema:
    """Return the schema of an application that has neither a model nor a store."""
    with patch("kinrec.serving.app.open_store"):
        return create_app(MagicMock(), ServerConfig(model="shop.kinrec")).openapi()


def render_http_api() -> str:
    schema, blocks = build_openapi_schema(), ["## Routes"]
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            blocks += f"### {method.upper()} {path}", operation.get("description", "")
            parameters = operation.get("parameters", ())
            properties = {parameter["name"]: parameter["schema"] for parameter in parameters}
            required = [parameter["name"] for parameter in parameters if parameter["required"]]
            blocks.append(_format_fields({"properties": properties, "required": required}))
            responses = (response for status, response in operation["responses"].items() if status.startswith("2"))
            for label, message in ("Body", operation.get("requestBody", {})), ("Response", next(responses)):
                if body_schema := message.get("content", {}).get("application/json", {}).get("schema"):
                    blocks.append(f"{label}: {_format_type(body_schema)}")
    blocks.append("## Schemas")
    for name, component in schema["components"]["schemas"].items():
        blocks += f"### {name}", component.get("description", ""), _format_fields(component)
    return join_blocks(blocks)


def _format_fields(schema: JsonSchema) -> str:
    rows = (
        (
            f"`{name}`",
            _format_type(field),
            "required" if name in schema.get("required", ()) else format_value(field.get("default")),
            field.get("description", ""),
        )
        for name, field in schema.get("properties", {}).items()
    )
    return format_table(("Field", "Type", "Default", "Description"), rows)


def _format_type(schema: JsonSchema) -> str:
    match schema:
        case {"$ref": reference}:
            name = reference.rpartition("/")[2]
            return f"[{name}](#{name.lower()})"
        case {"anyOf": variants}:
            types = (_format_type(variant) for variant in variants if variant.get("type") != "null")
            return " or ".join(dict.fromkeys(types))
        case {"enum": values}:
            return " or ".join(map(format_value, values))
        case {"type": "array", "items": element}:
            return f"list of ({_format_type(element)})" if "anyOf" in element else f"list of {_format_type(element)}"
    return schema.get("type", "any")


def render_server_settings() -> str:
    rows = (
        (f"`{name}`", f"`KINREC_{name.upper()}`", format_value(field.default), field.description)
        for name, field in ServerConfig.model_fields.items()
        if not field.is_required()
    )
    return format_table(("Setting", "Variable", "Default", "Description"), rows)


def render_index() -> str:
    """Return every command, option, public Python name, route and model, compactly."""
    command_rows = (
        (
            f"[`{name or 'kinrec'}`](reference/commands.md#{name.replace(' ', '-') or 'kinrec'})",
            format_names(options),
        )
        for name, command in walk_commands()
        if (options := _list_options(command)) or not hasattr(command, "commands")
    )
    python_rows = [("`kinrec`", format_names(kinrec.__all__))] + [
        (f"[`{name}`](reference/python.md#kinrec.{name})", format_names(members))
        for name in kinrec.__all__
        if (members := _list_members(name))
    ]
    paths_by_method = defaultdict(list)
    for path, operations in build_openapi_schema()["paths"].items():
        for method in operations:
            paths_by_method[method.upper()].append(path)
    route_rows = ((method, format_names(paths)) for method, paths in paths_by_method.items())
    return join_blocks(
        [
            "## Commands",
            format_table(("Command", "Options"), command_rows),
            "## Python",
            format_table(("In", "Names"), python_rows),
            "## Routes",
            format_table(("Method", "Paths"), route_rows),
            "## Models",
            format_names(MODELS),
        ]
    )


def _list_options(command: Any) -> list[str]:
    return [name for option in command.params for name in (*option.opts[:1], *option.secondary_opts) if name[0] == "-"]


def render_index_page() -> str:
    introduction = INDEX_PATH.read_text("utf-8").partition(INDEX_MARKER)[0]
    return f"{introduction}{INDEX_MARKER}\n\n{render_index()}"


#: By the path of a page in docs/, the function whose result the site appends to it.
RENDERERS = {
    "reference/commands.md": render_commands,
    "reference/python.md": render_python_api,
    "reference/http.md": render_http_api,
    "reference/model-settings.md": render_model_settings,
    "reference/server-settings.md": render_server_settings,
}

if __name__ == "__main__":
    INDEX_PATH.write_text(render_index_page(), "utf-8")
