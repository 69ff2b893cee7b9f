"""The experiments of section IV of the CAL paper, on other subsets of Douban and Amazon, as its own are not public."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import combinations, product
from math import expm1, log
from statistics import fmean
from typing import Any, TypeAlias

import polars as pl

from kinrec.evaluation.papers.ablations import ABLATION_CAPTION, format_ablation_table
from kinrec.evaluation.papers.claims import Claim
from kinrec.evaluation.papers.experiment_suite import (
    EPOCH_LIMIT_NOTE,
    PRIMARY_METRIC,
    ExperimentResult,
    ExperimentSuite,
    Paper,
    Section,
    evaluate_ordering_claim,
    format_values,
)
from kinrec.evaluation.papers.published import CAL_TABLE_2, CAL_TABLE_4
from kinrec.evaluation.text_tables import TextTable
from kinrec.training.search import TuningSpace
from kinrec.utils.arrays import FloatArray

DOUBAN, AMAZON, THREE_DOMAINS = "douban-book-music", "amazon-movie-music", "epinions-3"
METRICS = (("hit_rate", 10), PRIMARY_METRIC, ("mrr", 10))
METRICS_CAPTION = "HR / NDCG / MRR at 10"
AUTOENCODERS = ("cdae", "aae", "aae+", "aae++", "darec", "cal")
#: For each model of table II, the settings on which the claims are tested.
PAPER_SPECS = {"pmf": "pmf", "cmf": "cmf", **{name: f"{name} preset=paper" for name in AUTOENCODERS}}
BASELINES = tuple(name for name in PAPER_SPECS if name != "cal")
#: The models of table II that score pairs. Their default `max_epochs` ends training before convergence here.
PAIR_SPECS = {name: f"{name} max_epochs=80" for name in ("mlp", "conet")}
#: Every autoencoder has the same search.
SEARCHES: dict[str, TuningSpace] = {PAPER_SPECS[name]: {"regularization": (6, 16, 40, 100)} for name in AUTOENCODERS}
TRAIN_FRACTIONS = (0.2, 0.4, 0.6, 0.8, 1.0)
FIGURE_4_BASELINES = (PAPER_SPECS["cdae"], PAPER_SPECS["cmf"])
FIGURE_4_SPECS = ("popular", *FIGURE_4_BASELINES, PAPER_SPECS["cal"], "ials", "cal")
EMBEDDING_DIMS = (100, 200, 300, 400, 500)
FIGURE_5_SPECS = tuple(PAPER_SPECS[name] for name in ("cdae", "aae", "aae++", "cal"))
#: By row label, the ablated model and the full model.
ABLATIONS = {
    "No adversary": ("cal adversarial_weight=0", "cal"),
    "No cross reconstruction": ("cal cross_weight=0", "cal"),
    "No warm start": ("cal warm_start=false", "cal"),
    "`paper`, no adversary": ("cal preset=paper adversarial_weight=0", PAPER_SPECS["cal"]),
    "`paper`, no cross reconstruction": (PAPER_SPECS["aae++"], PAPER_SPECS["cal"]),
}

#: By dataset, the result of each model.
Tables: TypeAlias = Mapping[str, Mapping[str, ExperimentResult]]
#: By model, the result at each x value of a figure.
Series: TypeAlias = Mapping[str, Mapping[Any, ExperimentResult]]


def run_table_2(suite: ExperimentSuite) -> Section:
    blocks, tables = _run_table_2_rows(suite, {"popular": "popular"} | PAPER_SPECS)
    evaluate_claim = partial(evaluate_ordering_claim, tables.values())
    deep_pairs = ("cdae", "pmf"), ("darec", "cmf"), ("cal", "cmf")
    claims = [
        evaluate_claim("CMF and AAE++ beat their single-domain twins", ("cmf", "pmf"), ("aae++", "aae")),
        evaluate_claim("Deep models mostly rank better than shallow ones", *deep_pairs, allow_losses=True),
        evaluate_claim("AAE++ beats AAE+", ("aae++", "aae+")),
        evaluate_claim("CAL beats AAE++: cross reconstruction helps", ("cal", "aae++")),
        evaluate_claim("CAL beats DARec", ("cal", "darec")),
        evaluate_claim("CAL beats CDAE", ("cal", "cdae")),
        evaluate_claim("CAL beats the five autoencoders, PMF and CMF", *product(["cal"], BASELINES)),
    ]
    return Section("Table II: autoencoders and factor models", [*blocks, _format_cal_gains(tables)], claims)


def run_table_2_pairs(suite: ExperimentSuite) -> Section:
    blocks, tables = _run_table_2_rows(suite, PAIR_SPECS | {"cal": PAPER_SPECS["cal"]})
    claims = [
        evaluate_ordering_claim(tables.values(), "CoNet beats MLP", ("conet", "mlp")),
        evaluate_ordering_claim(tables.values(), "CAL beats MLP and CoNet", *product(["cal"], PAIR_SPECS)),
    ]
    return Section("Table II: pair networks", blocks, claims)


def _run_table_2_rows(suite: ExperimentSuite, specs: Mapping[str, str]) -> tuple[list[str], Tables]:
    """Return one Markdown table per dataset, and the results. `specs` maps a model's name to its specification."""
    blocks, tables = [], {}
    for name, split in suite.splits.items():
        results = tables[name] = {model: suite.run_seeds(split, spec) for model, spec in specs.items()}
        domains, published, rows = list(suite.get_protocol(split).users), CAL_TABLE_2.get(name), []
        for model, result in results.items():
            rows.append([f"`{specs[model]}`", *(result.format_cell(domain, METRICS) for domain in domains)])
            if published:
                values = published.get(model, ())
                rows[-1] += [format_values(values[:3]), format_values(values[3:])]
        header = ["Model", *domains, *(["Paper's movies", "Paper's books"] if published else [])]
        blocks.append(TextTable(suite.format_caption(name, METRICS_CAPTION), header, rows).to_markdown())
    return [*blocks, EPOCH_LIMIT_NOTE], tables


def _format_cal_gains(tables: Tables) -> str:
    """Return a Markdown table of CAL's relative gain over each baseline, as a geometric mean over domains."""
    rows = []
    for baseline in BASELINES:
        log_ratios = [_compute_log_ratio(results["cal"], results[baseline]) for results in tables.values()]
        rows.append([f"`{baseline}`", *(f"{expm1(value):+.1%}" for value in [*log_ratios, fmean(log_ratios)])])
    return TextTable("CAL's gain in NDCG@10:", ["Over", *tables, "Mean"], rows).to_markdown()


def _compute_log_ratio(result: ExperimentResult, baseline: ExperimentResult) -> float:
    result_mean, baseline_mean = (
        fmean(log(max(run.compute_mean(domain), 1e-12)) for domain in run.user_metrics) for run in (result, baseline)
    )
    return result_mean - baseline_mean


def run_figure_4(suite: ExperimentSuite) -> Section:
    section = Section("Figure 4: fewer rows in the target domain")
    gains, gain_increases = list[FloatArray](), list[FloatArray]()
    for name, full_split in suite.select_splits(DOUBAN, AMAZON).items():
        for domain in suite.get_protocol(full_split).users:
            splits = {f"{fraction:.0%}": full_split.subsample_domain(domain, fraction) for fraction in TRAIN_FRACTIONS}
            single_domain_splits = {key: split.select_relations([domain], links=False) for key, split in splits.items()}
            series = {
                spec: {
                    key: suite.run_model(split, spec, name)
                    for key, split in (single_domain_splits if spec == PAPER_SPECS["cdae"] else splits).items()
                }
                for spec in FIGURE_4_SPECS
            }
            _add_figure(section, suite, name, domain, series, "Training rows")
            for baseline in FIGURE_4_BASELINES:
                gains_by_fraction = dict(zip(splits, _compute_cal_gains(series, baseline, domain), strict=True))
                gains += gains_by_fraction.values()
                gain_increases.append(gains_by_fraction["40%"] - gains_by_fraction["100%"])
    for text, cases in (
        ("CAL leads at almost every sparsity", gains),
        ("Its lead mostly grows from 100% to 40% of the rows", gain_increases),
    ):
        section.claims.append(Claim.from_differences(text, cases, allow_losses=True))
    return section


def run_figure_5(suite: ExperimentSuite) -> Section:
    """The paper uses Amazon for this figure. Douban is faster to train on, and can be downloaded."""
    section = Section("Figure 5: the size of the code")
    for name, split in suite.select_splits(DOUBAN).items():
        series = {
            spec: {dim: suite.run_model(split, f"{spec} dim={dim}") for dim in EMBEDDING_DIMS}
            for spec in FIGURE_5_SPECS
        }
        cdae, _, aae_plus_plus, cal = series.values()
        domains = list(suite.get_protocol(split).users)
        for domain in domains:
            _add_figure(section, suite, name, domain, series, "Size")
        cal_gains = (
            gains
            for baseline, domain in product(FIGURE_5_SPECS[:-1], domains)
            for gains in _compute_cal_gains(series, baseline, domain)
        )
        aae_gains = aae_plus_plus[400].compute_differences(aae_plus_plus[100])
        cal_means = [[result.compute_mean(domain) for result in cal.values()] for domain in domains]
        section.claims.extend(
            [
                Claim.from_differences("CDAE falls from size 100 to 500", cdae[100].compute_differences(cdae[500])),
                Claim.from_differences("AAE++ underfits at size 100, beside 400", aae_gains),
                Claim.from_differences("CAL leads at every size", cal_gains),
                Claim.from_stability("CAL is stable across sizes", cal_means),
            ]
        )
    return section


def _compute_cal_gains(series: Series, baseline: str, domain: str) -> Iterator[FloatArray]:
    """Yield, for each x value, the per-user primary metric of the paper's CAL minus that of `baseline`."""
    for cal, other in zip(series[PAPER_SPECS["cal"]].values(), series[baseline].values(), strict=True):
        yield cal.user_metrics[domain][PRIMARY_METRIC] - other.user_metrics[domain][PRIMARY_METRIC]


def _add_figure(
    section: Section, suite: ExperimentSuite, dataset_name: str, domain: str, series: Series, x_title: str
) -> None:
    """Append the table and the line chart of `series` in `domain` to `section`."""
    from kinrec.evaluation import charts

    header = [x_title, *map(str, next(iter(series.values())))]
    rows = [
        [f"`{spec}`", *(result.format_cell(domain, METRICS[:2]) for result in results.values())]
        for spec, results in series.items()
    ]
    caption = suite.format_caption(dataset_name, f"HR / NDCG at 10 in {domain}")
    section.blocks.append(TextTable(caption, header, rows).to_markdown())
    points = pl.DataFrame(
        {"model": spec, "step": str(x_value), "value": result.compute_mean(domain)}
        for spec, results in series.items()
        for x_value, result in results.items()
    )
    plot_name = f"{dataset_name}-{''.join(filter(str.isalnum, domain))}"
    axis_titles = f"{x_title}: {domain} of {dataset_name}", "NDCG@10"
    section.plots[plot_name] = charts.render_line_chart(points, "step", "value", axis_titles, is_ordinal=True)


def run_table_4(suite: ExperimentSuite) -> Section:
    section = Section("Table IV: two domains against three")
    for name, split in suite.select_splits(THREE_DOMAINS).items():
        domains, rows, gains = tuple(suite.get_protocol(split).users), [], list[FloatArray]()
        domain_pairs = list(combinations(domains, 2))
        for spec in "popular", PAPER_SPECS["cal"], "ials", "cal":
            results = {
                pair: suite.run_model(split.select_relations(list(pair), links=False), spec, name)
                for pair in domain_pairs
            } | {domains: suite.run_model(split, spec)}
            for subset in [domains] if spec == "popular" else results:
                cells = (results[subset].format_cell(domain, METRICS) if domain in subset else "" for domain in domains)
                rows.append([f"`{spec}`", " + ".join(subset), *cells])
            if spec == PAPER_SPECS["cal"]:
                gains += [case for pair in domain_pairs for case in results[domains].compute_differences(results[pair])]
        for training_domains, published in CAL_TABLE_4.items():
            cells = (format_values(published.get(domain, ())) for domain in domains)
            rows.append(["The paper, on Amazon", training_domains, *cells])
        caption = suite.format_caption(name, METRICS_CAPTION)
        section.blocks.append(TextTable(caption, ["Model", "Domains", *domains], rows).to_markdown())
        section.claims.append(Claim.from_differences("Three domains mostly beat two", gains, allow_losses=True))
    return section


def run_ablations(suite: ExperimentSuite) -> Section:
    blocks = []
    for name, split in suite.select_splits(DOUBAN, AMAZON).items():
        pairs = {
            label: (suite.run_model(split, ablated_spec), suite.run_model(split, full_spec))
            for label, (ablated_spec, full_spec) in ABLATIONS.items()
        }
        blocks.append(format_ablation_table(suite.format_caption(name, ABLATION_CAPTION), pairs))
    return Section("Ablations", blocks)


EXPERIMENTS = {
    "table-2": run_table_2,
    "table-2-pairs": run_table_2_pairs,
    "figure-4": run_figure_4,
    "figure-5": run_figure_5,
    "table-4": run_table_4,
    "ablations": run_ablations,
}
PAPER = Paper(
    "CAL",
    (DOUBAN, AMAZON, THREE_DOMAINS),
    "leave-one-out",
    99,
    EXPERIMENTS,
    SEARCHES,
    search_fallbacks={AMAZON: DOUBAN, THREE_DOMAINS: DOUBAN},
    uses_links=False,
)
