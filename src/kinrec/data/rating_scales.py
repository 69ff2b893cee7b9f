"""Inferring from a domain's ratings which of them are positive."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kinrec.utils.arrays import FloatArray
from kinrec.utils.type_tags import register_persistent_type

#: The maximum of a rating scale is rounded up to one of these.
SCALE_MAXIMA = (1, 2, 5, 7, 10, 20, 100)
#: If fewer than this fraction of the ratings are in the upper half of the scale, they are outliers.
OUTLIER_FRACTION = 0.01
#: If more than this fraction of the values are above half of their maximum, they have no long tail.
MAX_TAIL_FRACTION = 0.2
#: The distribution of fewer values does not show whether they are counts, or a constant.
MIN_DISTRIBUTION_SIZE = 20


@register_persistent_type("rating_scale")
@dataclass(frozen=True)
class RatingScale:
    """A rating is positive if it exceeds `threshold`, which is None until two distinct ratings have been read."""

    threshold: float | None = None
    #: The only rating that has been read, while `threshold` is None.
    constant: float | None = None

    def add_ratings(self, ratings: FloatArray) -> Self:
        """Return the scale after reading the finite `ratings`. A threshold never changes once it is set."""
        if self.threshold is not None or not len(ratings):
            return self
        ratings = ratings if self.constant is None else np.append(ratings, self.constant)
        if ratings.min() == ratings.max() >= 0:
            return replace(self, constant=float(ratings[0]))
        return type(self)(infer_rating_threshold(ratings))


def are_small_counts(values: FloatArray) -> bool:
    """Return whether the frequencies of `values` decay from 1, as those of counts do and those of ratings do not."""
    ones, twos, threes, fives = (int((values == value).sum()) for value in (1, 2, 3, 5))
    is_decaying = ones > twos > threes >= max(fives, 1) and ones > 1.5 * np.count_nonzero(values >= 5)
    return bool(is_decaying and len(values) >= MIN_DISTRIBUTION_SIZE)


def infer_rating_threshold(ratings: FloatArray) -> float:
    """Return the midpoint of the scale of `ratings`, or 0 for signed ratings and for counts."""
    maximum = float(ratings.max())
    lower_half = ratings[ratings <= maximum / 2]
    if len(lower_half) > (1 - MAX_TAIL_FRACTION) * len(ratings):
        is_long_tailed = len(np.unique(ratings[ratings > 10])) > 2 and np.median(ratings) < maximum / 4
        if is_long_tailed or (maximum > 5 and are_small_counts(ratings)):
            return 0.0
    if -ratings.min() >= maximum / 2:
        return 0.0
    if len(lower_half) > (1 - OUTLIER_FRACTION) * len(ratings) and lower_half.max() > max(lower_half.min(), 2):
        return infer_rating_threshold(lower_half)
    return next((scale_maximum / 2 for scale_maximum in SCALE_MAXIMA if maximum <= scale_maximum), 0.0)
