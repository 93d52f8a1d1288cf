-- Joins decisions to rewards, and gives every line one status, in the column `fate`. docs/logs.md states the rules.
-- `lines` is as lines.sql makes it, and `ranks` gives each file's place among the join's.

CREATE MACRO in_window(time) AS time >= getvariable('start') AND time < getvariable('end');
-- Lines beyond these bounds may or may not be among the files, so they must not change a row.
CREATE MACRO in_reach(time) AS time >= getvariable('reach_start') AND time < getvariable('reach_end');
CREATE MACRO too_early(delay) AS coalesce(delay < -getvariable('early'), false);
CREATE MACRO wait_of(metric) AS @wait_of_metric@;
CREATE MACRO too_late(delay, metric := NULL) AS coalesce(delay > wait_of(metric), false);
-- A date without a time stands for the moment of that day that is nearest to the decision.
CREATE MACRO earned_at(time, day_end, decided) AS
    CASE WHEN day_end IS NULL THEN time ELSE least(greatest(decided, time), day_end) END;
CREATE MACRO items_of(slate) AS json_extract_string(slate, '$[*].action');
-- The fields of a reward's line beside its id, amount and times.
CREATE MACRO other_fields(raw, id) AS json_normalize(json_merge_patch(decode(raw), '{"' || id
    || '": null, "reward_id": null, "reward": null, "timestamp": null, "received_at": null, "type": null}'));
CREATE MACRO eligible(actions) AS coalesce(actions, to_json(getvariable('actions'))::VARCHAR);

RESET disabled_optimizers;  -- which an earlier join in this engine has set, below

-- Find the ids with several lines, so that only those few are compared. A hash collision just adds a comparison.
CREATE TABLE keys_to_compare AS
SELECT hash(event_id, kind) AS key FROM lines WHERE kind IN ('decision', 'reward') GROUP BY key HAVING count(*) > 1;

CREATE TABLE decision_copies AS
WITH copies AS (
    SELECT lines.id, event_id, time, catalogue_version, rank, (
        json_normalize(observation), eligible(actions), json_normalize(action_features), action, action_prob, action_probs,
        @carried compared@, sample_prob, json_normalize(slate)) AS content
    FROM lines SEMI JOIN keys_to_compare ON key = hash(event_id, kind) JOIN ranks USING (file) WHERE kind = 'decision'
)
SELECT id, count(DISTINCT content) FILTER (in_reach(time)) OVER (PARTITION BY event_id) > 1 AS conflicting,
    row_number() OVER (PARTITION BY event_id ORDER BY NOT in_reach(time), time, catalogue_version, rank, id) > 1 AS copy
FROM copies;

CREATE VIEW decided AS
SELECT lines.id, event_id, time, coalesce(copy, false) AS copy, conflicting, action, slate, unit_id
FROM lines LEFT JOIN decision_copies AS copies ON copies.id = lines.id WHERE kind = 'decision';

-- A repeat is a later request that got the action which its unit holds. Its id stands for that first decision's.
CREATE TABLE repeat_lines AS
SELECT event_id, time, unit_id, decode(raw) ->> 'repeat_of' AS first_id,
    try_cast(round(1000 * try_cast(decode(raw) ->> 'decided_at' AS DOUBLE)) AS BIGINT) AS first_ms
FROM lines WHERE kind = 'repeat';
CREATE TABLE repeats AS
SELECT event_id, min(time) AS repeated_ms, max((coalesce(first_ms, 0), first_id))[2] AS first_id, max(first_ms) AS first_ms
FROM repeat_lines GROUP BY event_id;
DELETE FROM repeats WHERE event_id IN (SELECT event_id FROM lines SEMI JOIN repeats USING (event_id) WHERE kind = 'decision');

-- These two are tables, since DuckDB would overestimate the rows of a view and plan the joins badly.
CREATE TABLE not_shown AS SELECT event_id, time, day_end FROM lines WHERE kind = 'not_shown';
CREATE TABLE rewards_to_compare AS
SELECT id, rank, event_id, time, day_end, reward, metric, action, reward_id, stamped, raw,
    coalesce(first_id, event_id) AS decision_id, first_ms
FROM lines SEMI JOIN keys_to_compare ON key = hash(event_id, kind) JOIN ranks USING (file) LEFT JOIN repeats USING (event_id)
WHERE kind = 'reward';

-- The decisions whose action a repeat showed within the wait.
CREATE VIEW shown_later AS
SELECT first_id FROM repeats AS p
ANTI JOIN not_shown AS n ON n.event_id = p.event_id AND NOT too_late(n.time - first_ms)
WHERE NOT too_late(repeated_ms - first_ms);

-- A notice is a line that says that its decision was not shown.
CREATE TABLE notices AS
SELECT d.id AS decision, n.time, earned_at(n.time, day_end, d.time) - d.time AS delay, in_window(d.time) AS for_window,
    d.id IS NOT NULL AND NOT too_late(delay) AND NOT too_early(delay) AND event_id NOT IN (FROM shown_later) AS applies, CASE
    WHEN for_window AND too_late(delay) THEN 'rewards_late'
    WHEN for_window AND too_early(delay) THEN 'rewards_early'
    ELSE 'not_shown_notices' END AS fate
FROM not_shown AS n LEFT JOIN (FROM decided WHERE NOT copy) AS d USING (event_id);

CREATE VIEW decisions AS
SELECT id, event_id, time, copy, action, slate, CASE
    WHEN NOT in_window(time) THEN 'decisions_outside_window'
    WHEN @erased@ THEN 'decisions_erased'
    WHEN conflicting THEN 'decisions_conflicting'
    WHEN copy THEN 'decisions_duplicate'
    WHEN id IN (SELECT decision FROM notices WHERE applies) THEN 'decisions_not_shown'
    ELSE 'decisions_used' END AS fate
FROM decided;

-- Lines with one reward_id are one reward, but refunds may carry the id of their order.
-- Without one, they must agree in everything but received_at.
CREATE TABLE reward_copies AS
WITH compared AS (
    SELECT r.*, (reward, other_fields(raw, 'event_id')) AS content,
        coalesce(d.time, first_ms) AS decided, too_early(earned_at(r.time, day_end, decided) - decided) AS early
    FROM rewards_to_compare AS r LEFT JOIN (FROM decided WHERE NOT copy) AS d ON d.event_id = decision_id
)
SELECT id, CASE WHEN row_number() OVER copies = 1 THEN NULL
    WHEN content = first_value(content) OVER copies THEN 'rewards_duplicate' ELSE 'rewards_conflicting' END AS fate
FROM compared WINDOW copies AS (
    PARTITION BY event_id, early, metric, action, reward_id,
        CASE WHEN reward_id IS NULL OR reward < 0 THEN content END, CASE WHEN reward_id IS NULL AND stamped THEN time END
    ORDER BY time NULLS FIRST, content, rank, id);

-- From here on, the right side of a join is the one held in memory. DuckDB underestimates the decisions, and would hold them.
SET disabled_optimizers = 'build_side_probe_side';
CREATE TABLE rewards AS
WITH sent AS (
    SELECT coalesce(p.first_id, r.event_id) AS event_id, p.first_ms, s.fate AS copy_fate,
        r.time, r.reward, r.metric, r.action, r.day_end
    FROM lines AS r LEFT JOIN reward_copies AS s ON s.id = r.id LEFT JOIN repeats AS p ON p.event_id = r.event_id
    WHERE r.kind = 'reward'
), matched AS (
    SELECT d.id AS decision, coalesce(d.time, r.first_ms) AS decided, d.fate AS decision_fate, r.copy_fate,
        r.event_id, r.reward, r.metric, r.action, r.day_end, earned_at(r.time, r.day_end, decided) AS earned,
        earned - decided AS delay, CASE WHEN d.slate IS NULL THEN coalesce(r.action = d.action, true)
            ELSE coalesce(list_contains(items_of(d.slate), r.action), false) END AS is_placed
    FROM (FROM decisions WHERE NOT copy) AS d RIGHT JOIN sent AS r ON d.event_id = r.event_id
)
SELECT decision, reward, metric, action, coalesce(earned, decided) AS time, delay, in_window(decided) AS for_window, CASE
    WHEN copy_fate IS NOT NULL THEN copy_fate
    WHEN @metric_is_open@ THEN 'metrics_open'
    WHEN decision IS NULL AND NOT too_late(delay, metric) AND coalesce(in_window(earned), true) THEN 'rewards_unmatched'
    WHEN too_late(delay, metric) AND (for_window OR in_window(earned))
    THEN CASE WHEN metric IS NULL THEN 'rewards_late' ELSE 'metrics_late' END
    WHEN decision IS NULL OR NOT for_window THEN 'rewards_outside_window'
    WHEN too_early(delay) THEN 'rewards_early'
    WHEN decision_fate <> 'decisions_used' THEN 'rewards_set_aside'
    WHEN metric IS NULL THEN CASE WHEN is_placed THEN 'rewards_used' ELSE 'rewards_unplaced' END
    WHEN metric IN getvariable('metrics') THEN 'metrics_used'
    ELSE 'metrics_unnamed' END AS fate,
    CASE WHEN fate = 'rewards_unmatched' AND earned IS NOT NULL THEN event_id END AS event_id, day_end
FROM matched;

CREATE VIEW set_aside AS
SELECT DISTINCT event_id, fate FROM decisions WHERE fate IN ('decisions_duplicate', 'decisions_conflicting', 'decisions_not_shown');

-- The window's repeats, each with the time of its decision. Their own time stands in if that was not logged.
CREATE VIEW window_repeats AS
SELECT event_id, min(coalesce(first_ms, time)) AS time_ms, min(unit_id) AS unit_id
FROM repeat_lines WHERE in_window(time) GROUP BY event_id;

-- The decisions that become rows.
CREATE VIEW kept AS
SELECT l.id AS decision, time AS time_ms, * REPLACE (eligible(actions) AS actions) FROM lines AS l
WHERE kind = 'decision' AND in_window(l.time)
    AND l.id NOT IN (SELECT id FROM decisions WHERE fate <> 'decisions_used' AND in_window(time));

CREATE VIEW decision_counts AS
SELECT fate, count(*) FROM (
    SELECT fate FROM decisions UNION ALL
    SELECT 'repeats' FROM lines WHERE kind = 'repeat' UNION ALL
    SELECT CASE WHEN fault = 'blank' THEN 'blank' ELSE 'malformed' END FROM lines WHERE kind = 'faulty'
) GROUP BY fate;

-- A row for each line that may carry an amount. units.sql adds the rewards that name a unit.
CREATE VIEW shares_by_event AS
SELECT *, true AS is_line, NULL::VARCHAR AS unit_id FROM rewards UNION ALL BY NAME
SELECT fate, time, delay, for_window, true AS is_line FROM notices UNION ALL BY NAME
SELECT 'malformed' AS fate, reward, metric, false AS is_line FROM lines WHERE kind = 'faulty' AND reward IS NOT NULL;
CREATE VIEW shares AS FROM shares_by_event;
