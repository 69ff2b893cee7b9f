import traceback

import pytest

from kinrec import KinrecError
from kinrec.utils.database_urls import parse_database_url, redact_passwords, redact_url

#: Each password starts with "hunter" and ends with "2000".
VALID_URLS = {
    "postgresql://ana:hunter2000@db:5432/shop": "hunter2000",
    "postgres://ana:hunter@2000@db:5432/shop": "hunter@2000",
    "postgresql+psycopg2://ana:hunter:#?=2000@db:5432/shop?sslmode=require": "hunter:#?=2000",
    "postgresql://ana:hunter%2F2000@db:5432/shop": "hunter/2000",
    "postgresql://ana@db:5432/shop?password=hunter+@2000&sslmode=require": "hunter+@2000",
}
INVALID_URLS = [
    "postgresql://ana:hunter/2000@db/shop",
    "postgresql://ana:/hunter2000@db/shop",
    "postgresql://ana:2000/hunter@db/shop",
    "postgresql://ana:hunter2000/shop",
    "postgresql://ana:hunter2000@db:port/shop",
    "postgresql://ana:hunter/pwd=2000@db/shop",
    "postgresql://db/shop?password=hunter&2000",
    "postgresql:/ana:hunter2000@db/shop",
    "postgresql//ana:hunter2000@db/shop",
    "ana:hunter2000@db/shop",
    "mysql://ana:hunter2000@db/shop",
    "sqlite://ana:hunter2000@db/shop",
    "jdbc:postgresql://db/shop?user=ana&password=hunter2000",
    "host=db password=hunter2000 dbname=shop",
]


def assert_redacted(text):
    assert "hunter" not in text
    assert "2000" not in text


@pytest.mark.parametrize(("text", "password"), VALID_URLS.items())
def test_special_characters_stay_in_the_password(text, password):
    url = parse_database_url(text)
    assert (url.drivername, url.username, url.password) == ("postgresql+psycopg", "ana", password)
    assert (url.host, url.port, url.database) == ("db", 5432, "shop")
    assert_redacted(f"{url!r} {redact_url(text)} {redact_passwords(f'Cannot open {text!r}.')}")


def test_password_parameter_may_follow_the_port():
    url = parse_database_url("postgresql://db:5432?password=hunter@2000")
    assert (url.host, url.port, url.password) == ("db", 5432, "hunter@2000")


@pytest.mark.parametrize("text", INVALID_URLS)
def test_error_of_a_malformed_url_has_no_password(text):
    with pytest.raises(KinrecError, match="The URL") as error:
        parse_database_url(text)
    assert_redacted("".join(traceback.format_exception(error.value, limit=0)))
    assert_redacted(redact_passwords(f"Cannot open {text}."))


@pytest.mark.parametrize(
    "text", ["postgresql://ana@db:5432/shop", "postgresql://[::1]:5432/shop", "sqlite:///a@b.db", "C:/data/a.csv"]
)
def test_text_without_a_password_is_unchanged(text):
    assert redact_url(text) == text
    assert redact_passwords(message := f"{text}: NDCG@10 of mailto:ana@shop.example") == message
