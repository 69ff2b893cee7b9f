"""Passes over users' events, which are sorted by user, item and time. `EventSequences` documents the arrays."""

from typing import NamedTuple

import numpy as np

from kinrec.kernels.runtime import compile_scalar_kernel
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray

#: The ways of weighting a user's history, in the order of the columns of `sum_profile_weights`.
PROFILE_NAMES = ("last step", "session", "recent steps", "recent period", "all")
#: The rows of `summarize_activity`: the maxima of each user's events, and then the sums.
ACTIVITY_MAXIMA = (
    "time after the fit", "idle time", "last gap", "tenure", "session count", "last step is strong", "last step is new",
)  # fmt: skip
ACTIVITY_SUMS = ("fresh events", "last step size", "session length", "recent events", "visits", "items")
ACTIVITY_NAMES = ACTIVITY_MAXIMA + ACTIVITY_SUMS


class EventPositions(NamedTuple):
    """Each array has shape (events,)."""

    steps: IntArray
    sessions: IntArray
    step_ages: IntArray
    session_ages: IntArray
    ages: FloatArray
    is_first: BoolArray
    is_first_in_session: BoolArray


@compile_scalar_kernel
def locate_events(
    indptr: IntArray, items: IntArray, times: FloatArray, session_ids: IntArray, order: IntArray, timeout: float
) -> EventPositions:
    """Number the steps and sessions. `order` sorts the events by user and time, and a session id of 0 is missing."""
    count = len(items)
    steps, sessions = np.empty(count, np.int32), np.empty(count, np.int32)
    step_ages, session_ages, ages = np.empty(count, np.int32), np.empty(count, np.int32), np.empty(count)
    is_first, is_first_in_session = np.empty(count, np.bool_), np.empty(count, np.bool_)
    step = session = -1
    for row in range(len(indptr) - 1):
        start, stop = indptr[row], indptr[row + 1]
        for position in range(start, stop):
            event, previous = order[position], order[max(position - 1, start)]
            gap, has_ids = times[event] - times[previous], session_ids[event] != 0 and session_ids[previous] != 0
            is_new_session = session_ids[event] != session_ids[previous] if has_ids else gap > timeout
            step += position == start or gap > 0
            session += position == start or (gap > 0 and is_new_session)
            steps[event], sessions[event] = step, session
        for event in range(start, stop):
            step_ages[event], session_ages[event] = step - steps[event], session - sessions[event]
            ages[event] = max(times[order[stop - 1]], 0) - times[event]
            is_first[event] = event == start or items[event] != items[event - 1]
            is_first_in_session[event] = is_first[event] or sessions[event] != sessions[event - 1]
    return EventPositions(steps, sessions, step_ages, session_ages, ages, is_first, is_first_in_session)


@compile_scalar_kernel
def sum_profile_weights(
    indptr: IntArray, positions: EventPositions, is_positive: BoolArray, session_decay: float
) -> tuple[IntArray, FloatArray]:
    """Return the offset of each user's (user, item) pairs, and the pairs' sums, with shape (pairs, PROFILE_NAMES)."""
    pair_indptr, sums = np.zeros(len(indptr), np.int64), np.zeros((len(is_positive), len(PROFILE_NAMES)), np.float32)
    pair = -1
    for row in range(len(indptr) - 1):
        last_age = np.inf
        for event in range(indptr[row], indptr[row + 1]):
            last_age = min(last_age, positions.ages[event])
        for event in range(indptr[row], indptr[row + 1]):
            pair += positions.is_first[event]
            if is_positive[event]:
                step_age = positions.step_ages[event]
                sums[pair, 0] += step_age == 0
                sums[pair, 1] += 0 if positions.session_ages[event] else session_decay ** min(step_age, 64)
                sums[pair, 2] += 1 / (1 + step_age)
                sums[pair, 3] += np.exp2(max(last_age - positions.ages[event], -40))
                sums[pair, 4] += 1
        pair_indptr[row + 1] = pair + 1
    return pair_indptr, sums[: pair + 1]


@compile_scalar_kernel
def summarize_activity(
    indptr: IntArray, times: FloatArray, positions: EventPositions, is_strong: BoolArray
) -> FloatArray:
    """Return ACTIVITY_NAMES, with shape (statistics, users). A maximum is at least 0."""
    statistics = np.zeros((len(ACTIVITY_NAMES), len(indptr) - 1), np.float32)
    for row in range(len(indptr) - 1):
        last_time = -np.inf
        for event in range(indptr[row], indptr[row + 1]):
            last_time = max(last_time, times[event])
        for event in range(indptr[row], indptr[row + 1]):
            time, age, session_age = times[event], positions.ages[event], float(positions.session_ages[event])
            is_last, is_first = 1.0 * (positions.step_ages[event] == 0), 1.0 * positions.is_first[event]
            last_gap = (last_time - time) * (positions.step_ages[event] == 1)
            values = time, age * is_last, last_gap, age, session_age, is_last * is_strong[event], is_last * is_first
            for index, value in enumerate(values):
                statistics[index, row] = max(statistics[index, row], value)
            is_visit = 1.0 * positions.is_first_in_session[event]
            terms = 1.0 * (time > 0), is_last, 1.0 * (session_age == 0), np.exp2(-age), is_visit, is_first
            for index, term in enumerate(terms):
                statistics[len(ACTIVITY_MAXIMA) + index, row] += term
    return statistics
