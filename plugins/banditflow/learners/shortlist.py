"""Shortlist a few items of a large catalogue for one request. See docs/catalogue.md.

A shortlist has items that are drawn at random, the policy's best items, and promising items of which the
policy is unsure. It is then the decision's menu.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from banditflow.features.arrays import Features, Indices, Mask
from banditflow.learners.items import CatalogueItems, ItemRules
from banditflow.learners.policy import ModelPolicy, Policy

RANDOM_ITEMS, BEST_ITEMS, UNCERTAIN_ITEMS = 6, 5, 5
SAMPLED_ITEMS = 1000
RANKED_ITEMS = 200  # of the sample. The uncertain items are the best of these.
CHOICES_PER_PLACE = 2  # under `max_per`, one value may have so many items for every place that it may fill


class Shortlist(NamedTuple):
    """The shortlisted items, with those that were drawn at random first."""

    ids: list[str]
    random_count: int


def shortlist(
    policy: Policy,
    observation: Features,
    items: CatalogueItems,
    seed: int,
    *,
    slots: int = 1,
    excluded: Collection[str] = (),
) -> Shortlist:
    """Return a policy's shortlist of the eligible items, of which there must be at least one."""
    eligible, random = items.eligible_without(excluded), np.random.default_rng(seed)
    sample = _sample(eligible, random)
    drawn = sample[:RANDOM_ITEMS].tolist()
    rules = items.rules._replace(eligible=eligible)
    if slots == 1:  # `max_per` limits only slates
        rules = ItemRules({}, eligible, rules.codes[:0])
    # Under `max_per`, a chosen item may rule out others. With this many, one is left for the last place.
    count = max(BEST_ITEMS, slots + 2, CHOICES_PER_PLACE * len(rules.limits) * (slots - 1) + 1)
    picks = _Shortlister(observation, items, rules, sample, count).picks(policy, random)
    return Shortlist([items.ids[row] for row in dict.fromkeys(drawn + picks)], len(drawn))


def disagreement(
    model: Policy, rival: Policy, observations: Sequence[Features], items: CatalogueItems
) -> float:
    """Return the share of the items that the rival ranks above the model's best item, on average.

    It is near 0 if both would shortlist alike, and near a half if their rankings are unrelated.
    """
    if not (isinstance(model, ModelPolicy) and isinstance(rival, ModelPolicy)):
        return 0
    random, rules, shares = np.random.default_rng(0), ItemRules.none(len(items)), []
    for observation in observations:
        shortlister = _Shortlister(observation, items, rules, _sample(rules.eligible, random), best_count=1)
        best = shortlister.picks(model, random)[0]
        rows = np.append(best, _sample(rules.eligible, random)[:RANKED_ITEMS])
        scored = rival.score_catalogue(observation, items)
        scores = np.asarray(scored[0])[rows] if scored else rival.score_items(observation, items, rows)
        shares.append(np.mean(scores[1:] > scores[0]))
    return float(np.mean(shares))


def _sample(eligible: Mask, random: np.random.Generator) -> Indices:
    """Return a uniform sample of the eligible rows, in random order."""
    # Draw from all rows, so that the sample stays the same when an item outside it sells out.
    rows = random.choice(len(eligible), min(SAMPLED_ITEMS, len(eligible)), replace=False)
    if len(rows := rows[eligible[rows]]) >= SAMPLED_ITEMS // 2:
        return rows
    rows = np.flatnonzero(eligible)
    return random.choice(rows, min(SAMPLED_ITEMS, len(rows)), replace=False)


class _Shortlister(NamedTuple):
    """Picks a policy's best and uncertain items for one request."""

    observation: Features
    items: CatalogueItems
    rules: ItemRules  # as they hold for this request
    sample: Indices
    best_count: int

    def picks(self, policy: Policy, random: np.random.Generator) -> list[int]:
        """Return the rows of a policy's best items, and then of its uncertain ones."""
        scored = isinstance(policy, ModelPolicy) and policy.score_catalogue(self.observation, self.items)
        if not scored:
            return self._picks_from_sample(policy, random)
        scores, errors = map(np.asarray, scored)
        uncertain = self.sample[np.argsort(-errors[self.sample], kind="stable")[:RANKED_ITEMS]]
        # Few items beat the sample's third best, so rank all items only if those are too few.
        leading = np.flatnonzero((scores >= np.sort(scores[self.sample])[-3:][0]) & self.rules.eligible)
        if len(best := self._best_of(leading, scores[leading], self.best_count)) < self.best_count:
            rows = np.flatnonzero(self.rules.eligible)
            best = self._best_of(rows, scores[rows], self.best_count)
        return best + self._best_of(uncertain, scores[uncertain], UNCERTAIN_ITEMS)

    def _picks_from_sample(self, policy: Policy, random: np.random.Generator) -> list[int]:
        """Rank a sample and the model's favourites, for a policy that cannot score all items."""
        rows = sample = self.sample[:RANKED_ITEMS]
        scores, eligible = np.zeros(len(rows)), self.rules.eligible
        if isinstance(policy, ModelPolicy):
            known = [self.items.rows[name] for name in policy.favourites if name in self.items.rows]
            favourites = np.setdiff1d(np.array(known, np.intp), sample)
            rows = np.append(sample, favourites[eligible[favourites]])
            scores = policy.score_items(self.observation, self.items, rows)
        best = self._best_of(rows, scores, self.best_count)
        if len(best) < self.best_count:  # `max_per` needs values that are too rare for the sample
            rows = np.flatnonzero(eligible)
            return best + self._best_of(rows, random.random(len(rows)), self.best_count)
        others = ~np.isin(sample, best)
        return best + self._best_of(sample[others], scores[: len(sample)][others], UNCERTAIN_ITEMS)

    def _best_of(self, rows: Indices, row_scores: np.ndarray, count: int) -> list[int]:
        """Return the rows with the highest scores, varied enough for `max_per`."""
        scores, best = np.fmax(row_scores, -1e30), list[int]()  # a copy, without NaN
        columns = list(zip(self.rules.codes[:, rows], self.rules.limits, strict=True))
        while len(best) < min(count, len(rows)) and scores[position := int(scores.argmax())] > -np.inf:
            best.append(position)
            scores[position] = -np.inf
            for codes, limit in columns:
                code = codes[position]
                if code and codes[best].tolist().count(code) >= CHOICES_PER_PLACE * limit:
                    scores[codes == code] = -np.inf
        return list(rows[best].tolist())
