"""The join against a plain statement of its rules."""

import hashlib
import math
from collections import Counter
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.rig import LENIENT, START, Rig, decision, reward

WAIT, WINDOW, T0 = 600, range(3600), START.timestamp()
IDS = st.sampled_from(["p", "q", "r", "s", 2**127])
# Few values, close to the edges, so that ties and repeats are common.
SECONDS = st.sampled_from([-600, -1, 0, 1, 599, 600, 601, 3000, 3599, 3600, 3601, 4199])
DECISIONS = st.builds(decision, IDS, SECONDS, action=st.sampled_from("aaaaab"))
REWARDS = st.builds(
    lambda line, optional: line | optional | {"type": "rewards"},
    st.builds(reward, IDS, st.sampled_from([-2, 0, 0.1, 1]), st.none() | SECONDS),
    st.fixed_dictionaries(
        {}, optional={"reward_id": st.sampled_from("xy"), "received_at": SECONDS.map(T0.__add__)}
    ),
)
NOTICES = st.builds(lambda event_id: {"event_id": event_id, "shown": False}, IDS)
LINES = st.lists(
    st.one_of(DECISIONS, DECISIONS, REWARDS, REWARDS, REWARDS, NOTICES, st.just(b"{")), max_size=25
)
COMBINE = {
    "first": lambda paid: min(paid)[1],
    "last": lambda paid: max(paid)[1],
    "sum": lambda paid: math.fsum(value for _, value in paid),
    "mean": lambda paid: fmean(value for _, value in paid),
    "max": lambda paid: max(value for _, value in paid),
}


def plain_join(lines, combine):
    counts = Counter(malformed=lines.count(b"{"))
    parsed = [line for line in lines if line != b"{"]
    hidden = [line["event_id"] for line in parsed if "shown" in line]
    counts["not_shown_notices"] = len(hidden)

    decided_at, fates = {}, {}
    decisions = sorted((line for line in parsed if "action" in line), key=lambda line: line["timestamp"])
    for line in decisions:
        key, second = line["event_id"], int(line["timestamp"] - T0)
        if second not in WINDOW:
            fate = "outside_window"
        elif len({other["action"] for other in decisions if other["event_id"] == key}) > 1:
            fate = "conflicting"
        else:
            fate = "duplicate" if key in decided_at else "not_shown" if key in hidden else "used"
        decided_at.setdefault(key, second), fates.setdefault(key, fate)
        counts[f"decisions_{fate}"] += 1

    def second_of(line):
        stamp = line.get("timestamp", line.get("received_at"))
        return None if stamp is None else int(stamp - T0)

    seen, paid = {}, {key: [] for key, fate in fates.items() if fate == "used"}
    rewards = [line for line in parsed if "reward" in line]
    for line in sorted(
        rewards, key=lambda line: (second_of(line) is not None, second_of(line), line["reward"])
    ):
        key, second = line["event_id"], second_of(line)
        identity = key, line.get("reward_id") or (line["reward"], line.get("timestamp")), line["reward"] < 0
        if identity in seen:
            fate = "duplicate" if seen[identity] == line["reward"] else "conflicting"
        elif key not in decided_at:
            fate = "unmatched" if second is None or second in WINDOW else "outside_window"
        elif (
            second is not None
            and second - decided_at[key] > WAIT
            and (decided_at[key] in WINDOW or second in WINDOW)
        ):
            fate = "late"
        else:
            fate = (
                "outside_window" if decided_at[key] not in WINDOW else "used" if key in paid else "set_aside"
            )
        seen.setdefault(identity, line["reward"])
        counts[f"rewards_{fate}"] += 1
        if fate == "used":
            paid[key].append((decided_at[key] if second is None else second, line["reward"]))
    return {str(key): COMBINE[combine](values) if values else -5 for key, values in paid.items()}, +counts


@settings(max_examples=80)
@given(LINES, st.sampled_from(list(COMBINE)), st.randoms(use_true_random=False))
@pytest.mark.slow
def test_the_join_follows_its_rules_in_any_order(tmp_path_factory, lines, combine, random):
    rules = {"combine": combine, "default": -5}
    rig = Rig(tmp_path_factory.mktemp("join"), rewards=rules, health=LENIENT)
    lines = [*lines, *random.sample(lines, len(lines) // 3)]
    random.shuffle(lines)
    for part in range(3):
        rig.log("decisions", lines[part::3], hour=random.choice([0, 1, None]))

    joined = rig.join()
    expected, counts = plain_join(lines, combine)
    rows = rig.rows(joined)
    assert rows.keys() == expected.keys()
    for key, row in rows.items():
        assert math.isclose(row["reward"], expected[key], abs_tol=1e-12)
        assert row["sample_prob"] == int(hashlib.md5(key.encode()).hexdigest()[:8], 16) / 2**32
    assert +Counter(joined.counts) == counts
    assert sum(joined.counts.values()) == len(lines)
