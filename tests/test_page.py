"""The console and the API documentation, in Chromium. All tests share one browser and one server."""

import json
import re
import shlex
import shutil
from urllib.parse import urlencode

import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright
from servers import run_server
from synthetic_data import build_table, generate_follows, generate_purchases

import kinrec
from kinrec.api import item_similarity, routing

MARKUP = "<img src=x onerror=alert(1)> & #"
TOKEN = "secret"
TIMEOUT_MILLISECONDS = 60_000
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 640}
#: The history of the user "collector" is one row longer than the first two requests for it return.
POSTER_COUNT = 1006


@pytest.fixture(scope="module")
def model():
    books = pl.concat([generate_purchases("book"), build_table([("ana", "b17")])])
    posters = build_table([("collector", f"poster-{number}") for number in range(POSTER_COUNT)])
    films, follows = pl.concat([generate_purchases("film", seed=1), posters]), generate_follows()
    books, films, follows = (rows.select(pl.all().replace("red-1", MARKUP)) for rows in (books, films, follows))
    books, films = (rows.with_columns(timestamp=pl.date(2024, 5, 1)) for rows in (books, films))
    items = books.select(pl.col("item").unique().sort()).with_row_index("price")
    items = items.with_columns(title="<b>" + pl.col("item"), brand=pl.format("l'atelier {}", pl.col("price") % 3))
    names = build_table([("blue-3", "Zoë <i>García"), ("blue-4", "Zoe Chen")], ("user", "name"))
    return kinrec.fit(kinrec.load({"books": books, "films": films}, follows, items=items, user_features=names), "knn")


@pytest.fixture(scope="module")
def client(model, tmp_path_factory):
    model.save(path := tmp_path_factory.mktemp("console") / "model")
    with run_server(path, token=TOKEN) as client:
        yield client


@pytest.fixture(scope="module")
def shared_page(client):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(base_url=str(client.base_url), reduced_motion="reduce")
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        yield page
        browser.close()


@pytest.fixture
def page(shared_page, client):
    """A tab with the token. The test fails on a script or CSP error, or a URL with another host or the token."""
    page, urls, errors = shared_page, [], []
    page.set_viewport_size(DESKTOP)
    page.goto("/health")
    page.evaluate("token => sessionStorage.setItem('kinrec-token', token)", TOKEN)
    listeners = {
        "request": lambda request: urls.append(request.url),
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: "Content Security" in message.text and errors.append(message.text),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    yield page
    page.unroute_all()
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert errors == []
    assert all(url.startswith(str(client.base_url)) and TOKEN not in url for url in [*urls, page.url])


def open_view(page, **parameters):
    page.goto(f"/#{urlencode(parameters, doseq=True)}")


def expect_entries(page, card_id, labels):
    """`labels` is a list, or a result frame whose items are shown by title or else by id."""
    if isinstance(labels, pl.DataFrame):
        labels = labels["title"].fill_null(labels["item"]).to_list()
    assert labels
    expect(page.locator(f"#{card_id} .label")).to_have_text(labels)


def expect_reasons(page, reasons):
    """`reasons` is the result of `explain` for the displayed list."""
    first_reasons = reasons.filter(rank=1)["reason"].replace("blue-4", "Zoe Chen").to_list()
    assert first_reasons
    expect(page.locator(".reasons a:first-of-type")).to_contain_text(first_reasons)


def expect_heading(page, text):
    expect(page.get_by_role("heading", level=1)).to_have_text(text)


def expect_sound_layout(page):
    """Once loaded, the view fits the viewport, has no element from the data's markup, and labels every control."""
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.locator("main img, main b, main i").count() == 0
    assert page.locator("input, select").evaluate_all("all => all.every(one => one.labels.length || one.ariaLabel)")


def test_token_is_requested_once_and_the_start_view_describes_the_model(page, model):
    page.evaluate("sessionStorage.clear()")
    page.goto("/")
    for token, expected_alert in ("wrong", "requires a token"), (TOKEN, "is invalid"):
        expect(page.get_by_role("alert")).to_contain_text(expected_alert)
        page.keyboard.type(token)
        page.keyboard.press("Enter")
    expect_heading(page, "Overview")
    page.reload()
    expect(page.locator("#model")).to_contain_text(re.compile(f"Healthy.*{model.info()['id']}Fitted.*May 1, 2024"))
    expect_entries(page, "recommendations", model.recommend("nobody", "books"))
    expect(page.locator("#recommendations")).to_contain_text("Not personalized")
    expect(page.locator("#users .label")).to_have_count(10)


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_users_and_items_are_found_and_opened_and_back_restores_each_view(page, model, viewport):
    page.set_viewport_size(viewport)
    page.goto("/")
    expect_heading(page, "Overview")
    page.get_by_role("searchbox").press_sequentially("zoe")
    expect_entries(page, "users", ["Zoe Chen", "Zoë <i>García"])
    page.keyboard.type(" garc")  # The box has kept the focus.
    expect_entries(page, "users", ["Zoë <i>García"])
    expect_sound_layout(page)

    page.locator("#users .label").click()
    recommendations, friends = model.recommend("blue-3", "books"), model.friends("blue-3", k=5)["friend"]
    expect_entries(page, "recommendations", recommendations)
    expect_entries(page, "history", model.history("blue-3"))
    expect_entries(page, "friends", friends.replace("blue-4", "Zoe Chen").to_list())
    expect_reasons(page, model.explain("blue-3", domain="books"))
    expect_sound_layout(page)

    page.locator("#friends .label").last.click()
    expect_entries(page, "history", model.history(friends[-1]))
    expect(page.get_by_role("heading", level=1)).to_be_focused()
    assert page.evaluate("scrollY") == 0

    item = model.history(friends[-1])["item"][0]
    page.locator("#history .label").first.click()
    expect_heading(page, f"<b>{item}")
    expect(page.locator("#attributes")).to_contain_text("l'atelier")
    for kind in "similar", "together":
        expect_entries(page, kind, model.similar(item, kind=kind))
    expect_sound_layout(page)
    page.get_by_role("link", name="films", exact=True).click()
    expect_entries(page, "similar", model.similar(item, to="films"))

    for heading in f"<b>{item}", friends[-1], "Zoë <i>García", "zoe garc", "Overview":
        page.go_back()
        expect_heading(page, heading)
    expect(page.get_by_role("searchbox")).to_have_value("")


def test_unknown_ids_are_labeled_and_markup_stays_text(page, model):
    open_view(page, user=MARKUP)
    expect_heading(page, MARKUP)
    expect_entries(page, "recommendations", model.recommend(MARKUP, "books"))
    expect_sound_layout(page)
    open_view(page, search="zzz")
    page.get_by_role("link", name="Open it as a user id").click()
    expect(page.locator(".view-header")).to_have_text("Unknown userzzz")
    open_view(page, item=MARKUP)
    expect(page.locator(".view-header")).to_have_text(f"Unknown item{MARKUP}")
    open_view(page, user=" ")
    expect_heading(page, "Overview")


def test_whole_history_can_be_shown(page, model):
    open_view(page, user="collector")
    for label in "Show 1,000 more", "Show 1 more":
        page.get_by_text(label).click()
    expect(page.locator("#history li")).to_have_count(POSTER_COUNT)
    assert page.locator("#history .label").all_text_contents() == model.history("collector")["item"].to_list()


def test_rules_change_the_list_and_an_error_shows_at_its_field(page, model):
    def apply_and_compare(**rules):
        page.get_by_role("button", name="Apply").click()
        expect_entries(page, "recommendations", model.recommend("red-2", "books", **rules))

    open_view(page, user="red-2")
    page.get_by_role("link", name="Next").click()
    expect_entries(page, "recommendations", model.recommend("red-2", "books", offset=10))
    page.get_by_label("Only list items where").fill("prize > 3")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Only list items where")).to_have_accessible_description(re.compile("no column 'prize'"))
    expect(page.get_by_label("Only list items where")).to_be_focused()

    page.get_by_label("Only list items where").fill("price < 9 or price > 14")
    page.get_by_text("Build a condition").first.click()
    page.get_by_label("Attribute").first.select_option("brand")
    page.get_by_label("Comparison").first.select_option("is not")
    page.get_by_label("Value").first.fill("l'atelier 0")
    page.keyboard.press("Enter")
    where = "(price < 9 or price > 14) AND brand <> 'l''atelier 0'"
    expect_entries(page, "recommendations", model.recommend("red-2", "books", where=where))

    page.get_by_label("Limit items per").select_option("brand")
    page.get_by_label("Boost items where").fill("price = 2")
    page.get_by_label("Factor").fill("1000")
    page.get_by_label("Diversity").fill("0.5")
    apply_and_compare(where=where, max_per={"brand": 2}, boost={"price = 2": 1000}, diversity=0.5)
    page.get_by_label("At most").fill("0")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Limit items per")).to_have_accessible_description(re.compile("positive integer"))

    page.get_by_role("link", name="Reset").click()
    expect_entries(page, "recommendations", model.recommend("red-2", "books"))
    page.get_by_label("Items already seen").select_option("Only them (buy again)")
    apply_and_compare(seen_only=True)


def test_trial_session_uses_the_basket_and_stores_nothing(page, model, client):
    history = client.get("/history", params={"user": "red-2"}).json()
    page.set_viewport_size(PHONE)
    open_view(page, item="blue-book-1")
    page.get_by_role("link", name="Add to the trial session").click()
    recommendations = model.recommend(domain="books", basket=["blue-book-1"])
    expect_entries(page, "recommendations", recommendations)
    page.locator("#recommendations .action").first.click()
    basket = ["blue-book-1", recommendations["item"][0]]
    expect_entries(page, "recommendations", model.recommend(domain="books", basket=basket))
    expect_reasons(page, model.explain(None, domain="books", basket=basket))
    expect_sound_layout(page)

    page.get_by_role("searchbox").fill("red-2")
    page.get_by_role("link", name="red-2", exact=True).click()
    page.get_by_role("link", name="Try a session as this user").click()
    expect_entries(page, "recommendations", model.recommend("red-2", "books", basket=basket))
    page.get_by_role("link", name="Remove <b>blue-book-1", exact=True).click()
    expect_entries(page, "recommendations", model.recommend("red-2", "books", basket=basket[1:]))
    assert client.get("/history", params={"user": "red-2"}).json() == history


def test_slow_response_shows_a_loading_state_and_is_dropped_after_navigation(page, model):
    pending_routes = []
    page.route("**/history?user=red-2&*", lambda route: pending_routes.append(route))
    open_view(page, user="red-2")
    expect_entries(page, "recommendations", model.recommend("red-2", "books"))
    expect(page.locator("#history").get_by_role("status")).to_have_text("Loading…")
    with page.expect_event("requestfailed", lambda request: "history?user=red-2" in request.url):
        open_view(page, user="blue-2")
    pending_routes.pop().continue_()
    expect_entries(page, "history", model.history("blue-2"))


def test_each_failed_request_has_a_plain_error_and_a_retry(page, model):
    page.route("**/info?", lambda route: route.abort(), times=1)
    page.route("**/history?*", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway"), times=1)
    page.route("**/explain", lambda route: route.abort(), times=1)
    page.route("**/friends?*", lambda route: route.fulfill(status=503, json={"detail": [{"msg": "Busy."}]}), times=1)
    open_view(page, user="red-2")
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached.")
    page.get_by_role("button", name="Try again").click()
    expect_entries(page, "recommendations", model.recommend("red-2", "books"))
    for card_id, message in ("history", "status 502"), ("recommendations", "cannot be reached"), ("friends", "Busy."):
        expect(page.locator(f"#{card_id}").get_by_role("alert")).to_contain_text(message)
        page.locator(f"#{card_id}").get_by_role("button", name="Try again").press("Enter")
    expect_entries(page, "history", model.history("red-2"))
    expect(page.locator(".reasons").first).to_be_visible()
    expect(page.locator("#friends li")).to_have_count(5)


def test_large_ids_are_exact_and_unsupported_panels_are_omitted(page, model):
    user = 2**60 + 1
    page.route("**/info?", lambda route: route.fulfill(json=model.info() | {"can": ["recommend", "similar"]}))
    page.route("**/search/users?*", lambda route: route.fulfill(json={"users": [{"user": user}, {"user": 0}]}))
    page.goto("/")
    expect_entries(page, "users", [str(user), "0"])
    open_view(page, user="red-2")
    expect_entries(page, "recommendations", model.recommend("red-2", "books"))
    expect_sound_layout(page)
    expect(page.locator("#friends, .reasons, .action, #trial-link:visible")).to_have_count(0)


def test_every_basis_has_a_description(client):
    described_bases = re.findall(r'^  "?([a-z-]+)"?: ', client.get("/page/bases.js").text, re.MULTILINE)
    assert set(described_bases) == {*routing.BASES, *item_similarity.BASES}


def test_search_and_lookup_show_posted_changes_at_once(client):
    """This test and the next write to the shared server, so they come last."""

    def find_user():
        matches = client.get("/search/users", params={"text": "chen"}).json()["users"]
        return matches, client.post("/lookup", json={"users": ["blue-4"]}).json()["users"]

    record = {"user": "blue-4", "name": "Zoe Chen", "interaction_count": 10, "attributes": {"name": "Zoe Chen"}}
    assert find_user() == ([record], [record])
    client.delete("/users/blue-4").raise_for_status()
    assert find_user() == ([], [None])
    assert "blue-4" not in client.get("/search/users", params={"text": "blue-4"}).text
    client.post("/items", json={"items": [{"item": "red-book-1", "title": "Emma", "price": 99}]}).raise_for_status()
    [item] = client.get("/search/items", params={"text": "emma"}).json()["items"]
    assert (item["item"], item["attributes"]["price"]) == ("red-book-1", 99)
    assert "blue-4" not in client.log_path.read_text()


def test_api_documentation_has_a_working_example_of_every_route(page, client):
    page.set_viewport_size(PHONE)
    page.goto("/docs")
    paths = client.get("/openapi.json").json()["paths"]
    routes = [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]
    expect(page.get_by_role("heading", level=2)).to_have_text(routes)
    expect_sound_layout(page)

    operation = page.locator("#get-history")
    operation.get_by_text("Try it").click()
    operation.get_by_role("button", name="Send").click()
    expect(operation.locator(".panel pre")).to_contain_text('"title": "<b>b17"')

    for route, command in zip(routes, page.locator(".operation > pre").all_text_contents(), strict=True):
        words = shlex.split(command.replace("\\\n", ""))
        assert ("Authorization: Bearer $KINREC_TOKEN" in words) == (route != "GET /health")
        url = next(word for word in words if word.startswith("http"))
        response = client.request(route.split()[0], url, json=json.loads(words[-1]) if "-d" in words else None)
        assert response.is_success, (command, response.text)
