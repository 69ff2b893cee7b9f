"""External models that implement the protocol of `compare`."""

import polars as pl


class Constant:
    """Gives every item the same score."""

    def fit(self, rows, links, seed):
        self.items = rows.select("domain", "item").unique().sort("item")

    def recommend(self, users, domain, k):
        return users.to_frame("user").join(self.items.filter(domain=domain), how="cross")

    def score(self, pairs):
        return [0.0] * len(pairs)


class OwnGroup(Constant):
    """Ranks the items of the user's own group first if it is fitted with links, and last otherwise."""

    def fit(self, rows, links, seed):
        super().fit(rows, links, seed)
        self.sign = -1 if links is None else 1

    def recommend(self, users, domain, k):
        pairs = super().recommend(users, domain, k)
        return pairs.with_columns(score=self.score(pairs))

    def score(self, pairs):
        user_group, item_group = (pairs[role].str.head(3) for role in ("user", "item"))
        return self.sign * (user_group == item_group).cast(pl.Float64)
