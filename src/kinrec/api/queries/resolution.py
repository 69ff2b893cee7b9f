"""Resolving a request's ids, tables and filters to indices and masks. No verb reads a selection itself."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from kinrec.api.list_selection import NO_FEATURES, ListRules
from kinrec.api.queries.context import QueryContext
from kinrec.api.queries.query_users import QueryUsers, read_fresh_tables
from kinrec.api.queries.request import USER_VERBS, QueryRequest
from kinrec.api.queries.rule_options import parse_boosts, parse_caps
from kinrec.api.retrievers import SeenPolicy
from kinrec.data.feedback import FeedbackRule
from kinrec.data.ids import UNKNOWN_INDEX
from kinrec.data.interactions import SOCIAL_GRAPH_INDEX
from kinrec.data.selection import Selection, Selector, UserExclusions
from kinrec.kernels.runtime import resolve_thread_count
from kinrec.utils.arrays import BoolArray, IntArray
from kinrec.utils.errors import KinrecError, attach_argument_name


class QueryItems(NamedTuple):
    """The items of a request, in request order. Both arrays have shape (items,)."""

    domain_indices: IntArray
    item_indices: IntArray


@dataclass(frozen=True)
class ResolvedQuery:
    """A request in a model's indices."""

    #: None for `similar`.
    users: QueryUsers | None
    #: None unless the request has `items`.
    items: QueryItems | None
    #: The domains that the request's `domain` selects.
    domain_indices: list[int]
    #: For each relation that results come from: a domain index, or SOCIAL_GRAPH_INDEX.
    rules: dict[int, ListRules]
    seen_policy: SeenPolicy
    kind: str
    reason_count: int
    #: The requested number. It is resolved where a batch is computed, which can be on another machine.
    threads: int | None
    #: Counts of the input that could not be used, by cause.
    notes: dict[str, int]
    #: For each selection with ids that the model lacks, those ids.
    unknown_ids: dict[str, list[str]]

    @property
    def list_lengths(self) -> list[int]:
        return [rules.k for rules in self.rules.values()]


def resolve_request(context: QueryContext, request: QueryRequest) -> ResolvedQuery:
    resolve_thread_count(request.threads)  # Fail now, not in the first batch.
    selector, domain_indices = (
        context.create_selector(request.parse_options),
        context.get_domain_indices(request.domain),
    )
    if request.verb == "friends":
        relations = [SOCIAL_GRAPH_INDEX]
    else:
        relations = domain_indices if request.to is None else context.get_domain_indices(request.to, "to")
    allowed_masks, user_exclusions = _build_allowed_masks(context, request, relations, selector)
    users = _resolve_users(context, request, selector) if request.verb in USER_VERBS else None
    items = None if request.items is None else _resolve_items(context, request.items, request.domain, selector)
    return ResolvedQuery(
        users=users and users.with_exclusions(context, user_exclusions),
        items=items,
        domain_indices=domain_indices,
        rules={relation: _resolve_rules(context, request, relation, mask) for relation, mask in allowed_masks.items()},
        seen_policy=_resolve_seen_policy(context, request),
        kind=request.kind,
        reason_count=int(request.reasons),
        threads=request.threads,
        notes={note: count for note, count in selector.notes.items() if count},
        unknown_ids=selector.unknown_ids,
    )


def _resolve_users(context: QueryContext, request: QueryRequest, selector: Selector) -> QueryUsers:
    with attach_argument_name("basket"):
        basket = None if request.basket is None else selector.read_basket(request.basket)
    if request.is_anonymous:
        return QueryUsers.create_anonymous(context, basket, selector)
    try:
        fresh_tables = read_fresh_tables(context.snapshot, request.history, request.links, request.parse_options or {})
        return QueryUsers.from_selection(context, request.users, fresh_tables, selector, basket)
    except pl.exceptions.PolarsError as error:
        first_line = str(error).partition("\n")[0]
        raise KinrecError(f"Cannot read users, history or links: {first_line}") from error


def _resolve_seen_policy(context: QueryContext, request: QueryRequest) -> SeenPolicy:
    if request.seen_event is None:
        return SeenPolicy(request.keep_seen, request.seen_only)
    with attach_argument_name("seen_event"):
        seen_types = FeedbackRule.from_options(None, request.seen_event).seen_types
        replace(context.snapshot.events.feedback_rule, seen_types=seen_types).check_named_types()
    return SeenPolicy(request.keep_seen, request.seen_only, seen_types)


def _build_allowed_masks(
    context: QueryContext, request: QueryRequest, relations: list[int], selector: Selector
) -> tuple[dict[int, BoolArray], UserExclusions | None]:
    """Return the columns of each relation that pass the filters of all users, and the exclusions of single users."""
    masks = {relation: _build_attribute_mask(context, request, relation) for relation in relations}
    for relation in masks.keys() & context.hidden_indices.keys():
        masks[relation][context.hidden_indices[relation]] = False
    user_exclusions = None
    for argument, selection in ("only", request.only), ("exclude", request.exclude):
        if selection is None:
            continue
        with attach_argument_name(argument):
            if SOCIAL_GRAPH_INDEX in masks:
                indices = [selector.read_user_indices(selection, argument)]
            elif argument == "exclude" and request.verb in USER_VERBS:
                indices, user_exclusions = selector.read_exclusions(selection)
            else:
                _, indices = selector.read_items(selection, argument)
        for relation, mask in masks.items():
            is_selected = np.zeros(len(mask), bool)
            is_selected[indices[relation][indices[relation] != UNKNOWN_INDEX]] = True
            mask &= is_selected if argument == "only" else ~is_selected
    return masks, user_exclusions


def _build_attribute_mask(context: QueryContext, request: QueryRequest, relation: int) -> BoolArray:
    if relation == SOCIAL_GRAPH_INDEX:
        return np.ones(len(context.snapshot.users), bool)
    mask = context.item_rules.build_available_mask(relation, len(context.item_ids[relation]))
    if request.where is not None:
        with attach_argument_name("where"):
            mask &= context.item_rules.expressions.get_mask(request.where, relation)
    if request.verb != "similar" and relation in context.router.scorable_masks:
        mask &= context.router.scorable_masks[relation]
    return mask


def _resolve_rules(context: QueryContext, request: QueryRequest, relation: int, allowed_mask: BoolArray) -> ListRules:
    """k and the offset are capped by the number of allowed columns, so that no array is larger. k stays positive."""
    allowed_count, item_rules = int(np.count_nonzero(allowed_mask)), context.item_rules
    offset = min(int(request.offset), allowed_count)
    k, log_boosts, caps = min(int(request.k), max(allowed_count - offset, 1)), None, None
    if boosts := parse_boosts(request.boost):
        with attach_argument_name("boost"):
            terms = (item_rules.expressions.get_mask(text, relation) * np.log(factor) for text, factor in boosts)
            log_boosts = np.asarray(sum(terms))
    if limits := parse_caps(request.max_per):
        with attach_argument_name("max_per"):
            caps = item_rules.get_caps(limits, relation)
    features = item_rules.get_features(relation) if request.diversity else NO_FEATURES
    needs_absolute_scores = bool(boosts) or request.only is not None
    return ListRules(
        allowed_mask, k, offset, log_boosts, caps, float(request.diversity), features, needs_absolute_scores
    )


def _resolve_items(context: QueryContext, items: Selection, domain: str | None, selector: Selector) -> QueryItems:
    """Unknown items are skipped, but a selection of only unknown items is an error."""
    rows, indices = selector.read_items(items, "items")
    exists = np.not_equal(indices, UNKNOWN_INDEX)  # Shape (domains, rows).
    is_match = exists & np.isin(np.arange(len(indices)), context.get_domain_indices(domain))[:, None]
    if len(ambiguous_ids := rows["item"].filter(is_match.sum(axis=0) > 1)):
        message = f"The item {ambiguous_ids[0]!r} is in several domains. Specify its domain (--domain NAME)."
        raise KinrecError(message).with_argument("domain")
    if len(rows) and not is_match.any():
        other_domains = np.flatnonzero(exists[:, 0])
        hint = f" in {domain}, but in {context.domains[other_domains[0]]}" if len(other_domains) else ""
        raise KinrecError(f"The model has no item {rows['item'][0]!r}{hint}.").with_argument("item")
    row_indices, domain_indices = np.nonzero(is_match.T)
    return QueryItems(domain_indices, np.array(indices)[domain_indices, row_indices])
