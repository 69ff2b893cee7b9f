"""Reporting a misspelled keyword argument of a public call as a KinrecError."""

import inspect
from collections.abc import Callable, Collection, Iterable
from functools import wraps
from typing import Any, TypeVar, Unpack, cast, get_args, get_origin

from kinrec.utils.errors import KinrecError, build_unknown_name_error

Target = TypeVar("Target", bound=Callable[..., Any])


class UnknownKeywordError(KinrecError, TypeError):
    """A call got a keyword argument that it does not accept. It is also the TypeError that Python would raise."""


def check_keywords(call_name: str, keywords: Iterable[str], accepted: Collection[str]) -> None:
    """Raise UnknownKeywordError for the first of `keywords` that is not in `accepted`."""
    for keyword in keywords:
        if keyword not in accepted:
            message = str(build_unknown_name_error(f"{call_name} argument", keyword, accepted))
            raise UnknownKeywordError(message).with_argument(keyword)


def reject_unknown_keywords(target: Target) -> Target:
    """Decorate a function, or the constructor and public methods of a class, with `check_keywords`.

    `**options: Unpack[SomeTypedDict]` accepts the keys of that TypedDict. A function with any other `**` parameter is
    left unchanged, and must validate its keywords itself.
    """
    if isinstance(target, type):
        for name, member in list(vars(target).items()):
            if name.startswith("_") and name != "__init__":
                continue
            if isinstance(member, classmethod | staticmethod):
                setattr(target, name, type(member)(reject_unknown_keywords(member.__func__)))
            elif inspect.isfunction(member):
                setattr(target, name, reject_unknown_keywords(member))
        return target
    if (accepted := _list_keywords(target)) is None:
        return target
    call_name = target.__qualname__.removesuffix(".__init__").rpartition(".")[2]

    @wraps(target)
    def call_with_checked_keywords(*args: Any, **kwargs: Any) -> Any:
        check_keywords(call_name, kwargs, accepted)
        return target(*args, **kwargs)

    return cast(Target, call_with_checked_keywords)


def _list_keywords(function: Callable[..., Any]) -> list[str] | None:
    """Return the keywords that `function` accepts, or None if it accepts any."""
    keywords = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            if get_origin(parameter.annotation) is not Unpack:
                return None
            keywords += list(get_args(parameter.annotation)[0].__annotations__)
        elif parameter.name not in ("self", "cls") and parameter.kind is not parameter.VAR_POSITIONAL:
            keywords.append(parameter.name)
    return keywords
