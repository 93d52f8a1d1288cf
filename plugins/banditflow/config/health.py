"""The `health` section, and the names of its checks."""

from typing import Literal

from banditflow.config.section import Section, Share

Check = Literal[
    "malformed", "late", "unplaced", "conflicts", "ambiguous", "match_rate", "probabilities", "missing_logs"
]


class Health(Section):
    """The limits beyond which a window is held back."""

    max_malformed: Share = 0.05
    """The share of malformed lines that a window may have."""
    max_late: Share = 0.5
    """The share of the reward, or of a part or a guardrail, that may come after the wait."""
    max_unplaced: Share = 0.5
    """The share of the reward that may name no decision, name no item of its decision, or be malformed."""
    max_conflicting: Share = 0.5
    """The share of decisions that may be set aside, since another decision has the same id."""
    max_ambiguous: Share = 0.05
    """The share of the reward that may be left out, since its date fits several decisions or its `reward_id`
    is that of a different reward."""
    min_match_ratio: Share = 0.25
    """The lowest share of decisions with a reward, relative to the windows before."""
    max_wrong_probabilities: Share = 0.05
    """The share of sampled decisions whose logged probability may differ from what their model gives."""
