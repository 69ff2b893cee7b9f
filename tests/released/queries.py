"""The queries whose results are recorded beside each model file.

Recorded results depend on every value here. Add queries under new names, and never change an existing one.
"""

import polars as pl

DOMAINS = ("books", "films")
#: The first user number of each group of `GROUP_SIZE` users. Users from `REGULAR` on have rows in every relation.
LINKS_ONLY, FILMS_ONLY, BOOKS_ONLY, WITHOUT_LINKS, REGULAR = 0, 20, 40, 60, 80
GROUP_SIZE = 20
#: The first user or item number that no generated table has.
UNKNOWN = 9000
#: The items that only a table of attributes has.
NEW_ITEMS = range(400, 405)
#: Later than every generated timestamp, in Unix seconds.
END_TIME = 1_720_000_000


def format_ids(prefix, numbers, integer_ids):
    return [int(number) if integer_ids else f"{prefix}{number}" for number in numbers]


class Queries:
    """Each `run_*` method returns result frames by query name."""

    def __init__(self, model):
        self.model, info = model, model.info()
        self.capabilities, self.has_links = info["can"], info["links"] is not None
        self.has_times = any(domain["has_times"] for domain in info["domains"].values())
        self.has_attributes = bool(model.snapshot.attributes.items)
        self.integer_ids = model.users.dtype.is_integer()
        self.domain = model.domains[0]
        numbers = [start + offset for start in (LINKS_ONLY, FILMS_ONLY, BOOKS_ONLY, WITHOUT_LINKS) for offset in (0, 1)]
        self.users = self.get_users(*numbers, *range(REGULAR, REGULAR + 6), UNKNOWN + 9)
        self.sample = self.get_users(LINKS_ONLY, FILMS_ONLY, REGULAR, REGULAR + 1)
        self.changed_users = self.get_users(UNKNOWN, UNKNOWN + 1, UNKNOWN + 2, FILMS_ONLY, REGULAR, REGULAR + 1)

    def get_users(self, *numbers):
        return format_ids("u", numbers, self.integer_ids)

    def get_items(self, *numbers):
        return format_ids("i", numbers, self.integer_ids)

    def build_new_rows(self):
        """Rows of new and known users, with repeated pairs, an unknown item and, if there are ratings, low ones."""
        first, last = self.model.domains[0], self.model.domains[-1]
        rows = [
            (UNKNOWN, first, (1, 9, 17, 25, 9, 2, UNKNOWN)),
            (UNKNOWN, last, (1, 33)),
            (UNKNOWN + 1, last, (3, 11, 19, 4)),
            (FILMS_ONLY, first, (5, 13, 21)),
            (REGULAR, first, (0, 8, 6, 14, 22, UNKNOWN)),
        ]
        table = pl.DataFrame(
            [(*self.get_users(user), domain, item) for user, domain, items in rows for item in self.get_items(*items)],
            schema=["user", "domain", "item"],
            orient="row",
        )
        if not self.has_times:
            return table
        index = pl.int_range(pl.len())
        return table.with_columns(
            weight=index % 4 + 1, rating=5 - 4 * (index % 9 == 5).cast(int), timestamp=END_TIME + 3600 * index
        )

    def build_new_links(self):
        if not self.has_links:
            return None
        sources = self.get_users(UNKNOWN, UNKNOWN + 2, UNKNOWN + 2, REGULAR + 1)
        return pl.DataFrame({"source": sources, "target": self.get_users(*range(REGULAR + 2, REGULAR + 6))})

    def run_lists(self):
        model, domains = self.model, self.model.domains
        pairs = [(user, domain, item) for user in self.users for domain in domains for item in self.get_items(0, 3, 70)]
        results = {
            "recommend": model.recommend(self.users, k=10),
            "only": model.recommend(self.sample, k=10, only=self.get_items(*range(0, 400, 7))),
            "only-wide": model.recommend(self.sample, k=10, only=self.get_items(*range(20, 260))),
            "exclude": model.recommend(self.sample, k=10, exclude=self.get_items(*range(40))),
            "keep-seen": model.recommend(self.sample, k=10, keep_seen=True),
            "long": model.recommend(self.sample[1:], self.domain, k=150),
            "score": model.score(pl.DataFrame(pairs, schema=["user", "domain", "item"], orient="row")),
            "history": model.history(self.sample),
        }
        if self.has_attributes:
            rules = {"where": "in_stock AND price < 30", "max_per": {"category": 3}, "boost": {"price < 10": 2}}
            results["rules"] = model.recommend(self.sample, k=10, diversity=0.3, **rules)
            results["seen-only"] = model.recommend(self.sample, k=5, seen_only=True)
            results["new-items"] = model.recommend(self.sample, self.domain, only=self.get_items(*NEW_ITEMS))
            results["together"] = model.similar(self.get_items(0, 1, 2), self.domain, k=5, kind="together")
        if "friends" in self.capabilities:
            results["friends"] = model.friends(self.users, k=10)
            results["friends-exclude"] = model.friends(self.sample, k=5, exclude=self.get_users(*range(100, 200)))
        if "update" in self.capabilities:
            new = {"history": self.build_new_rows(), "links": self.build_new_links()}
            results["new-rows"] = model.recommend(self.changed_users, k=10, **new)
            for name, numbers in ("basket", (2, 10, 18, 7)), ("basket-single", (12,)):
                basket = pl.DataFrame({"item": self.get_items(*numbers), "domain": self.domain})
                results[name] = model.recommend(basket=basket, k=10)
            if "friends" in self.capabilities:
                results["friends-new-rows"] = model.friends(self.changed_users, k=5, **new)
            if "explain" in self.capabilities:
                results["explain"] = model.explain(self.sample, domain=self.domain, k=2)
                items = self.get_items(41, 46)
                results["explain-new-rows"] = model.explain(self.changed_users, items, self.domain, reasons=2, **new)
        return results

    def run_similar(self):
        model, items = self.model, self.get_items(0, 1, 2, 30, 75)
        return {
            "similar": model.similar(items, self.domain, k=10),
            "similar-across": model.similar(items, self.domain, k=10, to=model.domains[-1]),
            "similar-exclude": model.similar(items, self.domain, k=5, exclude=self.get_items(*range(40))),
        }

    def run_update(self):
        """Empty for a model that accepts no new rows."""
        if "update" not in self.capabilities:
            return {}
        updated = self.model.update(self.build_new_rows(), self.build_new_links())
        return self.query_updated_model(updated, list(dict.fromkeys(self.changed_users + self.users)))

    def run_forget(self):
        return self.query_updated_model(self.model.update(forget=self.get_users(REGULAR, LINKS_ONLY)), self.users)

    def query_updated_model(self, model, users):
        results = {"recommend": model.recommend(users, k=10), "history": model.history(self.sample)}
        if "friends" in self.capabilities:
            results["friends"] = model.friends(users, k=5)
        return results


SUITES = {
    "lists": Queries.run_lists,
    "similar": Queries.run_similar,
    "update": Queries.run_update,
    "forget": Queries.run_forget,
}


def run_basic_queries(model):
    """The queries recorded in the CSV files of format 1, whose models were fitted on the demo's tables."""
    users = [f"shopper-{number:03}" for number in range(1, 9)]
    lists, capabilities = [model.recommend([*users, "stranger"], k=3)], model.info()["can"]
    if "explain" in capabilities:
        lists.append(model.recommend(basket=["Ocean Novel 1", "Jazz Age Epic 1"], k=3))
    if "friends" in capabilities:
        lists.append(model.friends(users, k=3))
    return pl.concat(lists, how="diagonal")
