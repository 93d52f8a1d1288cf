"""Eight more worlds, to check a finished change of the learner.

Latency and WatchTime, with other seeds, helped to choose the constants for heavy tails. The rest chose none.
"""

import numpy as np

from benchmarks.arena.world import Window, World, labels, records, rounded, sigmoid


class Latency(World):
    """Five back ends, rewarded by minus the milliseconds. Fixed cost trades against cost per byte."""

    windows, events = 10, 1000

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.distance = self.random.uniform(20, 140, (6, 5))
        self.startup = np.array([5, 20, 45, 80, 130]) * self.random.uniform(0.8, 1.2, 5)
        self.per_kb = np.array([1.6, 1.1, 0.7, 0.45, 0.3]) * self.random.uniform(0.8, 1.2, 5)

    def window(self, number: int) -> Window:
        random, count = self.random, self.events
        zone, size = random.integers(6, size=count), random.lognormal(4, 1, count)
        usual = self.distance[zone] + self.startup + np.outer(size, self.per_kb)
        timeout_chance, timeout = 0.005, 3000
        taken = usual * random.gamma(6, 1 / 6, usual.shape)
        taken += timeout * (random.random(usual.shape) < timeout_chance)
        observations = records(
            zone=labels("z", zone),
            kilobytes=rounded(size, 1),
            client=labels("c", random.integers(8, size=count)),
        )
        menus = [labels("backend", range(5))] * count
        return Window(observations, menus, -usual - timeout * timeout_chance, -taken.round(1))


class Ratings(World):
    """A hundred and twenty courses, of which 30 are offered, rated from 1 to 5. Events are few."""

    windows, events = 12, 400

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.subject, self.level = self.random.integers(8, size=120), self.random.integers(3, size=120)
        self.quality, self.taste = self.random.normal(0, 0.35, 120), self.random.normal(0, 0.3, (4, 8))
        described = records(subject=labels("subject", self.subject), level=labels("level", self.level))
        self.items = dict(zip(labels("course", range(120)), described, strict=True))

    def window(self, number: int) -> Window:
        random, count = self.random, self.events
        role, years = random.integers(4, size=count), random.integers(12, size=count)
        offered = random.random((count, 120)).argsort(axis=1)[:, :30]
        mismatch = np.abs(self.level[offered] - years[:, None] // 4)
        logits = (
            1.1 + self.quality[offered] + self.taste[role[:, None], self.subject[offered]] - 0.4 * mismatch
        )
        liking = sigmoid(logits + random.normal(0, 0.4, (count, 1)))  # some rate everything higher
        menus = [labels("course", menu) for menu in offered]
        observations = records(role=labels("role", role), years=years)
        return Window(observations, menus, 1 + 4 * liking, 1.0 + random.binomial(4, liking))


class WatchTime(World):
    """Ten shows, rewarded by minutes with a Pareto tail. The base rate has a season of six windows."""

    windows = 12

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.starts, self.length = self.random.normal(0, 0.3, 10), self.random.normal(0, 0.3, 10)
        self.by_screen, self.by_taste = (
            self.random.normal(0, 0.25, (3, 10)),
            self.random.normal(0, 0.25, (4, 10)),
        )

    def window(self, number: int) -> Window:
        random, count, shape = self.random, self.events, 2.2
        screen, taste = random.integers(3, size=count), random.normal(size=(count, 4))
        chances = sigmoid(-0.8 + 0.6 * np.sin(number * np.pi / 3) + self.starts + taste @ self.by_taste)
        minutes = 12 * np.exp(self.length + self.by_screen[screen] + 0.4 * (screen[:, None] == 2))
        paid = self.clicks(chances) * minutes * (shape - 1) * random.pareto(shape, chances.shape)
        tastes = {f"taste_{axis}": rounded(taste[:, axis], 3) for axis in range(4)}
        observations = records(screen=labels("screen", screen), **tastes)
        return Window(observations, [labels("show", range(10))] * count, chances * minutes, paid.round(2))


class Pricing(World):
    """Twelve prices on a smooth demand curve, whose middle depends on the country and a competitor."""

    windows, events = 12, 1500
    PRICES = np.arange(10, 70, 5)

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.worth = self.random.uniform(15, 50, 5)

    def window(self, number: int) -> Window:
        random, count = self.random, self.events
        country, competitor = random.integers(5, size=count), random.uniform(15, 60, count)
        returning = random.random(count) < 0.3
        worth = 0.65 * self.worth[country] + 0.35 * competitor + 6 * returning
        chances = 0.35 * sigmoid((worth[:, None] - self.PRICES) / 6)
        observations = records(
            country=labels("country", country),
            competitor=rounded(competitor, 2),
            returning=returning.astype(int),
            hour=random.integers(24, size=count),
        )
        menus = [labels("price", self.PRICES)] * count
        return Window(observations, menus, chances * self.PRICES, self.clicks(chances) * self.PRICES)


class Triage(World):
    """Four treatments, of which thresholds on three of 30 numbers tell the best."""

    windows, events = 10, 1000

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.telling, self.cuts = self.random.permutation(30)[:3], self.random.uniform(-0.5, 0.5, 3)

    def window(self, number: int) -> Window:
        values = self.random.normal(size=(self.events, 30))
        first, second, third = (values[:, self.telling] > self.cuts).T
        is_best = np.column_stack([first & second, first & ~second, ~first & third, ~first & ~third])
        chances = 0.2 + 0.1 * (np.abs(values[:, self.telling[:1]]) > 1) + 0.18 * is_best
        observations = records(**{f"m{column}": rounded(values[:, column], 3) for column in range(30)})
        return Window(observations, [labels("t", range(4))] * self.events, chances, self.clicks(chances))


class Signups(World):
    """Four pages with about 1% conversions. Halfway, the best page of one source becomes its worst."""

    windows = 12

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        effects = np.array([self.random.permutation([0.9, 0.1, -0.3, -0.7]) for _ in range(3)])
        self.logits = np.array([[-4.7], [-5.1], [-5.5]]) + effects

    def window(self, number: int) -> Window:
        random, count = self.random, self.events
        if number == self.windows // 2:
            best, worst = self.logits[0].argmax(), self.logits[0].argmin()
            self.logits[0, [best, worst]] = self.logits[0, [worst, best]]
        source = random.choice(3, count, p=[0.4, 0.4, 0.2])
        observations = records(
            source=labels("source", source),
            browser=labels("browser", random.integers(5, size=count)),
            width=random.integers(320, 2000, count),
        )
        chances = sigmoid(self.logits[source])
        return Window(observations, [labels("page", range(4))] * count, chances, self.clicks(chances))


class Baskets(World):
    """Six layouts of a shop, rewarded by revenue. One visit in twelve buys, and orders are log-normal."""

    windows, events = 12, 3000

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.buys, self.spends = self.random.normal(0, 0.25, (4, 6)), self.random.normal(0, 0.2, 6)
        self.by_loyalty = self.random.normal(0, 0.2, 6)

    def window(self, number: int) -> Window:
        random, count, spread = self.random, self.events, 1.1
        channel, loyalty = random.integers(4, size=count), random.normal(size=(count, 1))
        chances = sigmoid(-2.5 + self.buys[channel] + loyalty * (0.3 + self.by_loyalty))
        orders = 60 * np.exp(self.spends + 0.25 * loyalty)
        paid = self.clicks(chances) * orders * random.lognormal(-(spread**2) / 2, spread, chances.shape)
        observations = records(
            channel=labels("channel", channel),
            loyalty=rounded(loyalty[:, 0], 2),
            weekday=labels("day", random.integers(7, size=count)),
        )
        return Window(observations, [labels("layout", range(6))] * count, chances * orders, paid.round(2))


class Fraud(World):
    """Four checks of a payment. A stricter one loses sales, and stops more of the rare, large chargebacks."""

    windows, events = 12, 3000
    SALES_KEPT, FRAUD_MISSED = np.array([1, 0.95, 0.85, 0.6]), np.array([1, 0.6, 0.25, 0.05])

    def window(self, number: int) -> Window:
        random, count = self.random, self.events
        amount, risk = random.lognormal(3.5, 0.7, (count, 1)), random.normal(size=(count, 1))
        abroad = random.random((count, 1)) < 0.2
        sales = np.tile(self.SALES_KEPT, (count, 1))
        fraud = sigmoid(-4.5 + 1.1 * risk + abroad) * self.FRAUD_MISSED
        margin, loss = 0.1 * amount, 15 + amount
        paid = self.clicks(sales) * margin - self.clicks(fraud) * loss
        observations = records(
            amount=rounded(amount[:, 0], 2), risk=rounded(risk[:, 0], 2), abroad=abroad[:, 0].astype(int)
        )
        menus = [["none", "address", "code", "review"]] * count
        return Window(observations, menus, sales * margin - fraud * loss, paid.round(2))


UNSEEN = {
    world.__name__.lower(): world
    for world in (Latency, Ratings, WatchTime, Pricing, Triage, Signups, Baskets, Fraud)
}
