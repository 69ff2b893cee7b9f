"""Query results in lazily computed batches, so that memory does not grow with the number of users."""

import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import polars as pl

from kinrec.api.queries.distribution import ClusterQuery, FileQuery, FrameFunction
from kinrec.api.queries.resolution import ResolvedQuery
from kinrec.data.output import stage_part, write_batches, write_parts
from kinrec.kernels.runtime import split_range
from kinrec.utils.errors import KinrecError
from kinrec.utils.forks import check_fork_safety
from kinrec.utils.keywords import reject_unknown_keywords
from kinrec.utils.limits import LARGE_K, MAX_LARGE_K_ROWS, check_memory, format_gigabytes
from kinrec.utils.paths import expand_path

#: The approximate number of result rows in one batch.
BATCH_ROWS = 200_000
#: The approximate size of one result row in a frame.
ROW_BYTES = 64
#: A log message names at most this many unknown ids of one selection, each cut to this many characters.
MAX_LOGGED_IDS, MAX_LOGGED_ID_LENGTH = 5, 80


@reject_unknown_keywords
class ResultBatches(Iterator[pl.DataFrame]):
    """An iterator of result frames, each computed on demand.

    Attributes:
        row_count: An upper bound on the total number of rows, known before any is computed.
        notes: Counts of the request's input that could not be used, by cause.
        unknown_ids: For each selection with ids that the model lacks, such as "exclude", those ids.
    """

    def __init__(
        self,
        query: ResolvedQuery,
        compute_frame: FrameFunction,
        subject_count: int,
        list_lengths: list[int],
        compute_records: Callable[[slice], Iterator[dict[str, Any]]] | None = None,
    ) -> None:
        """Each of `subject_count` users or query items gets one list of each of `list_lengths`.

        `compute_frame` and `compute_records` take a slice of the subjects.
        """
        self.row_count, self.notes, self.unknown_ids = subject_count * sum(list_lengths), query.notes, query.unknown_ids
        if max(list_lengths) > LARGE_K and self.row_count > MAX_LARGE_K_ROWS:
            raise KinrecError(
                f"With this k, the lists would have {self.row_count:,} rows, about "
                f"{format_gigabytes(self.row_count * ROW_BYTES)} in memory. The limit for a k above {LARGE_K:,} is "
                f"{MAX_LARGE_K_ROWS:,} rows. Request a smaller k or fewer users."
            )
        ranked_count = sum(list_lengths) + sum(rules.offset for rules in query.rules.values())
        self._subject_count, self._batch_size = subject_count, BATCH_ROWS // ranked_count + 1
        self.compute_frame, self._compute_records = compute_frame, compute_records
        self._frames: Iterator[pl.DataFrame] = map(compute_frame, self._split_subjects())
        #: Set only until the first frame is requested.
        self._cluster_query: ClusterQuery | None = None
        self._log_notes()

    def __next__(self) -> pl.DataFrame:
        check_fork_safety()
        self._cluster_query = None
        return next(self._frames)

    def iter_records(self, batch_size: int | None = None) -> Iterator[dict[str, Any]]:
        """Yield the results as plain Python, computed for at most `batch_size` users or query items at a time.

        For `recommend`, a record is one list, possibly empty: `user, domain, basis`, and `items` of `item, rank,
        score`. For the other verbs, a record is one row.
        """
        check_fork_safety()
        for batch in self._split_subjects(batch_size):
            if self._compute_records:
                yield from self._compute_records(batch)
            else:
                yield from self.compute_frame(batch).iter_rows(named=True)

    def distribute_batches(self, cluster: str, threads: int | None, file_query: FileQuery | None = None) -> None:
        """Compute the frames on a Ray cluster. They still arrive in order, and each exactly once."""
        self._cluster_query = ClusterQuery(
            cluster, threads, self.compute_frame, file_query, self._split_subjects, self._subject_count
        )
        self._frames = self._cluster_query.map_frames(lambda frame: frame)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write the remaining batches in the format of the suffix of `path`, as the command's --out does.

        Without a suffix it is a directory of Parquet files, which the workers of a cluster write if they can.
        """
        output_path, query = expand_path(path), self._cluster_query
        if output_path.suffix or query is None:
            write_batches(self, output_path)
            return
        check_fork_safety()
        write_parts(lambda directory: query.map_frames(partial(stage_part, directory)), output_path)
        self._frames, self._cluster_query = iter(()), None

    def collect(self) -> pl.DataFrame:
        """Concatenate the remaining batches."""
        advice = "Request fewer lists or a smaller k, or iterate over the batches of stream() or execute()."
        check_memory(self.row_count * ROW_BYTES, f"A frame of up to {self.row_count:,} rows", advice)
        return pl.concat(self, rechunk=True)

    def _split_subjects(self, batch_size: int | None = None) -> list[slice]:
        """Without subjects there is one empty batch, so that the result has its columns."""
        return split_range(self._subject_count, min(batch_size or self._batch_size, self._batch_size)) or [slice(0, 0)]

    def _log_notes(self) -> None:
        for note, count in self.notes.items():
            logging.getLogger(__package__).warning("%s: %s", note, f"{count:,}")
        for label, ids in self.unknown_ids.items():
            examples = ", ".join(repr(unknown_id[:MAX_LOGGED_ID_LENGTH]) for unknown_id in ids[:MAX_LOGGED_IDS])
            ellipsis = ", ..." if len(ids) > MAX_LOGGED_IDS else ""
            logging.getLogger(__package__).warning("unknown ids in %s: %s%s", label, examples, ellipsis)


def merge_in_user_order(frames: list[pl.DataFrame], user_ids: pl.Series) -> pl.DataFrame:
    """Merge frames whose `user` column indexes `user_ids`, in that order, and replace the indices with the ids."""
    merged = frames[0] if len(frames) == 1 else pl.concat(frames).sort("user", maintain_order=True)
    return merged.replace_column(merged.get_column_index("user"), user_ids[merged["user"]].alias("user"))
