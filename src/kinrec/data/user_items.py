"""Detecting a domain whose items are users, in which nobody may be recommended to themselves."""

from collections.abc import Iterable

import numpy as np

from kinrec.data.ids import UNKNOWN_INDEX, Vocabulary
from kinrec.utils.arrays import SparseMatrix, count_column_entries, count_row_entries

#: At least this fraction of the smaller vocabulary must also be in the other one.
MIN_SHARED_FRACTION = 0.5
#: Numbered users and items coincide by chance. They are the same entities only if no user has their own number as
#: an item although chance would give this many such pairs, which has a probability below 2%.
MIN_EXPECTED_SELF_PAIRS = 4
#: Or if at least this fraction of the pairs is reciprocal, and this many times more than by chance.
MIN_RECIPROCAL_FRACTION, MIN_RECIPROCITY_LIFT = 0.2, 5
SAMPLE_SIZE = 200


def find_user_item_domains(
    users: Vocabulary, catalogs: Iterable[Vocabulary], matrices: Iterable[SparseMatrix]
) -> tuple[int, ...]:
    """Return the indices of the domains whose item ids name the same entities as the ids of `users`."""
    domains = enumerate(zip(catalogs, matrices, strict=True))
    return tuple(index for index, (items, matrix) in domains if _are_items_users(users, items, matrix))


def _are_items_users(users: Vocabulary, items: Vocabulary, matrix: SparseMatrix) -> bool:
    smaller, larger = sorted([users, items], key=len)
    sample = smaller.text.gather_every(len(smaller) // SAMPLE_SIZE + 1)
    is_shared = larger.find_indices(sample) != UNKNOWN_INDEX
    if is_shared.mean() < MIN_SHARED_FRACTION:
        return False
    if not sample.filter(is_shared).str.contains(r"^-?[\d.]+$").all():
        return True
    item_user_indices = users.get_indices(items.ids)
    is_user = item_user_indices != UNKNOWN_INDEX
    # For each item that is a user, the number of their pairs as a user times that as an item.
    degree_products = count_row_entries(matrix)[item_user_indices[is_user]] * count_column_entries(matrix)[is_user]
    expected_self_pairs = degree_products.sum() / matrix.nnz
    if np.any(matrix[item_user_indices[is_user], np.flatnonzero(is_user)]):
        return False
    if np.minimum(degree_products / matrix.nnz, 1).sum() >= MIN_EXPECTED_SELF_PAIRS:
        return True
    own_items = items.get_indices(users.ids)
    entries = np.arange(0, matrix.nnz, matrix.nnz // SAMPLE_SIZE + 1)
    source_items = own_items[matrix.indptr.searchsorted(entries, "right") - 1]
    targets = item_user_indices[matrix.indices[entries]]
    if not (is_reversible := (targets != UNKNOWN_INDEX) & (source_items != UNKNOWN_INDEX)).any():
        return False
    reciprocal_fraction = np.count_nonzero(matrix[targets[is_reversible], source_items[is_reversible]]) / len(entries)
    expected_fraction = expected_self_pairs**2 / matrix.nnz
    return bool(reciprocal_fraction >= max(MIN_RECIPROCAL_FRACTION, MIN_RECIPROCITY_LIFT * expected_fraction))
