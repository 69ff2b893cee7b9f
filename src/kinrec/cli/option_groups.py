"""Groups of options that several commands share. Typer has no such feature, so a group is expanded to its options."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any


@dataclass(frozen=True)
class OptionGroup:
    """Marks a parameter, as in `Annotated[Result, OptionGroup(parse)]`.

    The command gets the parameters of `parse` as options, and the marked parameter receives the result of `parse`.
    """

    parse: Callable[..., Any]


def expand_option_groups(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper of `function` whose signature has the options of each group, nested groups included."""
    parsers, parameters = {}, list[inspect.Parameter]()
    for name, parameter in inspect.signature(function).parameters.items():
        match getattr(parameter.annotation, "__metadata__", ()):
            case [OptionGroup(parse)]:
                parsers[name] = expand_option_groups(parse)
                parameters += inspect.signature(parsers[name]).parameters.values()
            case _:
                parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @wraps(function)
    def call_with_groups(**arguments: Any) -> Any:
        groups = {
            name: parse(**{option: arguments.pop(option) for option in parse.__annotations__})
            for name, parse in parsers.items()
        }
        return function(**arguments, **groups)

    call_with_groups.__dict__["__signature__"] = inspect.Signature(parameters)
    call_with_groups.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call_with_groups
