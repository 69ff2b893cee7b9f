"""kinrec models"""

import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from kinrec.cli.terminal import print_table

if TYPE_CHECKING:
    from kinrec.models import Model


def models(
    name: Annotated[
        str | None, Argument(help="Show this model's settings. Accepts KEY=VALUE pairs too, in quotes.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON list, settings included.")] = False,
) -> None:
    """List the models, or one model's settings.

    Example: kinrec models "daso preset=paper"
    """
    from kinrec.models import DEFAULT_MODEL, MODELS, parse_model

    records = [_describe_model(parse_model(spec), spec == DEFAULT_MODEL) for spec in ([name] if name else MODELS)]
    if as_json:
        print(json.dumps(records, indent=2, default=str))
    elif name:
        rows = [
            (key, "chosen by fit" if setting["default"] is None else str(setting["default"]), setting["description"])
            for key, setting in records[0]["settings"].items()
        ]
        print_table(("setting", "default", "meaning"), rows)
        if space := records[0]["space"]:
            print(f"\n`kinrec tune` searches: {', '.join(space)}")
    else:
        rows = [(record["name"], "default" * record["default"], record["description"]) for record in records]
        print_table(("model", "", "description"), rows)


def _describe_model(model: "Model", is_default: bool) -> dict[str, Any]:
    settings = {
        key: {"default": getattr(model, key), "description": field.description or ""}
        for key, field in type(model).model_fields.items()
    }
    space = {
        key: domain if isinstance(domain, tuple) else vars(domain) for key, domain in model.get_tuning_space().items()
    }
    summary = (model.__doc__ or "").partition("\n")[0]
    return {"name": model.name, "description": summary, "default": is_default, "settings": settings, "space": space}
