"""`kinrec.check`: dataset statistics, and the data problems that degrade a model without raising an error."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self, Unpack

import numpy as np
import polars as pl

from kinrec.data.dataset import Dataset, Finding
from kinrec.data.event_columns import hash_rows
from kinrec.data.input_tables import Tables
from kinrec.data.interactions import InteractionMatrices
from kinrec.data.load import build_dataset
from kinrec.data.overlap import count_user_domains
from kinrec.data.read_options import LoadOptions
from kinrec.data.readers.tables import TableInput
from kinrec.data.splits import subsample_rows
from kinrec.utils.arrays import (
    FloatArray,
    IntArray,
    SparseMatrix,
    count_column_entries,
    count_row_entries,
    get_row_indices,
    hstack_matrices,
    take_rows,
)
from kinrec.utils.errors import KinrecError
from kinrec.utils.forks import check_fork_safety
from kinrec.utils.keywords import reject_unknown_keywords

MAX_SAMPLED_LINKS, MAX_SAMPLED_ITEMS, MIN_LINKS = 50_000, 200, 100
#: Linked users of real graphs are 1.25 to 3 times as similar as shuffled pairs. With most ids wrong, that is 1.1.
MIN_HOMOPHILY_LIFT = 1.18
#: Duplicate items have identical sets of at least this many users. By chance, 0.03% of the items have a duplicate.
MIN_DUPLICATE_USERS, MIN_DUPLICATE_FRACTION, MIN_DUPLICATE_COUNT = 3, 0.005, 6
#: Degree distributions are checked only in a domain with at least this many interactions.
MIN_INTERACTIONS = 1000
LEVEL_ORDER = ("error", "warning", "note")


@dataclass(frozen=True)
class Checkup:
    """The result of `kinrec.check`. Print it for a report."""

    summary: str
    findings: tuple[Finding, ...]

    @property
    def serious(self) -> list[Finding]:
        """The errors and warnings."""
        return [finding for finding in self.findings if finding.level != "note"]

    def __repr__(self) -> str:
        verdict = [] if self.serious else ["Found nothing serious."]
        return "\n".join([self.summary, "", *map(str, self.findings), *verdict])


@dataclass(frozen=True)
class LinkHomophily:
    """The cosine similarities of linked users' items, and those of the same users in shuffled pairs."""

    linked_similarities: FloatArray
    shuffled_similarities: FloatArray

    @classmethod
    def from_interactions(cls, interactions: InteractionMatrices) -> Self | None:
        """Return None if fewer than `MIN_LINKS` links join two users with interactions."""
        rng, matrix = np.random.default_rng(0), hstack_matrices(interactions.domains)
        sources, targets = get_row_indices(interactions.followees), interactions.followees.indices
        is_active = count_row_entries(matrix) > 0
        if len(usable_links := np.flatnonzero(is_active[sources] & is_active[targets])) < MIN_LINKS:
            return None
        sample = rng.choice(usable_links, min(MAX_SAMPLED_LINKS, len(usable_links)), replace=False)
        user_indices, endpoints = np.unique([sources[sample], targets[sample]], return_inverse=True)
        matrix = subsample_rows(take_rows(matrix, user_indices), MAX_SAMPLED_ITEMS, rng)
        source_rows, target_rows = endpoints.reshape(2, -1)
        shuffled_targets = rng.permutation(target_rows)
        is_distinct = source_rows != shuffled_targets
        return cls(
            _compute_cosines(matrix, source_rows, target_rows),
            _compute_cosines(matrix, source_rows[is_distinct], shuffled_targets[is_distinct]),
        )

    @property
    def is_negligible(self) -> bool:
        """Whether the lift is too small or within noise. False if shuffled pairs share almost nothing or all."""
        linked, shuffled = self.linked_similarities, self.shuffled_similarities
        standard_error = np.sqrt(linked.var() / len(linked) + shuffled.var() / len(shuffled))
        is_measurable = np.count_nonzero(shuffled) >= 20 and shuffled.mean() < 0.8
        min_gain = max((MIN_HOMOPHILY_LIFT - 1) * shuffled.mean(), 2 * standard_error)
        return bool(is_measurable and linked.mean() - shuffled.mean() < min_gain)

    def __str__(self) -> str:
        linked, shuffled = self.linked_similarities, self.shuffled_similarities
        text = f"{np.mean(linked > 0):.1%} of linked users share an item"
        text += f", against {np.mean(shuffled > 0):.1%} of shuffled pairs"
        return (
            f"{text}, and they are {linked.mean() / shuffled.mean():.2f} times as similar" if shuffled.any() else text
        )


@reject_unknown_keywords
def check(tables: Tables | Dataset, links: TableInput | None = None, **options: Unpack[LoadOptions]) -> Checkup:
    """Describe tables and report likely data problems. Takes the arguments of `kinrec.load`, or its result."""
    check_fork_safety()
    if isinstance(tables, Dataset) and (links is not None or options):
        raise KinrecError("This data is loaded already. Give links and options to kinrec.load.")
    data = tables if isinstance(tables, Dataset) else build_dataset(tables, links, **options)
    homophily = None if data.links is None else LinkHomophily.from_interactions(data.interactions)
    lines = [data.summary(), *_format_statistics(data)]
    findings = list(data.findings)
    for run_check in _check_duplicate_items, _check_degrees, _check_user_ids, _check_time_units, _check_user_items:
        findings += run_check(data)
    if homophily and homophily.is_negligible:
        advice = "Check that the links number their users as the interactions do, or fit without them."
        findings.append(Finding("warning", f"The links carry next to no signal: {homophily}. {advice}"))
    elif homophily:
        lines.append(f"links: {homophily}")
    return Checkup("\n".join(lines), tuple(sorted(findings, key=lambda finding: LEVEL_ORDER.index(finding.level))))


def _format_statistics(data: Dataset) -> Iterator[str]:
    domain_counts = count_user_domains(list(data.domain_user_indices.values()), len(data.users))
    is_linked = np.zeros(len(data.users), bool)
    for endpoint in () if data.links is None else data.links:
        is_linked[endpoint.to_numpy()] = True
    for (name, user_indices), matrix in zip(data.domain_user_indices.items(), data.interactions.domains, strict=True):
        item_degrees = count_column_entries(matrix)
        sparsity = 1 - matrix.nnz / (len(user_indices) * matrix.shape[1])
        user_degree, item_degree = (
            np.median(count_row_entries(matrix)[user_indices]),
            np.median(item_degrees[item_degrees > 0]),
        )
        degrees = f"the median user has {user_degree:g} interactions, the median item {item_degree:g}"
        yield f"{name}: sparsity {sparsity:.3%}; {degrees}"
        masks = {"in another domain": domain_counts[user_indices] > 1} if len(data.domains) > 1 else {}
        masks |= {} if data.links is None else {"in the links": is_linked[user_indices]}
        if overlaps := [f"{mask.sum():,} ({mask.mean():.1%}) are {label}" for label, mask in masks.items()]:
            yield f"{name}: user overlap: {', and '.join(overlaps)}"
    if data.links is not None:
        is_active = domain_counts[is_linked] > 0
        active_users = f"{is_active.sum():,} of {len(is_active):,} ({is_active.mean():.1%})"
        yield f"links: user overlap: {active_users} have interactions"


def _compute_cosines(matrix: SparseMatrix, first_rows: IntArray, second_rows: IntArray) -> FloatArray:
    """Return the cosine similarity of each pair of rows of the binary `matrix`."""
    shared_counts = take_rows(matrix, first_rows).multiply(take_rows(matrix, second_rows)).sum(axis=1)
    degrees = count_row_entries(matrix)
    return np.asarray(shared_counts / np.sqrt(degrees[first_rows] * degrees[second_rows]))


def _check_duplicate_items(data: Dataset) -> Iterator[Finding]:
    """Report items that have exactly the users of an item in another domain."""
    if len(data.domains) < 2:
        return
    frames = []
    for (name, user_indices), matrix in zip(data.domain_user_indices.items(), data.interactions.domains, strict=True):
        user_set_hashes, degrees = np.zeros(matrix.shape[1], np.uint64), count_column_entries(matrix)
        np.add.at(user_set_hashes, matrix.indices, hash_rows([get_row_indices(matrix)]))
        # Items that nearly every user has are identical for that reason alone.
        item_indices = np.flatnonzero((degrees >= MIN_DUPLICATE_USERS) & (degrees <= len(user_indices) // 2))
        columns = {"item": item_indices, "users": user_set_hashes[item_indices], "degree": degrees[item_indices]}
        frames.append(pl.DataFrame(columns).with_columns(domain=pl.lit(name)))
    items = pl.concat(frames)
    duplicates = items.filter(pl.col("domain").n_unique().over("users") > 1)
    if len(duplicates) < max(MIN_DUPLICATE_COUNT, MIN_DUPLICATE_FRACTION * len(items)):
        return
    duplicates = duplicates.sort("degree", "users", "domain", "item", descending=[True, False, False, False])
    pair = (
        duplicates.filter(users=duplicates["users"].head(1)).unique("domain", keep="first", maintain_order=True).head(2)
    )
    example = " and ".join(
        f"{data.items[name].text[item]!r} in {name}" for name, item in pair.select("domain", "item").rows()
    )
    yield Finding(
        "warning",
        f"{len(duplicates):,} items have a duplicate in another domain, with exactly the same users: {example} both "
        f"have the same {pair['degree'][0]:,}. Each pair is probably one product listed twice, so users will be "
        "recommended items that they have, and joint models will score too well. Keep each product in one domain.",
    )


def _check_degrees(data: Dataset) -> Iterator[Finding]:
    for (name, user_indices), matrix in zip(data.domain_user_indices.items(), data.interactions.domains, strict=True):
        if matrix.nnz < MIN_INTERACTIONS:
            continue
        user_degrees = count_row_entries(matrix)
        for role, degrees in ("user", user_degrees[user_indices]), ("item", count_column_entries(matrix)):
            if np.mean(degrees == 1) > 0.98:
                advice = f"Does the {role} column hold order or event ids?"
                yield Finding(
                    "note", f"{name}: nearly every {role} has one interaction, so there is little to learn. {advice}"
                )
        if user_degrees.max() > matrix.nnz / 10 and len(user_indices) >= 100:
            user_id, fraction = data.users.text[int(user_degrees.argmax())], user_degrees.max() / matrix.nnz
            advice = "Is it a bot, or a shared guest account?"
            yield Finding("note", f"{name}: the user {user_id!r} has {fraction:.0%} of the interactions. {advice}")


def _check_user_ids(data: Dataset) -> Iterator[Finding]:
    user_ids = data.users.text
    if len(colliding_ids := user_ids.filter(user_ids.str.normalize("NFKC").str.to_lowercase().is_duplicated())):
        yield Finding(
            "note",
            f"{len(colliding_ids):,} user ids, such as {colliding_ids[0]!r}, differ from another only in letter case "
            "or in the encoding of accents. They count as different users.",
        )


def _check_time_units(data: Dataset) -> Iterator[Finding]:
    """Calendar times are converted to one unit on reading. Ordinal times cannot be."""
    times = {name: domain.events.latest_time for name, domain in data.domains.items() if domain.events.latest_time > 0}
    if times and max(times.values()) > 100 * min(times.values()):
        earliest, *_, latest = sorted(times, key=times.__getitem__)
        yield Finding(
            "warning",
            f"The times of {earliest} and {latest} seem to be in different units, so all events of one count as the "
            "latest. Give dates, or ignore the times with --column timestamp=.",
        )


def _check_user_items(data: Dataset) -> Iterator[Finding]:
    names = list(data.items)
    for index in data.events.user_item_domains:
        yield Finding(
            "note",
            f"{names[index]}: the items are users, so nobody is recommended to themselves. To rank people with `kinrec "
            "friends`, also give the table as --links, with --column source=NAME --column target=NAME.",
        )
