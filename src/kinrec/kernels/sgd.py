"""Stochastic gradient descent on `user · item + bias`, in place. It is single-threaded, and so reproducible.

`users` has shape (users, dim), `items` (items, dim) and `bias` (items,). An item index below 0 is padding.
"""

import numpy as np

from kinrec.kernels.prefetch import PREFETCH_DISTANCE, prefetch_row
from kinrec.kernels.runtime import compile_kernel
from kinrec.utils.arrays import FloatArray, IntArray


@compile_kernel
def run_pairwise_sgd(
    users: FloatArray, items: FloatArray, bias: FloatArray, user_indices: IntArray, positives: IntArray,
    negatives: IntArray, scales: FloatArray, learning_rate: float, regularization: float,
) -> None:  # fmt: skip
    """Take a step on -log σ(scale · (positive score - negative score)) for each of `user_indices`."""
    decay = np.float32(1 - learning_rate * regularization)
    for index, user in enumerate(user_indices):
        prefetch_index = min(index + PREFETCH_DISTANCE, len(user_indices) - 1)
        prefetch_row(users, user_indices[prefetch_index])
        for item in positives[prefetch_index], negatives[prefetch_index]:
            prefetch_row(items, item)
            prefetch_row(bias, item)
        positive, negative = positives[index], negatives[index]
        if positive < 0 or negative < 0:
            continue
        margin = bias[positive] - bias[negative]
        for f in range(users.shape[1]):
            margin += users[user, f] * (items[positive, f] - items[negative, f])
        step = np.float32(learning_rate * scales[index] / (1 + np.exp(scales[index] * margin)))
        for f in range(users.shape[1]):
            user_value, positive_value, negative_value = users[user, f], items[positive, f], items[negative, f]
            users[user, f] = decay * user_value + step * (positive_value - negative_value)
            items[positive, f] = decay * positive_value + step * user_value
            items[negative, f] = decay * negative_value - step * user_value
        bias[positive], bias[negative] = decay * bias[positive] + step, decay * bias[negative] - step


@compile_kernel
def run_pointwise_sgd(
    users: FloatArray, items: FloatArray, bias: FloatArray, user_indices: IntArray, item_indices: IntArray,
    learning_rate: float, regularization: float, logistic: bool,
) -> None:  # fmt: skip
    """Take a step for each element of `item_indices`, with shape (samples, 1 + negatives). Column 0 has the label 1.

    The loss is binary cross-entropy if `logistic`, and otherwise the squared error, which does not update `bias`.
    """
    decay = np.float32(1 - learning_rate * regularization)
    for index, user in enumerate(user_indices):
        prefetch_index = min(index + 1, len(user_indices) - 1)
        prefetch_row(users, user_indices[prefetch_index])
        for position in range(item_indices.shape[1]):
            item = item_indices[index, position]
            prefetch_row(items, item_indices[prefetch_index, position])
            if item < 0:
                continue
            score = bias[item]
            for f in range(users.shape[1]):
                score += users[user, f] * items[item, f]
            step = np.float32(learning_rate * ((position == 0) - (1 / (1 + np.exp(-score)) if logistic else score)))
            for f in range(users.shape[1]):
                user_value, item_value = users[user, f], items[item, f]
                users[user, f] = decay * user_value + step * item_value
                items[item, f] = decay * item_value + step * user_value
            if logistic:
                bias[item] += step
