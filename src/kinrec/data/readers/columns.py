"""The column names that each role is recognized by, and the roles in each kind of table."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from kinrec.data.read_options import ReadOptions

GOODS = "(product|movie|film|book|artist|song|track|album|article|business|video|game)"
#: Per role, patterns for normalized column names, in order of precedence. Two matches of one pattern are ambiguous.
NAME_PATTERNS: dict[str, tuple[str, ...]] = {
    "user": (
        *("user", "userid|uid", "(customer|client|member|visitor|reviewer|account|buyer|reader|listener)(id)?"),
        "user(name|idx|index)|(shopper|viewer|person|subscriber|player)(id)?",
        *("userpseudoid|anonymousid|distinctid", "(user|customer)?email"),
    ),
    "item": (
        *("item", "itemid|iid", f"sku|asin|isbn|(stock|product|item)code|{GOODS}(id)?"),
        *("item(idx|index)|parentasin|(content|anime|news|venue|recipe|app)id", "lineitemsku", "lineitemname"),
    ),
    "domain": ("domain",),
    "weight": (
        *("weight", "quantity|qty|count|plays|playcount|clicks|views|purchases", "labelfloat"),
        "(line)?item(quantity|qty)|(quantity|qty)(ordered|purchased)|units|(listen|view|click|purchase)count",
    ),
    "rating": ("rating", "ratings|stars|score|overall", "(star|user|book)rating"),
    "rank": ("rank", "position"),
    "timestamp": (
        *("timestamp", "time|date|datetime|ts|createdat|eventtime|unixreviewtime", "unixtime|eventtimestamp"),
        "(event|order|invoice|purchase)date|purchasedat|tdat",
    ),
    "event": ("(event|action|behaviou?r|interaction|feedback)type", "event|action|behaviou?r", "eventname"),
    "session": ("session(id)?|usersession|gasessionid", "basket(id)?", "order(id)?|invoice(no|id)?|transactionid"),
    "label": ("label", "(is)?(click|clicked)", "(is)?(like|liked|positive|relevant|recommended)|votedup"),
    "title": ("title|itemtitle|itemname", f"name|{GOODS}(title|name)", GOODS, "description"),
    "published": ("published", "(publish(ed)?|publication|pub)(at|on|date|time)|datepublished|available(from|at|on)"),
    "source": (
        *("source", "src|user1|(follower|truster|trustor|from|source)(user|node)?(id)?"),
        *("user(id)?", "(customer|member)(id)?"),
    ),
    "target": (
        "target",
        "dst|user2|follows|(followee|followed|following|trustee|friend|to|target|dest|destination)(user|node)?(id)?",
    ),
}
#: RecBole appends a type to each name. Its `label:float` keeps the suffix, which distinguishes it from `label`.
RECBOLE_TYPE = re.compile(r'(?<!^label):(token|float)(_seq)?"?$')


@dataclass(frozen=True)
class TableSchema:
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    #: The roles of the columns that follow the required ones in a table without a header.
    positional: tuple[str, ...] = ()
    #: Overrides of NAME_PATTERNS.
    name_patterns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: Whether every column without a role is an attribute of the id.
    has_attributes: bool = False

    @property
    def is_list(self) -> bool:
        return len(self.required) == 1 and not self.has_attributes

    def get_name_patterns(self, role: str) -> tuple[str, ...]:
        return self.name_patterns.get(role, NAME_PATTERNS[role])


INTERACTION_SCHEMA = TableSchema(
    ("user", "item"), ("domain", "weight", "rating", "timestamp", "event", "session", "label"), ("rating", "timestamp")
)
LINK_NAME_PATTERNS = {
    "weight": (
        *("trust|sign", "weight", "(is)?(trusted|trusts)|trust(value|score|level)|label|value"),
        *("(link|edge)?(polarity|sentiment|sign)|vote|stance", "is(friend|following)|(is)?active", "strength"),
        "(is)?(blocked|distrust|distrusted)",
    ),
    "event": ("(relation|relationship|link|edge|trust)(type)?", "type|kind", "status|action|event"),
}
LINK_SCHEMA = TableSchema(("source", "target"), ("weight", "rating", "event"), ("weight",), LINK_NAME_PATTERNS)
PAIR_SCHEMA = TableSchema(("user", "item"), ("domain",))
RECOMMENDATION_SCHEMA = TableSchema(("user", "item"), ("domain", "rank", "rating"), ("rating",))
USER_SCHEMA = TableSchema(("user",), name_patterns={"user": (*NAME_PATTERNS["user"][:-1], "id|(user|customer)?email")})
ITEM_SCHEMA = TableSchema(("item",), ("domain",), name_patterns={"item": (*NAME_PATTERNS["item"], "id")})
# In a catalog, `id` is the item, and `artist` or `artist_id` beside it is an attribute.
TITLE_NAME_PATTERNS = {"item": (*NAME_PATTERNS["item"][:2], "id", *NAME_PATTERNS["item"][2:])}
TITLE_SCHEMA = TableSchema(("item", "title"), ("domain",), name_patterns=TITLE_NAME_PATTERNS)
ITEM_ATTRIBUTE_SCHEMA = TableSchema(("item",), ("domain",), name_patterns=TITLE_NAME_PATTERNS, has_attributes=True)
USER_ATTRIBUTE_SCHEMA = replace(USER_SCHEMA, has_attributes=True)
#: The roles of attribute columns. A description is too long to stand for its item in a result.
ATTRIBUTE_ROLE_SCHEMA = TableSchema((), ("title", "published"), name_patterns={"title": NAME_PATTERNS["title"][:-1]})


@lru_cache(1024)
def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", RECBOLE_TYPE.sub("", name.strip().casefold()))


def is_same_name(first: str, second: str) -> bool:
    return normalize_name(first) == normalize_name(second)


@dataclass(frozen=True)
class ColumnSpec:
    """The kind of table to read, and the caller's options for reading it."""

    schema: TableSchema
    options: ReadOptions = field(default_factory=ReadOptions)
    #: For an id list: counts the ids that the model has, which distinguishes ids from headers and from split lines.
    count_known: Callable[[Sequence[str]], int] = lambda ids: 0
    #: Whether columns of text ids and event types are returned as `ENCODED_TEXT`, which suits long tables.
    encodes_text: bool = False

    @cached_property
    def roles(self) -> list[str]:
        """The schema's roles, except optional ones that the caller disabled with an empty name."""
        return [*self.schema.required, *(role for role in self.schema.optional if self.options.columns.get(role) != "")]

    @cached_property
    def header_pattern(self) -> re.Pattern[str]:
        """Matches the names that mark a header. Other schemas' id names count, so that a wrong table is detected."""
        roles = dict.fromkeys(("user", "item", "source", "target", *self.schema.required))
        names = [normalize_name(name) for name in self.options.columns.values() if not name.isdecimal()]
        patterns = [pattern for role in roles for pattern in self.schema.get_name_patterns(role)]
        return re.compile("|".join([*patterns, *filter(None, names)]))

    @cached_property
    def explicit_indices(self) -> dict[str, int]:
        """The columns that the caller gave by number. Numbers do not apply to id lists."""
        numbers = {role: self.options.columns.get(role, "") for role in self.roles if not self.schema.is_list}
        return {role: int(number) - 1 for role, number in numbers.items() if number.isdecimal()}

    @property
    def has_numbered_ids(self) -> bool:
        return not self.explicit_indices.keys().isdisjoint(self.schema.required)

    def find_candidates(self, role: str, names: Sequence[str]) -> list[list[int]]:
        """Return the indices of the columns that may have `role`, in non-empty groups of decreasing precedence."""
        columns = dict(enumerate(map(normalize_name, names)))
        explicit = {key: normalize_name(self.options.columns.get(key, "")) or None for key in self.roles}
        if explicit[role] in columns.values():
            return [[index for index, name in columns.items() if name == explicit[role]]]
        groups = [
            {
                index: name
                for index, name in columns.items()
                if re.fullmatch(pattern, name) and name not in explicit.values()
            }
            for pattern in self.schema.get_name_patterns(role)
        ]
        # Beside `product_id`, `product` is a description.
        return [
            [index for index, name in group.items() if f"{name}id" not in group.values()] for group in groups if group
        ]

    def has_required_columns(self, names: Sequence[str]) -> bool:
        return all(self.find_candidates(role, names) for role in self.schema.required)
