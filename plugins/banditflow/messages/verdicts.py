"""The wording of verdicts, and of the choice among trials. `subject` is the model that a ruling is on."""

SPLIT_BY_UNIT = (
    "Only new units are evidence. To keep whole units out of training, import or join the rows again "
    "with their unit_id and without a sample_prob, and train again."
)
_NOT_JUDGED = "{subject} cannot be judged yet:"
_NEEDS_PROOF = "{subject} needs proof, because"
_BARRED = "{subject} may not be served:"

VERDICTS = {
    # A comparison, and the conclusions that it can end in.
    "comparison": "{subject} earns {difference:+z.1%} against {rival:model} "
    "({low:+z.1%} to {high:+z.1%}, on {rows:decision|decisions}): {conclusion}.",
    "comparison_without_estimate": "{subject} earns between {low:+z.1%} and {high:+z.1%} against "
    "{rival:model} ({rows:decision|decisions}, too few where the two differ): {conclusion}.",
    "surely_more": "surely more",
    "surely_less": "surely less",
    "not_surely_less": "not surely less",
    "within_allowance": "within the {allowance:.1%} loss allowed",
    "not_proved": "not proved",
    "needs_events": "not proved. About {events:,} more events would decide",
    "needs_canary_events": "not proved. About {events:,} more events would decide, under a canary",
    "breaks_guardrail": "it breaks a guardrail",
    "may_break_guardrail": "it may break a guardrail",
    "canary_trails": "it trails",
    "canary_ran_out": "not proved, and this was its last stage",
    "canary_guardrail": "not proved, and a guardrail stops it",
    "canary_no_stages": "not proved, and gate.canary is empty",
    # The kind of candidate. Each `needs_proof_` code ends in a Basis.
    "refit_passes": "{subject} is a refit of the live model, and passes the backtest, so it needs no proof.",
    "refit_leads_now": "{subject} is a refit of the live model. It is behind in the closed windows, "
    "but surely ahead in the newest, even after what it gives up of the open parts.",
    "refit_rejected": "{subject} is a refit of the live model, but this evidence is against it.",
    "needs_proof_other_settings": f"{_NEEDS_PROOF} its settings differ from the live model's.",
    "needs_proof_other_code": f"{_NEEDS_PROOF} its learner's code differs from the live model's.",
    "needs_proof_chosen_range": f"{_NEEDS_PROOF} it learned a chosen range of time.",
    "needs_proof_chosen_split": f"{_NEEDS_PROOF} it was trained with a chosen split.",
    "needs_proof_chosen_parent": f"{_NEEDS_PROOF} it was trained with a chosen parent, or from scratch.",
    "needs_proof_chosen_data": f"{_NEEDS_PROOF} it learned chosen data.",
    "needs_proof_older_data": f"{_NEEDS_PROOF} its data is older than the live model's, "
    "or has been joined again.",
    "needs_proof_baseline": f"{_NEEDS_PROOF} it would replace your own rule.",
    "needs_proof_rollback": f"{_NEEDS_PROOF} it would be the first model after a rollback.",
    "needs_proof_required": f"{_NEEDS_PROOF} gate.refits is prove.",
    "needs_proof_guardrail": f"{_NEEDS_PROOF} the test rows do not show that this refit keeps to the "
    "guardrails.",
    "needs_proof_withdrawal": f"{_NEEDS_PROOF} the last refit did worse than the model that it replaced.",
    "backtest_impossible": f"{_NEEDS_PROOF} no row has a probability with which to backtest this refit.",
    "backtest_unsupported": f"{_NEEDS_PROOF} this refit takes actions that the logs hold too seldom for a "
    "backtest.",
    "backtest_behind": _NEEDS_PROOF + " this refit earns {loss:number} a decision less in a backtest on "
    "{rows:,} rows.",
    # Why there is no evidence, and what to do about it.
    "all_learned": f"{_NOT_JUDGED} there is no row that neither it nor its rival learned from. "
    "Wait for the next window.",
    "none_held_out": f"{_NOT_JUDGED} there is no row that neither it nor its rival learned from, since "
    "split is 1. Lower split, and train again.",
    "too_few_rows": f"{_NOT_JUDGED} there is no test row yet, which is a row that training leaves out. "
    "Wait for the next window, or lower split.",
    "no_data": f"{_NOT_JUDGED} there is no row that is joined or imported, healthy and not excluded. "
    "Join or import some.",
    "slates_need_canary": f"{_NOT_JUDGED} shortlists and slates can only be proved on live traffic, "
    "by a canary.",
    "no_probabilities": f"{_NOT_JUDGED} there is no row with a probability among those left out of "
    "training, and without one nothing can be estimated. Import the history again with its column of "
    "probabilities, or with --probability P if every action had the same known chance, as in an A/B test.",
    "no_baseline_action": f"{_NOT_JUDGED} there is no row with a baseline_action among those left out of "
    "training, so what the baseline rule would have done is not known. Send baseline_action with each "
    "request, or import it as a column.",
    "all_repeated": f"{_NOT_JUDGED} there is no row but copies of decisions that it or its rival learned "
    "from other data. Wait for the next window.",
    "all_units_learned": f"{_NOT_JUDGED} its units keep one action, and it or its rival learned from every "
    f"one of them. {SPLIT_BY_UNIT}",
    "few_units": _NOT_JUDGED + " its units keep one action, and fewer than {least} of them are left out of "
    "training. Wait for more units, or lower split.",
    "metrics_open": _NOT_JUDGED + " no window has closed for {metrics}, with lines that count.",
    "canary_needs_window": "{subject} is judged once a window served under it closes.",
    "canary_needs_slates": "{subject} is judged once it has made some decisions.",
    # Why a model may not be served, whatever the evidence.
    "barred_rolled_back": f"{_BARRED} it, or a model it descends from, was rolled back. "
    "Only a forced deploy brings it back.",
    "barred_excluded": _BARRED + " it learned {span}, which is excluded. Train again.",
    "barred_erased": f"{_BARRED} it learned from units that have been erased. Train again.",
    "barred_same_data": _BARRED + " it has the data of {model_id}, which was rolled back. "
    "It takes new data, or force.",
    "barred_only_zeros": f"{_BARRED} every reward that it learned from the logs is 0. "
    "Check that the application sends its rewards.",
    "barred_before_change": f"{_BARRED} it has learned nothing since the reward fell.",
    # Other reasons for a ruling.
    "already_live": "{subject} is live already.",
    "nothing_live": "No model is live yet.",
    "gate_off": "The gate is off.",
    "live_is_newer": "The live model has learned newer data.",
    "live_learned_erased": "The live model learned from units that have been erased.",
    "waits_for_canary": "It waits until the canary has ended, unless it earns surely more.",
    "for_comparison": "For comparison:",
    "worse_than_logs": "To serve the rule that made the logs meanwhile, add `baseline` to the experiment's "
    "file. If that rule used something that the logs lack, add it as a feature.",
    "history_needed": "The imported history, with {rewarded:,} rewards in {rows:,} decisions, is not enough "
    "evidence: since only the rows left out of training count, and if the estimate holds, it would take "
    "about {rewarded_needed:,} rewards in {rows_needed:,} decisions.",
    "refit_did_worse": "The refit {model_id} did clearly worse than that model, which it replaced: the mean "
    "reward fell from {before:number} to {after:number}. Refits need proof until a canary has done well. "
    "Check what has changed for the learner.",
    # Rows that were left out, and rewards that were clipped.
    "repeated_rows": "{rows:row was|rows were} left out as repeated: other data holds the same decisions.",
    "learned_unit_rows": "{rows:row was|rows were} left out, of learned units that keep one action. "
    + SPLIT_BY_UNIT,
    "memory_full": "Only a sample of {rows:,} rows fits in train.memory_mb. Raise it to use more.",
    "capped_rewards": "{count:reward|rewards} above rewards.cap counted as {cap:,.10g}.",
    "outliers": "{count:reward|rewards} far beyond all others (as far as {furthest:,.10g}) counted as the "
    "nearer of {low:,.10g} and {high:,.10g}, until another of like size comes. "
    "To count it at once, set rewards.outliers to keep.",
    # Guardrails. Each `unmeasured_` code ends in an Unmeasured.
    "metric_change": "It changes {metric} by {difference:+z.1%} (between {low:+z.1%} and {high:+z.1%}), "
    "{conclusion}.",
    "surely_beyond": "surely beyond {limit}",
    "perhaps_beyond": "perhaps beyond {limit}",
    "within_limit": "probably within its limit",
    "rise_allowed": "the rise of {share:.0%} allowed",
    "fall_allowed": "the fall of {share:.0%} allowed",
    "metric_absent": "None of these decisions has any {metric}.",
    "limit_used": "Its rival has used part or all of the limit, with {mean:number} a decision against the "
    "reference's {reference:number}.",
    "unmeasured_not_joined": "No row has been joined with the guardrail {metric} yet. "
    "Wait until a window has closed for it.",
    "unmeasured_late": "The guardrail {metric} is not measured, as most metrics come too late. "
    "Raise its wait, or rewards.wait.",
    "unmeasured_misnamed": "The guardrail {metric} gets no lines, while some come with a metric that no "
    "guardrail names. Give the guardrail the name that the application sends.",
    "unmeasured_stopped": "The guardrail {metric} has stopped getting lines. "
    "Mend their feed, or remove the guardrail.",
    "unmeasured_never_seen": "The guardrail {metric} has never had a line. Send reward lines with that "
    "metric within its wait, or remove the guardrail.",
    # The choice among trials.
    "only_candidate": "{label} is the only candidate with a model.",
    "first_candidate": "{label} wins as the first of {candidates}, since there are no test rows to "
    "compare them on.",
    "best_candidate": "{label} is the best of {candidates}, with an estimated reward of {reward:number} on "
    "{rows:,} rows.",
    "in_those_rows": "In those rows,",
    "without_model": "Without a model: {labels}.",
}
