"""The HTTP routes, authentication, and server startup."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import polars as pl
import pytest
from fitted_models import BOOKS, FOLD_IN_MODELS, get_fitted_model
from servers import flatten_lists, get_metrics, run_server
from synthetic_data import build_table, fit_quickly

import kinrec

TOKEN = "a secret"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    get_fitted_model("auto").save(path := tmp_path_factory.mktemp("served") / "model")
    with run_server(path, token=TOKEN) as client:
        yield client


def test_concurrent_requests_match_batch_recommendations(client):
    users = [*get_fitted_model("auto").users, "nobody"]
    queries = [{"user": user, "domain": domain, "k": 4} for user in users for domain in ("books", "films")]
    with ThreadPoolExecutor(12) as pool:
        lists = list(pool.map(lambda query: client.get("/recommend", params=query).json(), queries * 2))
    assert flatten_lists(lists) == get_fitted_model("auto").recommend(users, k=4).rows() * 2


@pytest.mark.parametrize(
    ("verb", "subject", "fields"),
    [
        ("recommend", "user", {"where": "item LIKE '%-1%'", "boost": ["item LIKE 'blue%'=9"], "offset": 1}),
        ("recommend", "user", {"max_per": ["domain=3"], "diversity": 0.5, "basket": ["blue-book-1", "blue-book-2"]}),
        ("recommend", "user", {"seen_only": True}),
        ("recommend", None, {"basket": ["blue-book-1"]}),
        ("recommend", None, {}),
        ("similar", "item", {"where": "item LIKE '%-1%'", "max_per": ["domain=3"], "diversity": 0.5, "offset": 1}),
    ],
)
def test_get_and_post_apply_the_same_rules_as_python(client, verb, subject, fields):
    subject_id, fields = {"user": "red-1", "item": "red-book-0"}.get(subject), fields | {"domain": "books"}
    expected = getattr(get_fitted_model("auto"), verb)(subject_id, **fields, **{} if subject else {"anonymous": True})
    query = fields | ({subject: subject_id} if subject else {})
    body = client.post(f"/{verb}", json=fields | {"users": [subject_id]} if subject == "user" else query).json()
    for response in client.get(f"/{verb}", params=query).json(), body.get("lists", [body])[0]:
        assert [(item["item"], item["rank"]) for item in response["items"]] == expected.select("item", "rank").rows()
        assert response["items"]


def test_post_accepts_mappings_of_rules_and_exclusions_of_single_users(client):
    fields = {"domain": "books", "max_per": {"domain": 1}, "boost": {"item = 'blue-book-1'": 1e12}}
    body = {"users": ["red-1", "red-2"], "exclude": [{"user": "red-1", "item": "blue-book-1"}], **fields}
    first, second = client.post("/recommend", json=body).json()["lists"]
    assert [item["item"] for item in second["items"]] == ["blue-book-1"] != [item["item"] for item in first["items"]]


def test_post_accepts_many_users_fresh_history_links_and_filters(client):
    history = [
        {"user": "new", "item": "red-book-1", "domain": "books", "weight": 1},
        {"user": "new", "item": "red-book-2", "domain": "books", "timestamp": "2024-05-01"},
        {"user": "new", "item": "unknown", "domain": "films"},
    ]
    request = {"users": ["new", "fan", "blue-3"], "k": 3, "links": [{"source": "fan", "target": "blue-1"}]}
    exclude = ["red-book-3", {"item": "blue-film-1", "domain": "films"}]
    body = client.post("/recommend", json=request | {"history": history, "exclude": exclude}).json()
    expected = get_fitted_model("auto").recommend(
        request["users"], k=3, history=pl.DataFrame(history).select("user", "item", "domain"),
        links=pl.DataFrame(request["links"]), exclude=["red-book-3", "blue-film-1"],
    )  # fmt: skip
    assert flatten_lists(body["lists"]) == expected.rows()
    assert [count for reason, count in body["notes"].items() if "item" in reason] == [1]
    body = client.post("/recommend", json={"basket": ["red-book-1"]}).json()
    assert flatten_lists(body["lists"]) == get_fitted_model("auto").recommend(basket="red-book-1").rows()


def test_fresh_history_accepts_event_and_session(client):
    history = [
        {"user": "new", "item": "red-book-1", "domain": "books", "event": "purchase", "session": 1},
        {"user": "new", "item": "blue-book-1", "domain": "books", "event": "dislike", "session": 2},
        {"user": "new", "item": "blue-book-2", "domain": "books", "event": "dislike", "session": 2},
    ]
    body = client.post("/recommend", json={"users": ["new"], "history": history}).json()
    expected = get_fitted_model("auto").recommend("new", history=pl.DataFrame(history))
    assert flatten_lists(body["lists"]) == expected.rows()


def test_empty_list_has_basis(client):
    body = client.get("/recommend?user=red-1&domain=books&only=red-book-1&exclude=red-book-1").json()
    assert body.items() >= {"user": "red-1", "domain": "books", "basis": "history", "items": []}.items()


def test_other_routes_match_python_api(client):
    model = get_fitted_model("auto")
    for path, key, expected in [
        ("/similar?item=red-film-1&to=books&k=3", "items", model.similar("red-film-1", k=3, to="books")[:, 2:]),
        ("/friends?user=red-1&exclude=red-2", "friends", model.friends("red-1", exclude="red-2")[:, 1:]),
        ("/explain?user=red-1&item=red-book-3", "reasons", model.explain("red-1", "red-book-3")[:, 1:]),
        ("/history?user=red-1", "rows", model.history("red-1")[:, 1:]),
    ]:
        assert client.get(path).json()[key] == expected.to_dicts() != []
    assert client.get("/users?prefix=red-3&k=3").json()["users"] == ["red-3", "red-30", "red-31"]


@pytest.mark.parametrize("filter_name", ["only", "exclude"])
@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize(
    ("path", "query"),
    [("/recommend", {"domain": "books"}), ("/similar", {"item": "red-book-1"}), ("/friends", {"user": "red-1"})],
)
def test_unknown_filter_ids_are_reported_in_notes(client, path, query, method, filter_name):
    if path == "/recommend":
        query = query | ({"user": "red-1"} if method == "GET" else {"users": ["red-1"]})
    query = query | {filter_name: ["red-book-2,red-book-3", "unknown"]}
    body = client.request(method, path, **{"params" if method == "GET" else "json": query}).json()
    assert [count for reason, count in body["notes"].items() if filter_name in reason] == [2]
    assert body["unknown_ids"] == {filter_name: ["red-book-2,red-book-3", "unknown"]}


@pytest.mark.parametrize(
    ("path", "query", "key", "allowed_id"),
    [("/similar", {"item": "red-book-1"}, "items", "red-book-2"), ("/friends", {"user": "red-1"}, "friends", "blue-2")],
)
def test_post_accepts_filters_of_the_documented_length(client, path, query, key, allowed_id):
    expected = client.get(path, params=query | {"only": allowed_id}).json()[key]
    assert client.post(path, json=query | {"only": [allowed_id, *range(99_999)]}).json()[key] == expected != []


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/recommend?user=red-1&domain=books&anonymous=true", None, "anonymous"),
        ("/recommend?domain=books&where=prize>1", None, "where"),
        ("/recommend?domain=books&max_per=2", None, "max_per"),
        ("/recommend?domain=books&offset=10001", None, "offset"),
        ("/recommend?domain=books&seen_event=view", None, "seen_event"),
        ("/similar?item=red-book-1&kind=alike", None, "kind"),
        ("/recommend?user=%20&domain=books", None, "user"),
        ("/recommend?user=red-1", None, "domain"),
        ("/recommend?user=red-1&domain=games", None, "domain"),
        ("/recommend?user=red-1&domain=books&k=1000000000", None, "k"),
        ("/recommend?user=red-1&domian=books", None, "domian"),
        ("/similar?item=unknown", None, "item"),
        ("/similar?item=red-book-1&to=games", None, "to"),
        ("/recommend", '{"history": [{"user": 1, "item": 1}]}', "users"),
        ("/recommend", '{"users": ["\\ud800"]}', "users"),
        ("/recommend", json.dumps({"users": list(range(1001))}), "users"),
        ("/recommend", '{"users": [1], "history": [{"user": 1, "item": 1, "weight": NaN}]}', "weight"),
        ("/recommend", '{"users": [1], "history": [{"user": 1, "item": 1}]}', "history"),
        ("/recommend", '{"users": [1], "history": [{"user": 1, "item": 1, "timestamp": "soon"}]}', "history"),
        ("/recommend", '{"users": [1], "only": [{"item": 1, "domain": "games"}]}', "only"),
        ("/recommend", '{"users": [1], "boost": {"true": 0}}', "boost"),
        ("/recommend", '{"users": ', "body"),
        pytest.param("/recommend", "[" * 100_000, "body", id="deeply-nested"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_invalid_request_gets_4xx_that_names_the_field(client, path, body, field):
    headers = {"content-type": "application/json"}
    response = client.request("POST" if body else "GET", path, content=body, headers=headers)
    assert response.is_client_error
    assert field in response.json()["detail"][0]["loc"]


@pytest.mark.parametrize(
    "fields",
    [
        *({"timestamp": value} for value in ("２０２４-０５-０１", "٢٠٢٤-٠٥-٠١", "0000-00-00", "9" * 40, "²", 1e308)),
        *({"timestamp": value} for value in ("2024-05-01T10:00+99:99", "99999-01-01", "2024-05-01 10:00 PST", -1)),
        *({name: value} for name in ("weight", "rating") for value in (1e308, -1e308, 5e-324)),
        *({name: value} for name in ("user", "item", "event", "session") for value in ("NULL", "\0", "\u200b")),
    ],
    ids=ascii,
)
def test_unusual_history_values_never_cause_server_error(client, fields):
    history = [{"user": "new", "item": "red-book-1", "domain": "books"} | fields]
    assert client.post("/recommend", json={"users": ["new"], "history": history}).status_code in (200, 422)


@pytest.mark.parametrize("header", [b"", b"Bearer wrong", b"Basic a secret", b"Bearer \xe9"])
def test_every_route_except_health_requires_the_token(client, header):
    schema = client.get("/openapi.json").json()
    for path, methods in schema["paths"].items():
        for method in methods:
            response = client.request(method, f"{path}?user=red-1", headers={"authorization": header})
            assert response.status_code == (200 if path == "/health" else 401)
    assert {"/recommend", "/similar", "/friends", "/explain", "/metrics"} < schema["paths"].keys()


def test_proxied_request_with_token_is_served(client):
    assert client.get("/history?user=red-1", headers={"x-forwarded-for": "192.0.2.1"}).is_success


def test_metrics_count_requests_and_no_user_id_reaches_metrics_or_log(client):
    key, previous_metrics = ("kinrec_requests_total", "200", "GET /friends"), get_metrics(client)
    client.get("/friends?user=red-17&exclude=red-17x")
    client.get("/red-17")
    assert get_metrics(client)[key] == previous_metrics.get(key, 0) + 1
    assert "red-17" not in client.get("/metrics").text + client.log_path.read_text()


def test_schemathesis_finds_no_server_error_or_schema_violation(client, tmp_path):
    (tmp_path / "schemathesis.toml").write_text("[cache]\nenabled = false\n")
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
    arguments = f"run {client.base_url}/openapi.json --checks {checks} --max-examples 5 --seed 0".split()
    options = "--phases=fuzzing", "--suppress-health-check=too_slow", f"--header=Authorization: Bearer {TOKEN}"
    command = [sys.executable, "-m", "schemathesis.cli", *arguments, *options]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert get_metrics(client)["kinrec_requests_total", "200", "POST /recommend"]
    assert not [key for key in get_metrics(client) if "500" in key]


def test_field_names_are_independent_of_the_column_names_of_the_fit(tmp_path):
    rows = build_table([(2**60, 1), (2**60, 2), (7, 2), (7, 3)], ("item", "user"))
    fit_quickly(kinrec.load(rows, columns={"user": "item", "item": "user"}), "knn").save(path := tmp_path / "model")
    build_table([(3, "Three")], ("user", "title")).write_csv(tmp_path / "titles.csv")
    options = "--items", tmp_path / "titles.csv", "--workers", 1
    with run_server(path, *options, environment={"WEB_CONCURRENCY": "2"}) as client:  # --workers takes precedence.
        body = client.get(f"/recommend?user={2**60}").json()
        assert (body["user"], body["items"][0]["item"], body["items"][0]["title"]) == (2**60, 3, "Three")
        [record] = client.post("/recommend", json={"users": [5], "history": [{"user": 5, "item": 1}]}).json()["lists"]
        assert (record["basis"], [item["item"] for item in record["items"]]) == ("history", [2, 3])
        assert [item["item"] for item in client.post("/similar", json={"item": 2, "only": [3]}).json()["items"]] == [3]
        assert client.get("/friends?user=7").json()["detail"][0]["loc"] == ["model"]
        assert client.get("/info", headers={"host": "rebound.example"}).status_code == httpx.codes.BAD_REQUEST
        assert client.get("/info", headers={"host": "[::1]:80"}).is_success


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0"])
def test_non_loopback_host_requires_token(host, run, monkeypatch):
    monkeypatch.setenv("KINREC_TOKEN", " ")
    exit_code, _, stderr = run("serve", "absent", "--host", host)
    assert (exit_code, "needs a token" in stderr) == (2, True)


def test_startup_errors_have_plain_messages(run):
    BOOKS.write_csv("books.csv")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "Cannot listen" in run("serve", "books.csv", "--port", listener.getsockname()[1])[2]
    assert "not a kinrec model" in run("serve", "books.csv", "--port", 0)[2]
    assert "stale_timeout must be" in run("serve", "books.csv", "--stale-timeout", "nan")[2]


WARMUP_PROGRAM = """
import sys, kinrec, polars as pl
from numba.core.dispatcher import Dispatcher

def get_loaded_kernels():
    values = [value for name, module in sys.modules.items() if "kinrec" in name for value in vars(module).values()]
    return {(value.__name__, types) for value in values if isinstance(value, Dispatcher) for types in value.signatures}

for path in sys.argv[1:]:
    model = kinrec.open(path)
    model.warm()
    warm_kernels, links = get_loaded_kernels(), pl.DataFrame({"source": ["new"], "target": ["red-1"]})
    for users in "red-1", "red-38", "nobody", None:
        model.recommend(users, k=200), model.recommend(users, keep_seen=True), model.friends(users)
    model.recommend("new", links=links, only=["red-book-1"]), model.friends("new", links=links)
    model.recommend("red-1", history={"books": pl.DataFrame({"user": ["red-1"], "item": ["red-book-1"]})})
    model.recommend(max_per="domain=2", boost="item < 'c'=2"), model.recommend("red-1", diversity=1, seen_only=True)
    model.similar("red-film-1", to="books"), model.explain(["red-1", "red-38"])
    assert get_loaded_kernels() == warm_kernels, (path, get_loaded_kernels() - warm_kernels)
assert "torch" not in sys.modules
"""


def test_no_query_loads_a_kernel_after_warmup(tmp_path):
    for name in FOLD_IN_MODELS:
        get_fitted_model(name).save(tmp_path / name)
    subprocess.run(
        [sys.executable, "-c", WARMUP_PROGRAM, "ials", "cal", "daso", "knn", "auto"], check=True, cwd=tmp_path
    )
