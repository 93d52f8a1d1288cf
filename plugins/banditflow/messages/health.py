"""The wording of failed health checks. Each gives its figure, its limit and what to do."""

_LOST = "{lost:,.6g} of {total:,.6g} ({share:.1%})"
_LEFT_OUT = "Of the reward, " + _LOST + " is left out, above health.{setting} ({limit:.1%}). Those lines"
_MATCHES = (
    "{matched:,} of {rows:,} decisions ({share:.1%}) got a reward, against {usual:.1%} before. "
    "health.min_match_ratio ({limit:g}) asks for at least {least:.1%}."
)

HEALTH = {
    "unread_file": "{file} {fault}, so any number of lines may be missing.",
    "unread_files": "{file} {fault}, and {others:,} more files cannot be read whole, so any number of lines "
    "may be missing.",
    "malformed_lines": "{malformed:,} of {lines:,} lines ({share:.1%}) are malformed, above "
    "health.max_malformed ({limit:.1%}). Most often, {fault}.",
    "lines_run_together": "Some hold several objects: end each with a newline.",
    "listed_in": "All are listed in the store, in {path}.",
    "malformed_rewards": "Of the reward, " + _LOST + " is in malformed lines, above health.max_unplaced "
    "({limit:.1%}). Most often, {fault}. All are listed in the join's {file}.",
    "conflicting_decisions": "{conflicting:,} of {decisions:,} decisions ({share:.1%}) share their event_id "
    "with a different decision and are set aside, above health.max_conflicting ({limit:.1%}). "
    "Give each decision an event_id of its own, and name the customer in unit_id.",
    "match_rate_collapsed": f"The match rate has collapsed: {_MATCHES}",
    "feed_dead": f"The reward feed looks dead: {_MATCHES}",
    "only_zeros": "The reward feed looks dead: all {matched:,} rewards are 0, where {expected:,.0f} should "
    "pay.",
    "wrong_probabilities": "The logged model does not reproduce the logged probability of {wrong} of "
    "{checked} sampled decisions ({share:.1%}), above health.max_wrong_probabilities ({limit:.1%}). "
    "Was the observation or the action changed after the decision?",
    "unchecked_probabilities": "The logged probabilities cannot be checked: {error}",
    # These four have the names of the line statuses that they are about.
    "rewards_unplaced": f"{_LEFT_OUT} name no item that their decision showed: send `action` with the item "
    "that earned it.",
    "rewards_unmatched": f"{_LEFT_OUT} name no decision of the recent windows: check the event ids and "
    "logs.decisions.",
    "rewards_ambiguous": f"{_LEFT_OUT} have a date on which their unit has several decisions: give them a "
    "time of day.",
    "rewards_conflicting": f"{_LEFT_OUT} have the reward_id of a line that differs in more than its time: "
    "give each reward its own id or none, or raise that limit if they are retries.",
    "stamped_early": "Of {series}, " + _LOST + " is stamped over {early_ms:duration} before its decision, "
    "above health.max_late ({limit:.1%}). Check the clock, time zone and unit of the timestamps, or raise "
    "join.lookback.",
    "came_late": "Of {series}, " + _LOST + " came after rewards.wait ({wait_ms:duration}), above "
    "health.max_late ({limit:.1%}). A wait of {needed_ms:duration} would have caught {caught:.0%} of what "
    "has come so far: set rewards.wait to that. If the decisions did not cause what came later, raise the "
    "limit.",
    "metric_came_late": "Of {series}, " + _LOST + " came after its wait ({wait_ms:duration}), above "
    "health.max_late ({limit:.1%}). A wait of {needed_ms:duration} would have caught {caught:.0%} of what "
    "has come so far: give the metric that wait. If the decisions did not cause what came later, raise the "
    "limit.",
    "in_part": "This is about the part {metric}. {message}",
    "reward_series": "the reward",
    "metric_series": "the metric {metric}",
    "notice_series": 'the lines with "shown": false',
    "with_earlier_windows": "{series} in this window and the ones before it",
}
