"""Print, as JSON, RecBole's seconds for an epoch of BPR and of CDAE, and for one full-ranking evaluation.

RecBole pins old libraries, so the suite `baseline-speed` runs this with the interpreter of another environment.
"""

import json
import sys
import timeit
from functools import partial
from typing import Any

import numpy as np

# RecBole 1.2.1 still reads names that NumPy 2 removed.
vars(np).update(float_=np.float64, complex_=np.complex128, unicode_=np.str_)

from recbole.config import Config  # noqa: E402
from recbole.data import create_dataset, data_preparation  # noqa: E402
from recbole.trainer import Trainer  # noqa: E402
from recbole.utils import get_model  # noqa: E402

SETTINGS = {
    "data_path": ".",
    "benchmark_filename": ["train", "valid", "test"],
    "use_gpu": False,
    "metrics": ["NDCG", "Recall", "Precision", "Hit", "MRR"],
    "valid_metric": "NDCG@10",
    # The default of 4,096 scores would rank one user at a time.
    "eval_batch_size": 10_000_000,
}


def create_trainer(model_name: str) -> tuple[Any, Any, Any]:
    """Return RecBole's trainer, training loader and test loader."""
    config = Config(model=model_name, dataset="interactions", config_dict=SETTINGS)
    train_loader, _, test_loader = data_preparation(config, create_dataset(config))
    trainer = Trainer(config, get_model(model_name)(config, train_loader.dataset))
    trainer.eval_collector.data_collect(train_loader)
    return trainer, train_loader, test_loader


def main() -> None:
    del sys.argv[1:]
    seconds = {}
    for name in "BPR", "CDAE":
        trainer, train_loader, test_loader = create_trainer(name)
        seconds[name.lower()] = timeit.timeit(partial(trainer._train_epoch, train_loader, 0), number=1)
        if name == "BPR":
            evaluate = partial(trainer.evaluate, test_loader, load_best_model=False)
            seconds["evaluation"] = timeit.timeit(evaluate, number=1)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
