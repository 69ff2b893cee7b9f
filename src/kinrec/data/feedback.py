"""The feedback rule: whether an event or a link is positive, seen or negative, and how a pair's events combine."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import reduce
from numbers import Real
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from kinrec.data.rating_scales import RatingScale
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray
from kinrec.utils.errors import KinrecError, build_unknown_name_error
from kinrec.utils.type_tags import register_persistent_type


class Feedback(IntEnum):
    """Only positive events are training signal. Events of every class mark their item as seen."""

    NEGATIVE = -1
    SEEN = 0
    POSITIVE = 1


class Reason(IntEnum):
    """Why an event has its class. Model files store these codes.

    Codes below 10 are positive, those below 20 seen, and the rest negative. If several apply, the highest does.
    """

    DEFAULT = 0
    #: A view, click or cart. It does not override an earlier negative event of its pair.
    WEAK_TYPE = 1
    #: The sum of a pair's events up to its time, from a matrix without a log.
    MERGED_PAIR = 2
    SEEN_TYPE = 10
    ZERO_WEIGHT = 11
    FALSE_LABEL = 12
    BELOW_MIN_RATING = 13
    #: Cancels the earlier weak events of its pair.
    REMOVAL_TYPE = 20
    #: Subtracts its weight from the earlier events of its pair.
    RETURN = 21
    #: This code and all higher ones cancel every earlier event of their pair.
    NEGATIVE_LABEL = 22
    LOW_RATING = 23
    NEGATIVE_TYPE = 24


REASON_DESCRIPTIONS = {
    Reason.SEEN_TYPE: "seen events with a type such as impression or skip",
    Reason.ZERO_WEIGHT: "seen events with a zero or missing weight",
    Reason.FALSE_LABEL: "seen events with a false or missing label",
    Reason.BELOW_MIN_RATING: "seen events with a rating below {min_rating:g} or none",
    Reason.REMOVAL_TYPE: "negative events with a type such as remove_from_cart",
    Reason.RETURN: "negative events that are returns or have a negative weight",
    Reason.NEGATIVE_LABEL: "negative events with a negative label",
    Reason.LOW_RATING: "negative events with a rating of {threshold:g} or less",
    Reason.NEGATIVE_TYPE: "negative events with a type such as dislike",
}
#: Regular expressions for whole words of an event type, in order of precedence. Every other type is positive.
TYPE_PATTERNS = {
    Reason.NEGATIVE_TYPE: (
        "dis(like|trust|miss|approve)|un(like|follow|friend|subscribe|trust|fav|favou?rite|interested)|thumbs? ?down"
        "|mistrust|oppose|irrelevant|(black|block) ?list|not for me|(show|see) (less|fewer)|reported|flagged"
        "|down ?vote|vote ?down|not? ?(interest|like|relevant|recommend|trust)|don ?t|hide|hidden|block|ban|mute|hate"
        "|reject|decline|negative|complain|complaint|spam|^report|^flag|foe|enemy|swipe ?left|left ?swipe|nope"
    ),
    Reason.RETURN: "return|refund|cancel|cancell?ation|charge ?back|void",
    Reason.REMOVAL_TYPE: "remove|removal|delete|un(save|bookmark|cart|star|pin)|remove ?from ?(cart|basket|wishlist)",
    Reason.SEEN_TYPE: (
        "impression|shown|display|exposure|expose|skip|ignore|view item list|(not?|un) ?click|neutral|fail|abandon"
    ),
    Reason.WEAK_TYPE: (
        "(page|product|detail)? ?view|pv|click|visit|browse|open|search|select|play|watch|listen|stream|read"
        "|(add ?to ?)?(cart|basket|wishlist)|checkout|bookmark|save|payment info|shipping info"
    ),
}
#: Types that are negative only as a whole value: `down` is a vote, whereas `scroll_down` is not.
NEGATIVE_VALUE = re.compile(r"-[\d.]*|👎.*|down|left|pass|bad|no|false|[12].?stars?", re.IGNORECASE)
#: A missing value in a weight column with such a name is one unit.
QUANTITY_COLUMN = re.compile("quantity|qty|units", re.IGNORECASE)
#: False in a label column with such a name is a dislike, whereas `clicked` = false is only an impression.
OPINION_COLUMN = re.compile("like|thumb|vote|favou?r|recommend|sentiment", re.IGNORECASE)
MAX_TARGET_WEIGHT = 1e6


@register_persistent_type("feedback_rule")
@dataclass(frozen=True)
class FeedbackRule:
    """The data-derived parameters of the rule. A model stores them and classifies later events with them."""

    rating_scales: dict[str, RatingScale] = field(default_factory=dict)
    #: The `Reason` of each event type. A type's position here is its code in the event log.
    type_reasons: dict[str, int] = field(default_factory=dict)
    #: The objective: the target weight of each named event type, by its case-folded name.
    target_weights: dict[str, float] = field(default_factory=dict)
    #: The case-folded types of the events that hide their item. Empty if every event does.
    seen_types: tuple[str, ...] = ()

    @classmethod
    def from_options(cls, event: Mapping[str, float] | None, seen_event: str | Iterable[str] | None) -> Self:
        """Validate the options of `kinrec.load` with these names."""
        if event is not None and not isinstance(event, Mapping):
            raise KinrecError(f"event must map event types to weights, as in {{'purchase': 1}}, got {event!r}.")
        for name, weight in (event or {}).items():
            if not (isinstance(weight, Real) and abs(weight) <= MAX_TARGET_WEIGHT):
                raise KinrecError(
                    f"The weight of the event {name!r} must be a number from -1e6 to 1e6, got {weight!r}."
                )
        names = () if seen_event is None else seen_event
        names = [names] if isinstance(names, str) or not isinstance(names, Iterable) else names
        return cls(
            target_weights={str(name).strip().casefold(): float(weight) for name, weight in (event or {}).items()},
            seen_types=tuple(sorted({str(name).strip().casefold() for name in names})),
        )

    def check_named_types(self) -> None:
        """Raise KinrecError unless every type that an option names has been read, and a positive one is a target."""
        known_names = {name.casefold() for name in self.type_reasons}
        for option, names in ("--event", self.target_weights), ("--seen-event", self.seen_types):
            if names and not known_names:
                raise KinrecError(
                    f"{option} is set, but no table has an event column. Name it with --column event=NAME."
                )
            for name in names:
                if name not in known_names:
                    raise build_unknown_name_error(f"event type, as in {option},", name, self.type_reasons)
        is_positive = np.array(list(self.type_reasons.values())) < Reason.SEEN_TYPE
        if self.target_weights and not self.get_type_weights()[:-1][is_positive].any():
            raise KinrecError("--event leaves no event type with a weight above 0, so there is nothing to predict.")

    def add_types(self, type_names: Iterable[str]) -> Self:
        new_names = sorted(set(type_names) - self.type_reasons.keys())
        return replace(
            self, type_reasons=self.type_reasons | {name: int(self._classify_named_type(name)) for name in new_names}
        )

    def get_type_weights(self) -> FloatArray:
        """Return the target weight of each type code, and last that of an event without a type."""
        default = 0.0 if any(weight > 0 for weight in self.target_weights.values()) else 1.0
        weights = [self.target_weights.get(name.casefold(), default) for name in self.type_reasons]
        return np.array([*weights, 1], np.float32).clip(0)

    def get_seen_type_mask(self) -> BoolArray:
        """Return whether each type code hides its item, and last that an event without a type does."""
        return np.array(
            [*(not self.seen_types or name.casefold() in self.seen_types for name in self.type_reasons), True]
        )

    def _classify_named_type(self, type_name: str) -> Reason:
        """The sign of a target weight overrides the class that the type's name implies."""
        reason, weight = classify_type(type_name), self.target_weights.get(type_name.casefold(), 0)
        if weight > 0 and reason >= Reason.SEEN_TYPE:
            return Reason.DEFAULT
        return Reason.NEGATIVE_TYPE if weight < 0 and reason < Reason.REMOVAL_TYPE else reason

    def get_threshold(self, domain: str) -> float | None:
        return self.rating_scales.get(domain, RatingScale()).threshold

    def classify_events(self, columns: Mapping[str, NDArray[Any]], domain: str, min_rating: float | None) -> IntArray:
        """Return the `Reason` of each event, with shape (events,).

        `columns` has at least one of `weights`, `ratings` (-inf if missing), `labels` and `types` (-1 if missing).
        """
        candidates: list[IntArray] = [np.zeros(len(next(iter(columns.values()))), np.uint8)]
        if (types := columns.get("types")) is not None:
            candidates.append(np.array([*self.type_reasons.values(), Reason.DEFAULT], np.uint8)[types])
        if (weights := columns.get("weights")) is not None:
            candidates += [(weights == 0) * np.uint8(Reason.ZERO_WEIGHT), (weights < 0) * np.uint8(Reason.RETURN)]
        if (labels := columns.get("labels")) is not None:
            candidates += [(labels == 0) * Reason.FALSE_LABEL, (labels < 0) * Reason.NEGATIVE_LABEL]
        if (ratings := columns.get("ratings")) is not None:
            if min_rating is not None:
                candidates.append((ratings < np.float32(min_rating)) * np.uint8(Reason.BELOW_MIN_RATING))
            elif (threshold := self.get_threshold(domain)) is not None:
                candidates.append((np.isfinite(ratings) & (ratings <= threshold)) * np.uint8(Reason.LOW_RATING))
        return np.asarray(reduce(np.maximum, candidates), np.uint8)


def get_feedback(reasons: IntArray) -> IntArray:
    """Return the `Feedback` of each `Reason` code."""
    return np.asarray(1 - reasons.astype(np.int8) // 10)


def classify_type(type_name: str) -> Reason:
    """Return the reason of an event type or link type such as `addToCart`, `thumbs_down` or `Refunded`."""
    if NEGATIVE_VALUE.fullmatch(type_name):
        return Reason.NEGATIVE_TYPE
    words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type_name).casefold()))
    matches = (reason for reason, pattern in TYPE_PATTERNS.items() if re.search(rf"\b({pattern})(s|d|\w?ed)?\b", words))
    return next(matches, Reason.DEFAULT)


def build_positive_link_expression(rows: pl.DataFrame) -> pl.Expr:
    """Return whether each row of a link table is positive. Only the sign of a weight or rating counts."""
    conditions = [pl.col(role).fill_null(1) > 0 for role in ("weight", "rating") if role in rows.columns]
    if "event" in rows.columns:
        type_names = rows["event"].drop_nulls().unique()
        excluded_types = [name for name in type_names if classify_type(name) >= Reason.SEEN_TYPE]
        conditions.append(~pl.col("event").is_in(excluded_types).fill_null(False))
    return pl.all_horizontal(True, *conditions)


def combine_pair_events(reasons: IntArray, weights: FloatArray, starts: IntArray) -> tuple[FloatArray, BoolArray]:
    """Combine the events of each (user, item) pair.

    Args:
        reasons: The `Reason` of each event, with shape (events,), grouped by pair and chronological within a pair.
        weights: The weight of each event, with shape (events,).
        starts: The index of each pair's first event, with shape (pairs,).

    Returns:
        The weight of each pair, which is 0 unless the pair is positive, and the mask of the events that it sums.
    """
    is_counted = reasons < Reason.SEEN_TYPE
    if not (reasons >= Reason.REMOVAL_TYPE).any():
        return np.add.reduceat(weights * is_counted, starts), is_counted
    positions = np.arange(len(reasons))
    pair_indices = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(reasons)))

    def is_after_last(event_mask: BoolArray) -> BoolArray:
        return np.asarray(positions > np.maximum.reduceat(np.where(event_mask, positions, -1), starts)[pair_indices])

    is_current, is_weak = is_after_last(reasons > Reason.RETURN), reasons == Reason.WEAK_TYPE
    is_counted &= is_current & (~is_weak | is_after_last(reasons == Reason.REMOVAL_TYPE))
    is_return = is_current & (reasons == Reason.RETURN)
    amounts = np.where(is_return, -np.abs(weights), weights * (is_counted & ~is_weak))
    balances = np.add.reduceat(amounts, starts)
    if is_return.any():
        has_return = np.logical_or.reduceat(is_return, starts)
        event_mask = has_return[pair_indices]
        balances[has_return] = _compute_net_amounts(amounts[event_mask], pair_indices[event_mask])
    is_positive = (balances > 0) | ~np.logical_or.reduceat(reasons >= Reason.RETURN, starts)
    return (balances + np.add.reduceat(weights * (is_counted & is_weak), starts)) * is_positive, is_counted


def _compute_net_amounts(amounts: FloatArray, pair_indices: IntArray) -> FloatArray:
    """Return each pair's running total, floored at 0: the return of a purchase before the log cancels no later one."""
    amount = pl.col("amount")
    totals = (
        pl.DataFrame({"pair": pair_indices, "amount": amounts})
        .group_by("pair", maintain_order=True)
        .agg(net=amount.sum() - amount.cum_sum().min().clip(upper_bound=0), rounding_error=1e-6 * amount.abs().max())
    )
    return np.where(totals["net"] > totals["rounding_error"], totals["net"], 0)
