"""The request object that carries a query through Python, the command and HTTP."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal, Self, TypeAlias, get_args

from kinrec.api.queries.rule_options import Assignments, check_diversity, check_offset, parse_boosts, parse_caps
from kinrec.data.input_tables import Tables
from kinrec.data.read_options import ParseOptions
from kinrec.data.readers.tables import TableInput
from kinrec.data.selection import Selection
from kinrec.utils.errors import KinrecError, attach_argument_name, build_unknown_name_error, check_count
from kinrec.utils.keywords import check_keywords, reject_unknown_keywords

Verb: TypeAlias = Literal["recommend", "similar", "friends", "explain"]
VERBS: tuple[Verb, ...] = get_args(Verb)
#: The verbs whose results are for users. Those of `similar` are for items.
USER_VERBS: tuple[Verb, ...] = ("recommend", "friends", "explain")
#: The verbs whose results are items, and so have attributes.
ITEM_VERBS: tuple[Verb, ...] = ("recommend", "similar", "explain")
NeighborKind: TypeAlias = Literal["similar", "together"]


def _restrict_to(*verbs: Verb) -> dict[str, tuple[Verb, ...]]:
    """Return the metadata of a field that only `verbs` accept. Every verb accepts a field without it."""
    return {"verbs": verbs}


@reject_unknown_keywords
@dataclass(frozen=True, eq=False)
class QueryRequest:
    """One query, in the caller's ids. `Recommender.execute` runs it.

    A selection is an id, several ids, or a table. A string is always an id, so pass a file as a `pathlib.Path`.
    Setting a field that the verb does not accept raises KinrecError.

    Attributes:
        verb: "recommend", "similar", "friends" or "explain".
        users: A selection of users. By default, every fitted user and then the new users of `history` and `links`.
        items: A selection of items: the query items of `similar`, or the items to explain.
        domain: The domain to recommend from, or the domain of `items`. By default, every domain.
        to: The domain of the results of `similar`. By default, each query item's own.
        kind: For `similar`: "similar" for substitutes, or "together" for complements.
        k: The maximum length of a list. A list is shorter if fewer items pass the filters.
        history: Interactions of fitted or new users that the model lacks, as `kinrec.load` takes them. They apply to
            this request only.
        links: Links that the model lacks, likewise.
        basket: A selection of items, oldest first: the latest events of each of `users`, or of one anonymous user.
        anonymous: Instead of `users`, one list for a user of whom nothing but `basket` is known. Its `user` is null.
        only: The items that may be listed; for `friends`, the users.
        exclude: The items or users that must not be listed. In a table of items, a row with a `user` applies only to
            that user, and so does an entry of a mapping from users to items.
        keep_seen: Whether to list items that the user has already interacted with.
        seen_only: Whether to list only such items.
        seen_event: The event types that make an item seen, instead of those of the fit.
        where: A SQL condition on an item's attributes that listed items must meet, such as "price < 500".
        max_per: By attribute, the maximum number of listed items with one value, such as {"brand": 2} or "brand=2".
        diversity: From 0 to 1, how strongly an item is demoted for its similarity to the items before it.
        boost: By SQL condition, a factor on the relevance of the items that meet it, such as {"on_sale": 2}.
        offset: The number of leading items to skip. Pages of otherwise equal requests never overlap.
        reasons: The maximum number of reasons for each explained item.
        parse_options: `columns`, `dates`, `decimal`, `encoding` and `separator` for this request's tables, where they
            differ from the options of the fit.
        threads: The number of CPU threads. By default, all.
        cluster: "local", or the address of a Ray cluster over which the users are sharded.
    """

    verb: Verb = "recommend"
    _: KW_ONLY
    users: Selection | None = field(default=None, metadata=_restrict_to(*USER_VERBS))
    items: Selection | None = field(default=None, metadata=_restrict_to("similar", "explain"))
    domain: str | None = field(default=None, metadata=_restrict_to("recommend", "similar", "explain"))
    to: str | None = field(default=None, metadata=_restrict_to("similar"))
    kind: NeighborKind = field(default="similar", metadata=_restrict_to("similar"))
    k: int = 10
    history: Tables | None = field(default=None, metadata=_restrict_to(*USER_VERBS))
    links: TableInput | None = field(default=None, metadata=_restrict_to(*USER_VERBS))
    basket: Selection | None = field(default=None, metadata=_restrict_to("recommend", "explain"))
    anonymous: bool = field(default=False, metadata=_restrict_to("recommend"))
    only: Selection | None = None
    exclude: Selection | None = None
    keep_seen: bool = field(default=False, metadata=_restrict_to("recommend", "explain"))
    seen_only: bool = field(default=False, metadata=_restrict_to("recommend", "explain"))
    seen_event: str | Sequence[str] | None = field(default=None, metadata=_restrict_to("recommend", "explain"))
    where: str | None = field(default=None, metadata=_restrict_to(*ITEM_VERBS))
    max_per: Assignments[int] | None = field(default=None, metadata=_restrict_to(*ITEM_VERBS))
    diversity: float = field(default=0, metadata=_restrict_to(*ITEM_VERBS))
    boost: Assignments[float] | None = field(default=None, metadata=_restrict_to(*ITEM_VERBS))
    offset: int = field(default=0, metadata=_restrict_to(*ITEM_VERBS))
    reasons: int = field(default=3, metadata=_restrict_to("explain"))
    parse_options: ParseOptions | None = None
    threads: int | None = None
    cluster: str | None = field(default=None, metadata=_restrict_to("recommend"))

    def __post_init__(self) -> None:
        if self.verb not in VERBS:
            raise build_unknown_name_error("query verb", str(self.verb), VERBS).with_argument("verb")
        for name, default in _REJECTED_FIELDS[self.verb].items():
            if (value := getattr(self, name)) is not default and not (
                isinstance(value, int | str) and value == default
            ):
                raise KinrecError(f"{self.verb} does not accept {name}.").with_argument(name)
        check_keywords("parse_options", self.parse_options or (), ParseOptions.__annotations__)
        for name in "k", "reasons":
            with attach_argument_name(name):
                check_count(name, getattr(self, name))
        check_diversity(self.diversity)
        check_offset(self.offset)
        parse_caps(self.max_per)
        parse_boosts(self.boost)
        if self.kind not in get_args(NeighborKind):
            raise build_unknown_name_error("kind", str(self.kind), get_args(NeighborKind)).with_argument("kind")
        if self.keep_seen and self.seen_only:
            raise KinrecError("keep_seen and seen_only exclude each other.").with_argument("seen_only")
        if self.is_anonymous and not (self.users is None and self.history is None and self.links is None):
            argument = "anonymous" if self.anonymous else "basket"
            subject = "anonymous" if self.anonymous else "A basket without users"
            message = f"{subject} stands for one anonymous user, so it takes no users, history or links."
            raise KinrecError(message).with_argument(argument)

    @property
    def is_anonymous(self) -> bool:
        return self.anonymous or (self.users is None and self.basket is not None)

    @classmethod
    def from_keywords(cls, verb: Verb, /, **keywords: Any) -> Self:
        """Build a request from flat keywords: the fields that `verb` accepts, and the keys of `parse_options`."""
        check_keywords(verb, keywords, _ACCEPTED_KEYWORDS[verb])
        parse_options: Any = {name: keywords.pop(name) for name in ParseOptions.__annotations__ if name in keywords}
        return cls(verb, parse_options=parse_options, **keywords)


_OPTION_FIELDS = [option for option in fields(QueryRequest) if option.name not in ("verb", "parse_options")]
#: Per verb, the default of each field that it does not accept.
_REJECTED_FIELDS = {
    verb: {option.name: option.default for option in _OPTION_FIELDS if verb not in option.metadata.get("verbs", VERBS)}
    for verb in VERBS
}
_ACCEPTED_KEYWORDS = {
    verb: [*(option.name for option in _OPTION_FIELDS if option.name not in rejected), *ParseOptions.__annotations__]
    for verb, rejected in _REJECTED_FIELDS.items()
}
