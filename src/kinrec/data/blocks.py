"""Splitting a long log into blocks, so that temporary arrays stay small enough for the CPU's cache."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from kinrec.utils.arrays import IntArray

Block = TypeVar("Block")
Result = TypeVar("Result")

BLOCK_SIZE = 2**18


def map_row_blocks(compute_block: Callable[[slice], NDArray[Any]], row_count: int) -> NDArray[Any]:
    """Concatenate the results of `compute_block`, which has one element for each row of a slice."""
    first_rows, *later_blocks = slice_blocks(row_count)
    first_results = compute_block(first_rows)
    if not later_blocks:
        return first_results
    results = np.empty(row_count, first_results.dtype)
    results[first_rows] = first_results
    for rows in later_blocks:
        results[rows] = compute_block(rows)
    return results


def slice_blocks(row_count: int) -> list[slice]:
    """Return at least one slice, each of at most BLOCK_SIZE rows."""
    return [slice(start, min(start + BLOCK_SIZE, row_count)) for start in range(0, max(row_count, 1), BLOCK_SIZE)]


def map_blocks(function: Callable[[Block], Result], blocks: Sequence[Block]) -> list[Result]:
    """Call `function` with each of `blocks`, on as many threads as Polars reads tables with."""
    if len(blocks) == 1:
        return [function(blocks[0])]
    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        return list(pool.map(function, blocks))


def split_users(indptr: IntArray) -> list[slice]:
    """Split the users into ranges of about BLOCK_SIZE events. `indptr` has the index of each one's first event."""
    return split_rows(indptr, BLOCK_SIZE)


def split_rows(indptr: IntArray, entry_count: int) -> list[slice]:
    """Split the rows that start at `indptr` into at least one range, each of about `entry_count` entries."""
    starts = np.unique(np.searchsorted(indptr[:-1], np.arange(0, indptr[-1] + 1, entry_count))).tolist()
    return [slice(start, stop) for start, stop in pairwise([*starts, len(indptr) - 1]) if stop > start or not start]


def partition_events(users: IntArray) -> list[IntArray]:
    """Return the ascending event indices of each of several ascending ranges of user indices."""
    width = int(users.max(initial=0)) // (len(users) // BLOCK_SIZE + 1) + 1
    partitions = map_row_blocks(lambda rows: (users[rows] // width).astype(np.uint16), len(users))
    order = np.argsort(partitions, kind="stable")
    ends = np.searchsorted(partitions, np.arange(1, partitions.max(initial=0) + 1, dtype=np.uint16), sorter=order)
    return np.split(order, ends)
