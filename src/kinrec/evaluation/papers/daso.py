"""The experiments of section 3 of the DASO paper."""

import math
from collections import Counter
from functools import partial
from itertools import product

import numpy as np
import polars as pl

from kinrec.data.splits import TRAIN
from kinrec.evaluation.papers.ablations import ABLATION_CAPTION, format_ablation_table
from kinrec.evaluation.papers.claims import Claim
from kinrec.evaluation.papers.experiment_suite import (
    CUTOFFS,
    EPOCH_LIMIT_NOTE,
    ExperimentResult,
    ExperimentSuite,
    Paper,
    Section,
    evaluate_ordering_claim,
    format_values,
)
from kinrec.evaluation.papers.published import DASO_TABLE_2
from kinrec.evaluation.papers.social_baselines import SOCIAL_BASELINE_SEARCHES
from kinrec.evaluation.protocol import EvaluationProtocol
from kinrec.evaluation.text_tables import TextTable
from kinrec.models.daso.config import GAME_SPACE
from kinrec.training.search import TuningSpace
from kinrec.utils.arrays import IntArray

PRECISION_METRICS, NDCG_METRICS = ([(metric, k) for k in CUTOFFS] for metric in ("precision", "ndcg"))
#: GraphRec's default `max_epochs` would end its training before early stopping does.
GRAPHREC = "graphrec max_epochs=100"
BASELINES = ("bpr", "irgan", "sbpr", "socialmf", "deepsor", GRAPHREC)
PAPER_DASO = "daso preset=paper"
#: The paper's model with a hierarchical softmax, for the experiments that need many fits.
HIERARCHICAL_DASO = f"{PAPER_DASO} min_item_users=8 dim=64"
#: No close verdict depends on these.
SINGLE_SEED_MODELS = (GRAPHREC, HIERARCHICAL_DASO, "popular", "ials", "daso")
FIGURE_3_TITLE = "Figure 3: the cycle weight"
CYCLE_WEIGHTS = (0, 0.5, 1, 10, 50, 100, 200, 500)
ABLATIONS = {"No social game": "social_weight=0", "No cycle loss": "cycle_weight=0"}
#: The fraction of the test users, by their number of training interactions, that counts as having few.
LEAST_ACTIVE_FRACTION = 0.2
#: The first trial of a search has the default `dim` of 64, and the others the baselines' upper bound.
WIDE_GAME_SPACE: TuningSpace = {**GAME_SPACE, "dim": (128,)}
SEARCHES: dict[str, TuningSpace | None] = {
    **SOCIAL_BASELINE_SEARCHES,
    "irgan": {**WIDE_GAME_SPACE, "pretrain_epochs": (0, 5)},
    PAPER_DASO: WIDE_GAME_SPACE,
}


def run_table_2(suite: ExperimentSuite) -> Section:
    blocks, tables = [], []
    for name, split in suite.splits.items():
        results = {spec: suite.run_seeds(split, spec) for spec in (*BASELINES, PAPER_DASO) if spec != GRAPHREC}
        results |= {spec: suite.run_model(split, spec) for spec in SINGLE_SEED_MODELS}
        tables.append(results)
        published = DASO_TABLE_2.get(name, {})
        for domain in results[PAPER_DASO].user_metrics:
            rows = [
                _format_row(result, domain, published.get(spec) or published.get(spec.split()[0]))
                for spec, result in results.items()
            ]
            header = ["Model", "Precision", "NDCG", "Paper's precision", "Paper's NDCG"]
            blocks.append(TextTable(suite.format_caption(name, "at 3 / 5 / 10"), header, rows).to_markdown())

    evaluate_claim, shallow_models = partial(evaluate_ordering_claim, tables), ("sbpr", "socialmf")
    deep_pairs = product(["deepsor", GRAPHREC], shallow_models)
    claims = [
        evaluate_claim("SBPR and SocialMF beat BPR", *product(shallow_models, ["bpr"])),
        evaluate_claim("DeepSoR and GraphRec mostly beat those two", *deep_pairs, allow_losses=True),
        evaluate_claim("IRGAN beats BPR", ("irgan", "bpr")),
        evaluate_claim("DASO beats every baseline", *product([PAPER_DASO], BASELINES)),
    ]
    return Section("Table 2: all models", [*blocks, EPOCH_LIMIT_NOTE], claims)


def _format_row(result: ExperimentResult, domain: str, published: tuple[float, ...] | None) -> list[str]:
    published_cells = [format_values(published[:3]), format_values(published[3:])] if published else ["", ""]
    precisions = format_values(result.compute_mean(domain, metric) for metric in PRECISION_METRICS)
    return [f"`{result.label}`", precisions, result.format_cell(domain, NDCG_METRICS), *published_cells]


def run_figure_3(suite: ExperimentSuite) -> Section:
    from kinrec.evaluation import charts

    metric, rows, plots, series = PRECISION_METRICS[0], [], {}, []
    for name, split in suite.select_splits("ciao", "lastfm").items():
        results = {
            weight: suite.run_model(split, f"{HIERARCHICAL_DASO} cycle_weight={weight}") for weight in CYCLE_WEIGHTS
        }
        domain = next(iter(results[100].user_metrics))
        rows.append([name, *(result.format_cell(domain, [metric]) for result in results.values())])
        precisions = [result.compute_mean(domain, metric) for result in results.values()]
        series.append((results, precisions[1:]))  # The paper's claims are about λ > 0.
        points = pl.DataFrame({"model": HIERARCHICAL_DASO, "weight": list(map(str, results)), "value": precisions})
        titles = "The cycle weight λ", "Precision@3"
        plots[name] = charts.render_line_chart(points, "weight", "value", titles, is_ordinal=True)
    if not series:
        return Section(FIGURE_3_TITLE)

    def compare_weights(text: str, *weights: float) -> Claim:
        pairs = ((results[100], results[weight]) for results, _ in series for weight in weights)
        return Claim.from_differences(text, (case for a, b in pairs for case in a.compute_differences(b, metric)))

    claims = [
        compare_weights("The cycle loss helps: λ = 100 beats 0", 0),
        compare_weights("λ = 100 beats 0.5 and 500", 0.5, 500),
        Claim.from_stability("DASO depends only weakly on λ", [precisions for _, precisions in series]),
    ]
    header = ["Dataset", *(f"λ = {weight}" for weight in CYCLE_WEIGHTS)]
    table = TextTable(f"Precision at 3 of `{HIERARCHICAL_DASO}`.", header, rows)
    return Section(FIGURE_3_TITLE, [table.to_markdown()], claims, plots)


def run_ablations(suite: ExperimentSuite) -> Section:
    blocks = []
    for name, split in suite.select_splits("ciao", "lastfm").items():
        full = suite.run_seeds(split, HIERARCHICAL_DASO)
        pairs = {
            label: (suite.run_seeds(split, f"{HIERARCHICAL_DASO} {setting}"), full)
            for label, setting in ABLATIONS.items()
        }
        blocks.append(format_ablation_table(suite.format_caption(name, ABLATION_CAPTION), pairs))
        caption = f"{name}: the same for the {LEAST_ACTIVE_FRACTION:.0%} of users with the fewest interactions."
        blocks.append(format_ablation_table(caption, pairs, _select_least_active_users(full.protocol)))
    return Section(f"Ablations of `{HIERARCHICAL_DASO}`", blocks)


def _select_least_active_users(protocol: EvaluationProtocol) -> dict[str, IntArray]:
    """Return, by domain, their positions among the evaluated users."""
    train, positions = protocol.split.get_partition_frame(TRAIN), dict[str, IntArray]()
    for domain, users in protocol.users.items():
        counts = Counter(train.filter(domain=domain)["user"].cast(pl.String))
        order = np.argsort([counts[user] for user in users], kind="stable")
        positions[domain] = order[: math.ceil(LEAST_ACTIVE_FRACTION * len(order))]
    return positions


EXPERIMENTS = {"table-2": run_table_2, "figure-3": run_figure_3, "ablations": run_ablations}
FALLBACKS = {"ciao": "lastfm", "epinions": "lastfm"}
PAPER = Paper("DASO", ("ciao", "epinions", "lastfm"), "random", None, EXPERIMENTS, SEARCHES, FALLBACKS)
