"""Slates are judged whole, and only on traffic that two models shared at random. See docs/catalogue.md."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditflow.evaluation.estimators import Floats, Logged
from banditflow.evaluation.scores import Block
from banditflow.store.rows import Rows

FEW = 0.05  # of the rows
NO_CAP = 1e9  # a small canary has large weights, but nothing in it is guessed


def comparable(rows: Rows, model_id: str, rival: str | None) -> Rows | None:
    """Return the rows without slates that say nothing of these two; None if that is all of many slates."""
    if not (slates := rows.are_slates).any():
        return rows
    useful = ~slates
    useful[slates] = ~np.isnan(_shares(rows.where(slates), model_id, rival)[1])
    return rows.where(useful) if (useful & slates).any() or slates.mean() <= FEW else None


def as_block(slates: Rows, model_id: str, rival: str | None, usual: float) -> Block:
    """Return the slates as a choice between two actions: the rival's slate, and the model's."""
    by_model, share = _shares(slates, model_id, rival)
    chosen, served = by_model.astype(np.intp), np.column_stack([1 - share, share])
    probability = served[np.arange(len(slates)), chosen]
    logged = Logged(chosen, probability, slates.numbers("reward"), np.full_like(served, usual), served)
    model, other = (np.tile(policy, (len(slates), 1)) for policy in ([0.0, 1.0], [1.0, 0.0]))
    return Block(logged, model, other, np.ones(len(slates)), cap=NO_CAP)


def _shares(slates: Rows, model_id: str, rival: str | None) -> tuple[Floats, Floats]:
    """Return 1 where the model filled the slate, and its share of that revision (NaN unless both served)."""
    by_model, either = (
        pc.is_in(slates.table["model_id"], pa.array(ids, pa.string())).to_numpy()
        for ids in ([model_id], [model_id, rival])
    )
    revisions = slates.numbers("revision")
    groups = np.unique(revisions, return_inverse=True)[1]
    share = (np.bincount(groups, by_model) / np.maximum(np.bincount(groups, either), 1))[groups]
    is_shared = either & ~np.isnan(revisions) & (share > 0) & (share < 1)
    return by_model.astype(float), np.where(is_shared, share, np.nan)
