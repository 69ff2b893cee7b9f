"""The unit of a log's times, to which the times of every later table are converted."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kinrec.utils.arrays import FloatArray
from kinrec.utils.errors import KinrecError
from kinrec.utils.type_tags import register_persistent_type

#: Unix seconds from 1973 to 2286.
MIN_UNIX_TIME, MAX_UNIX_TIME = 1e8, 1e10
TICKS_PER_SECOND = (1.0, 1e3, 1e6, 1e9)
#: Times of different kinds are on one scale if their medians differ by less than this factor, as with a counter
#: that grows into the range of Unix times.
MAX_MEDIAN_RATIO = 10
MEDIAN_SAMPLE_SIZE = 2**14


@register_persistent_type("time_scale")
@dataclass(frozen=True)
class TimeScale:
    """Calendar times since the Unix epoch, or ordinal numbers of which only the order is known."""

    #: None for ordinal times. Only a model of format 1 can have calendar times with a value other than 1.
    ticks_per_second: float | None
    median_time: float

    @classmethod
    def from_table(cls, times: FloatArray, is_calendar: bool) -> Self:
        """`times` are the finite times of a table, in seconds if `is_calendar`."""
        return cls(1.0 if is_calendar else None, _compute_median(times))

    @classmethod
    def from_magnitude(cls, times: FloatArray) -> Self:
        """Infer the scale of finite `times` that were stored without one."""
        median_time = _compute_median(times)
        units = (ticks for ticks in TICKS_PER_SECOND if MIN_UNIX_TIME <= median_time / ticks <= MAX_UNIX_TIME)
        return cls(next(units, None), median_time)

    def get_conversion_factor(self, table_scale: "TimeScale", location: str) -> float:
        """Return the factor from the times of the table `location` to this scale, or raise KinrecError."""
        if (self.ticks_per_second is None) == (table_scale.ticks_per_second is None):
            return self.ticks_per_second or 1.0
        smaller, larger = sorted([abs(self.median_time), abs(table_scale.median_time)])
        if larger <= MAX_MEDIAN_RATIO * smaller:
            return 1.0
        raise KinrecError(
            f"{location} has {table_scale._format_kind()}, but the other events have {self._format_kind()}, so they "
            "cannot be ordered. Use one time scale in every table, or ignore the times with --column timestamp=."
        )

    def _format_kind(self) -> str:
        return "dates or Unix times" if self.ticks_per_second else f"ordinal times such as {self.median_time:g}"


def get_median_stride(time_count: int) -> int:
    """Return n, such that the median of `time_count` times is that of every nth."""
    return max(time_count - 1, 0) // MEDIAN_SAMPLE_SIZE + 1


def _compute_median(times: FloatArray) -> float:
    """Return the lower median of a sample, which is one of `times`."""
    times = times[:: get_median_stride(len(times))]
    middle = (len(times) - 1) // 2
    return float(np.partition(times, middle)[middle])
