"""The wording of the monitor's findings and actions. `since` is the time at which the finding began."""

_BROKEN = "The guardrail {metric} has been broken since {since:time}: {mean:number} a decision, against"
_SLOW_CHANGE_ADVICE = (
    "The models or the world have changed. Roll back, or take the guardrail out for one window to measure "
    "its reference afresh."
)
_NO_MODEL_SINCE = "No new model has gone live since the rollback at {since:time}."

FINDINGS = {
    # Traffic.
    "no_decisions": "The joined windows since {since:time} have no decision. The application stopped "
    "asking, or the server could not write to {location}. If requests have resumed, this clears once their "
    "window is joined. If not, check both.",
    "held_back": "Nothing has been learned since {since:time}, as its windows are held back.",
    "feed_failing": "The reward feed is failing, or the model's choices have stopped paying.",
    "mend_logs": "Mend the logs, or join again and ignore the check {checks}.",
    "no_rewards": "None of {rows:,} decisions since {since:time} got a reward.",
    "few_rewards": "{matched} of {rows:,} decisions since {since:time} got a reward.",
    "always_zero": "All {matched:,} rewards since {since:time} are 0, so there is nothing to learn, and no "
    "model is promoted. Check the value that the application sends as `reward`.",
    "cause_rewards_unmatched": "{lines:,} rewards name no decision: send each with its decision's event_id.",
    "cause_metrics_unnamed": "{lines:,} lines have a `metric`, so they are no rewards: send a reward "
    "without one.",
    "cause_rewards_unprompted": "{lines:,} rewards follow no decision of their unit: check how unit_id is "
    "spelled.",
    "check_rewards": "Check that the application reports rewards, and logs.rewards. Check the rewards' "
    "times too: one without a zone is read in the experiment's timezone.",
    "unplaced_rewards": "{unplaced:,} of {rewards:,} rewards since {since:time} name no item that their "
    "decision showed, so they do not count. Send each with `action`, the item that earned it.",
    # A fall in reward, and its likely causes.
    "reward_drop": "Reward has been down since {since:time}: {mean:number} in the last healthy window, "
    "against {usual:number} before{under}.",
    "first_under": ", first under {model_id}",
    "drop_feature": "Likely cause: a feature has changed.",
    "drop_ranking": "Likely cause: the model no longer tells good actions from bad, so the world has likely "
    "changed.",
    "drop_large": "Likely cause: the world or the model has changed.",
    "drop_lasting": "Likely cause: the world, the model or the time of day has changed.",
    "drop_base_rate": "Likely cause: the base rate, or a part of the reward feed, since the model still "
    "tells good from bad.",
    "drop_best_actions": "Likely cause: the best actions have changed. Training now leaves older rows out.",
    "drop_by_hand": "Likely cause: a forced deploy or a rollback. If that was not meant, deploy the model "
    "before it.",
    "check_application": "Check what changed in the application; if that data is wrong, exclude it.",
    # Changed features.
    "named_feature": "The feature {name}",
    "numbered_feature": "Feature {name}",
    "feature_missing": "{feature} is missing in {share:.0%} of decisions, against {before:.0%} before.",
    "feature_became_text": "{feature} holds text, where it held numbers.",
    "feature_became_numbers": "{feature} holds numbers, where it held text.",
    "feature_new_values": "{feature} has new values in {share:.0%} of decisions.",
    "feature_zero": "{feature} is always 0.",
    "feature_scale": "{feature} is about {size:number} in size, against {before:number} before.",
    "features_alike": "The same kind of change shows in {names}.",
    "feature_change": "That began at {since:time}, and the live model uses it. The application has "
    "likely changed what it sends: undo that, or let a new model learn it.",
    # Parts of the reward.
    "plain_reward_only": "That is the reward without its parts, which have not closed yet.",
    "part_never_seen": "The part {metric} has had no line in {rows:,} decisions since {since:time}, so no "
    "model learns it. Send reward lines with that metric within its wait, or remove the part.",
    "part_misnamed": "The part {metric} gets no lines, while some come with a metric that is not named. "
    "Give the part the name that the application sends.",
    "part_stopped": "The part {metric} has had no line in {rows:,} decisions since {since:time}, so it "
    "counts as unknown there. Mend its feed, or remove the part if it no longer earns anything.",
    # Guardrails.
    "guardrail_step": _BROKEN + " {reference:number} before and {limit}. The live model or the world has "
    "changed. If a deploy came just before, roll it back.",
    "guardrail_beyond_holdout": _BROKEN
    + " {reference:number} in the holdout and {limit}. "
    + _SLOW_CHANGE_ADVICE,
    "guardrail_beyond_reference": _BROKEN
    + " {reference:number} from {span} and {limit}. "
    + _SLOW_CHANGE_ADVICE,
    "nothing_promoted": "No model is promoted.",
    # The loop's progress.
    "overdue": "Nothing is joined after {since:time}, so nothing is learned or checked. "
    "Is the DAG paused, or red? Unpause it, or read its last failed task's log.",
    "learned_excluded": "The live model {model_id} learned {span}, which has been excluded. "
    "Roll back, or let a run train and deploy one without it.",
    "learned_erased": "The live model {model_id} learned from units that have been erased. The next run "
    "replaces it, unless the experiment is frozen or the new model is rejected: then deploy that by force.",
    "future_excluded": "{span} is excluded, which reaches into the future, so new windows in it are not "
    "learned. Undo the exclusion for the time that was not meant: `banditflow exclude --undo`, or the form.",
    "frozen": "The experiment has been frozen since {since:time}{reason}, so no new model is served. "
    "Unfreeze it once the cause has passed.",
    "in_brackets": " ({text})",
    "no_model_passes": f"{_NO_MODEL_SINCE} New ones may still learn the bad data: read their verdicts, and "
    "exclude it.",
    "no_model_approved": f"{_NO_MODEL_SINCE} One goes live only once its proposal is approved under "
    "Required Actions.",
    "canaries_undecided": "{count} canaries in a row have ended undecided since {since:time}. Windows "
    "likely have too few decisions to prove a small gain: lengthen gate.canary, or the period.",
    "job_failed": "{output} failed at {since:time}: {error} Its task's log has more.",
    "trial_failed": "The trial {label} failed: {error}",
    "trial_paused": "The trial {label} is paused. Resume it.",
    # The store, the server and the catalogue.
    "store_gone": "{error}",
    "store_missing": "The store {store} is missing on this machine. If the experiment is new, send traffic "
    "to its server, which creates the folder. If not, mount the folder or correct `store`.",
    "model_damaged": "{model_id} is served, but its files cannot be loaded, so a new server cannot start "
    "with it. {error} Or roll back.",
    "store_unreadable": "The store {store} cannot be read. {error}",
    "store_unreachable": "The store {store} cannot be read. {error_type}: {error}. Check the network "
    "and the credentials.",
    "server_down": "The server {server} does not answer ({error_type}), so applications get no decisions. "
    "Start it, or correct its address.",
    "server_of_other_experiment": "The server {server} serves the experiment {experiment!r}. "
    "Correct serving.url.",
    "server_behind": "The server {server} serves revision {served}, but the ledger is at {revision}. "
    "It cannot reach the store or load the model: read its log.",
    "catalogue_stale": "The catalogue cannot be read, so its last good version, {version}, stays in use. "
    "{error}",
    "catalogue_unreachable": "The catalogue cannot be reached from here: {error}. Check its address, the "
    "network and the credentials.",
    "catalogue_unusable": "The catalogue cannot be read, so nothing can be decided. {error}",
    "erasure_running": "An erasure is running or was interrupted, so the store still holds some of its "
    "units. The next run finishes it, and so does `banditflow prune`.",
    "erasure_blocked": "An erasure is not finished, and each run tries again. {obstacles}",
    "seen_since": "Seen since {since:time}.",
    # Why the monitor changed what is served.
    "alarm_answered": "An alarm: {kind}.",
    "exploring_began": "Rewards have fallen, so it explores.",
    "exploring_ended": "It explores no more than usual.",
    # Text that an earlier release stored in place of a message.
    "stored_text": "{text}",
}
