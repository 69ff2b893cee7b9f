"""Workers that run in this process, and comparisons of what a cluster has loaded."""

import pickle

import cloudpickle
import numpy as np

from kinrec.utils.serialization import serialize
from kinrec.utils.workers import Workers


class PicklingWorkers(Workers):
    """Their functions are pickled, as those of a cluster are."""

    is_remote, count = True, 2

    def __init__(self):
        self.functions, self.results = [], []

    def create_submitter(self, function):
        self.functions.append(cloudpickle.dumps(function))
        remote_function = pickle.loads(self.functions[-1])

        def run_task(*arguments):
            self.results.append(remote_function(*arguments))
            return self.results[-1]

        return super().create_submitter(run_task)


def is_mapped(array):
    return isinstance(array.base, np.memmap)


def assert_equal_datasets(actual, expected):
    """Compare all that a model file stores, which includes the arrays that are shared, and all that is reported."""
    (actual_tree, actual_arrays), (expected_tree, expected_arrays) = (
        serialize(data.interactions) for data in (actual, expected)
    )
    assert actual_tree == expected_tree
    for name, array in expected_arrays.items():
        np.testing.assert_array_equal(actual_arrays[name], array, name, strict=True)
    assert actual.to_frame().equals(expected.to_frame())
    for first, second in zip(actual.fitted_data.vocabularies, expected.fitted_data.vocabularies, strict=True):
        assert first.ids.equals(second.ids, check_dtypes=True)
    for name in "notes", "findings", "read_options", "table_descriptions":
        assert getattr(actual, name) == getattr(expected, name)
