"""The `kinrec demo` command."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import kinrec
from kinrec.cli.compare import print_verdict
from kinrec.cli.terminal import print_table, print_text_table
from kinrec.utils.errors import MissingExtraError
from kinrec.utils.files import check_new_directory, check_writable, make_directory, write_text

if TYPE_CHECKING:
    import polars as pl

    from kinrec.data.sources.synthetic import Shop

#: The models that are compared with the default one.
MODEL_NAMES = ("popular", "ials", "daso", "cal")
#: The attributes of `Shop` that --tables writes.
TABLE_NAMES = ("log", "products", "events", "items", "purchases", "follows")
TEST_DAY_COUNT = 14
#: Fewer than the default for a small log, to leave time for the first run's compilation of the kernels.
FOLD_COUNT = 4
PREFACE = "The data is synthetic: every shopper, item and event is generated. Run `kinrec compare` on your own."
EXAMPLE_DOMAIN, EXAMPLE_ITEM_COUNT = "books", 3
#: By the `basis` of a recommendation, the description of its example user.
USER_DESCRIPTIONS = {
    "history": "has browsed books",
    "other-domains": "has browsed no books, but other things",
    "friends": "has no events, but follows others",
}
SESSION_ITEMS = ("Space Novel 1", "Ocean Atlas 2")
NEW_ITEM = {
    "item": "Dragon Novel 7",
    "title": "The Dragon Novel, volume 7",
    "theme": "Dragon",
    "category": "Novel",
    "price": 12.5,
}
FILTER = "category = 'Atlas' AND price < 15"


def demo(
    tables: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Also write the synthetic tables to a new directory.")
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="The path of the report.  [default: a temporary file]")
    ] = None,
) -> None:
    """Recommend and compare models on a synthetic shop, and write a report. Works offline.

    Example: kinrec demo --tables shop
    """
    from kinrec.data.output import write_table
    from kinrec.data.sources.synthetic import generate_shop
    from kinrec.evaluation.compare import DEFAULT_CUTOFFS
    from kinrec.evaluation.model_selection import select_runnable_models

    shop = generate_shop()
    if tables:
        check_new_directory(tables)
        for name in TABLE_NAMES:
            write_table([getattr(shop, name)], make_directory(tables) / f"{name}.csv")
    if report:
        check_writable(report)
    dataset = kinrec.load(shop.events, links=shop.follows, items=shop.items)
    print(f"{PREFACE}\n\n{_describe_shop(shop)}", flush=True)

    # One fit of the default model, on the events before the test period, gives both the examples and its metrics.
    split = kinrec.Split.of(dataset, horizon=f"{TEST_DAY_COUNT}d")
    model = kinrec.fit(split.dataset, folds=FOLD_COUNT)
    recommendations = model.recommend(k=max(DEFAULT_CUTOFFS)).drop("title")
    _print_user_examples(model, recommendations)
    _print_session_examples(model)
    _print_attribute_examples(model, recommendations["user"][0])

    model_names, notes = select_runnable_models(MODEL_NAMES)
    models = {model.training.model: recommendations} | {name: name for name in model_names}
    comparison = replace(kinrec.compare(split, models), preface=PREFACE)
    print(f"\nWhich model best predicts the last {TEST_DAY_COUNT} days?\n")
    print_verdict(comparison)
    for lift_table in comparison.build_lift_tables():
        print_text_table(lift_table)
    for note in notes:
        print(f"\n{note}")
    _write_report(comparison, report)


def _describe_shop(shop: "Shop") -> str:
    events, attribute_names = shop.events, shop.items.drop("domain", "item").columns
    return (
        f"Events: {len(events):,} views, carts and purchases, in {events['session'].n_unique():,} sessions\n"
        f"Users: {events['user'].n_unique():,} shoppers, with {len(shop.follows):,} follows\n"
        f"Items: {len(shop.items):,} books, movies and albums, with {', '.join(attribute_names)}\n"
        f"Time split: the models are fitted on all but the last {TEST_DAY_COUNT} days"
    )


def _print_example(caption: str, rows: "pl.DataFrame") -> None:
    print(f"\n{caption}\n", flush=True)
    shown_rows = rows.select("rank", "item", "score", "basis").head(EXAMPLE_ITEM_COUNT)
    print_table(shown_rows.columns, shown_rows.rows())


def _print_user_examples(model: "kinrec.Recommender", recommendations: "pl.DataFrame") -> None:
    for basis, description in USER_DESCRIPTIONS.items():
        rows = recommendations.filter(domain=EXAMPLE_DOMAIN, basis=basis)
        user = rows["user"][0]
        history = model.history(user)["item"].head(EXAMPLE_ITEM_COUNT)
        _print_example(f"{user} {description}{': ' if len(history) else ''}{', '.join(history)}", rows)


def _print_session_examples(model: "kinrec.Recommender") -> None:
    for item_count in range(1, len(SESSION_ITEMS) + 1):
        basket = SESSION_ITEMS[:item_count]
        caption = f"Session: an anonymous visitor views {', then '.join(basket)}"
        _print_example(caption, model.recommend(basket=basket, domain=EXAMPLE_DOMAIN))


def _print_attribute_examples(model: "kinrec.Recommender", user: str) -> None:
    _print_example(f"Attributes: for {user}, where {FILTER}", model.recommend(user, EXAMPLE_DOMAIN, where=FILTER))
    updated_model = model.update(items={EXAMPLE_DOMAIN: [NEW_ITEM]})
    caption = f"Cold start: a visitor views {NEW_ITEM['item']}, which has attributes but no events"
    _print_example(caption, updated_model.recommend(basket=[NEW_ITEM["item"]], domain=EXAMPLE_DOMAIN))


def _write_report(comparison: "kinrec.Comparison", path: Path | None) -> None:
    try:
        from kinrec.evaluation.report import render_report

        html = render_report(comparison)
    except MissingExtraError as error:
        print(f"\nSkipped the report. {error}")
        return
    if path is None:
        with tempfile.NamedTemporaryFile(prefix="kinrec-demo-", suffix=".html", delete=False) as file:
            path = Path(file.name)
    write_text(path, html)
    print(f"\nOpen the report in a browser: {path.resolve().as_uri()}")
