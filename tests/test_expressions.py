"""SQL conditions on item attributes."""

import pickle
from datetime import datetime

import polars as pl
import pytest

import kinrec
from kinrec import KinrecError
from kinrec.api.queries.expressions import ItemExpressions, check_expression

ITEMS = pl.DataFrame(
    {
        "item": [1, 2, 3],
        "category_id": ["5", "007", None],
        "unit price": [1.5, 20, None],
        "in_stock": [True, False, None],
        "genres": [["drama", "war"], ["comedy"], None],
        "date": [datetime(2020, 1, 1), datetime(2024, 6, 1), None],
        "title": ["It's a -- select from", "Blue bag", None],
    }
)
EVENTS = pl.DataFrame({"user": "a", "item": [1, 2, 3]})
DATA = kinrec.load({"films": EVENTS, "books": EVENTS}, items={"films": ITEMS})
CATALOGS = {name: domain.items for name, domain in DATA.domains.items()}
EXPRESSIONS = ItemExpressions(CATALOGS, DATA.attributes)
FILMS, BOOKS = (list(CATALOGS).index(name) for name in ("films", "books"))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("category_id = 5", [1]),
        ("category_id IN (007, '5')", [1, 2]),
        ("category_id <> '5'", [2]),
        ("category_id IS DISTINCT FROM '5'", [2, 3]),
        ("item NOT IN (1, 3) AND domain = 'films'", [2]),
        ('"unit price" * 2 BETWEEN -1 AND 5 OR "unit price" IS NULL', [1, 3]),
        ("in_stock", [1]),
        ("not in_stock", [2]),
        ("genres = 'war'", [1]),
        ("genres != 'war'", [2]),
        ("genres NOT LIKE '%war%'", [2]),
        ("'comedy' = ANY(genres)", [2]),
        ("date > '2021-01-01'", [2]),
        ("date BETWEEN '2019-01-01' AND '2020-01-01 10:00:00'", [1]),
        ("date < NOW() - INTERVAL '7 days' AND YEAR(date) = 2024", [2]),
        ("title = 'It''s a -- select from'", [1]),
        ("LOWER(title) LIKE 'blue%'", [2]),
        ("true", [1, 2, 3]),
        pytest.param(f"item IN ({', '.join(map(str, range(3, 3000)))})", [3], id="long list"),
    ],
)
def test_expression_selects_the_expected_items(expression, expected):
    assert ITEMS["item"].filter(EXPRESSIONS.get_mask(expression, FILMS)).to_list() == expected


def test_column_of_another_domain_is_null():
    assert not EXPRESSIONS.get_mask("in_stock OR genres = 'war'", BOOKS).any()
    assert EXPRESSIONS.get_mask("domain = 'books' OR in_stock", BOOKS).all()


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("colour = 'red'", "no column 'colour'"),
        ('title = "Blue bag"', "single quotes"),
        ("title > 5", "'title' has the type String"),
        ("title", "true or false.*'title'"),
        ("genres IN ('war')", "tags of 'genres'"),
        pytest.param("title = '\ud800'", "Cannot evaluate", id="surrogate"),
        ("date > 'soon'", "soon"),
        ("in_stock AND", "not a valid SQL expression"),
        ("in_stock title", "not a valid SQL expression"),
        ("", "Expected a SQL expression"),
        (5, "Expected a SQL expression"),
        ("item IN (SELECT item FROM read_csv('items.csv'))", "no column 'SELECT'"),
        ("item IN (FROM read_csv('items.csv'))", "no function 'read_csv'"),
        ('"unit price" > AVG("unit price")', "no function 'AVG'"),
        ("in_stock; true", "unexpected ';'"),
        ("in_stock -- comment", "unexpected '-'"),
        ("in_stock) OR (true", "unmatched"),
        ("title = 'open", 'unexpected "\'"'),
        pytest.param("1" + " + 1" * 200 + " > 0", "more than 150", id="long chain"),
        pytest.param("(" * 9 + "true" + ")" * 9, "more than 8 deep", id="deep nesting"),
        ("1 BETWEEN 1 AND 2 BETWEEN 1 AND 2", "must not contain another"),
        ("(true AND 1 IN (1, 2)) IN (true)", "must not contain another"),
    ],
)
def test_invalid_expression_raises(expression, message):
    with pytest.raises(KinrecError, match=message):
        EXPRESSIONS.get_mask(expression, FILMS)


def test_standing_rule_that_no_item_meets_is_an_error():
    with pytest.raises(KinrecError, match="No item meets"):
        check_expression("title = 'none'", CATALOGS, DATA.attributes)


def test_expressions_with_cached_masks_can_be_pickled():
    expected = EXPRESSIONS.get_mask("in_stock", FILMS)
    assert (pickle.loads(pickle.dumps(EXPRESSIONS)).get_mask("in_stock", FILMS) == expected).all()
