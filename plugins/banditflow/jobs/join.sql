-- Joins decisions to rewards, and gives every line one fate. docs/logs.md states the rules.
-- `lines` is as lines.sql makes it, and `ranks` gives each file's place among the join's.

CREATE MACRO in_window(time) AS time >= getvariable('start') AND time < getvariable('end');
-- Lines beyond these bounds may or may not be among the files, so they must not change a row.
CREATE MACRO in_reach(time) AS time >= getvariable('reach_start') AND time < getvariable('reach_end');
CREATE MACRO too_early(delay) AS coalesce(delay < -getvariable('early'), false);
CREATE MACRO too_late(delay) AS coalesce(delay > getvariable('wait'), false);
CREATE MACRO eligible(actions) AS coalesce(actions, to_json(getvariable('actions'))::VARCHAR);

-- Few ids have several lines, so only those pay for the comparison. Ids that merely share a hash pay too.
CREATE TABLE repeated AS
SELECT hash(event_id, kind) AS key FROM lines WHERE kind IN ('decision', 'reward') GROUP BY key HAVING count(*) > 1;

CREATE TABLE decision_copies AS
WITH copies AS (
    SELECT lines.id, event_id, time, catalogue_version, rank, (
        json_normalize(observation), eligible(actions), json_normalize(action_features), action, action_prob, action_probs,
        @carried compared@, sample_prob, json_normalize(slate)) AS content
    FROM lines SEMI JOIN repeated ON key = hash(event_id, kind) JOIN ranks USING (file) WHERE kind = 'decision'
)
SELECT id, count(DISTINCT content) FILTER (in_reach(time)) OVER (PARTITION BY event_id) > 1 AS conflicting,
    row_number() OVER (PARTITION BY event_id ORDER BY NOT in_reach(time), time, catalogue_version, rank, id) > 1 AS copy
FROM copies;

CREATE VIEW decided AS
SELECT lines.id, event_id, time, coalesce(copy, false) AS copy, conflicting
FROM lines LEFT JOIN decision_copies AS copies ON copies.id = lines.id WHERE kind = 'decision';

-- Tables, since DuckDB could not guess how small they are.
CREATE TABLE not_shown AS SELECT event_id, time FROM lines WHERE kind = 'not_shown';
CREATE TABLE repeated_rewards AS
SELECT id, rank, event_id, time, reward, metric, action, reward_id, stamped, raw
FROM lines SEMI JOIN repeated ON key = hash(event_id, kind) JOIN ranks USING (file) WHERE kind = 'reward';

CREATE TABLE notices AS
SELECT d.id AS decision, d.id IS NOT NULL AND NOT too_late(n.time - d.time) AND NOT too_early(n.time - d.time) AS in_time, CASE
    WHEN in_window(d.time) AND too_late(n.time - d.time) THEN 'rewards_late'
    WHEN in_window(d.time) AND too_early(n.time - d.time) THEN 'rewards_early'
    ELSE 'not_shown_notices' END AS fate
FROM not_shown AS n LEFT JOIN (FROM decided WHERE NOT copy) AS d USING (event_id);

CREATE VIEW decisions AS
SELECT id, event_id, time, copy, CASE
    WHEN NOT in_window(time) THEN 'decisions_outside_window'
    WHEN conflicting THEN 'decisions_conflicting'
    WHEN copy THEN 'decisions_duplicate'
    WHEN id IN (SELECT decision FROM notices WHERE fate = 'not_shown_notices') THEN 'decisions_not_shown'
    ELSE 'decisions_used' END AS fate
FROM decided;

CREATE TABLE reward_copies AS
SELECT r.id, row_number() OVER (
    PARTITION BY event_id, too_early(r.time - d.time), metric, action, reward_id, CASE WHEN reward_id IS NULL THEN (
        reward, CASE WHEN stamped THEN r.time END, json_normalize(json_merge_patch(decode(raw),
        '{"event_id": null, "reward": null, "timestamp": null, "received_at": null, "type": null}'))) END
    ORDER BY r.time NULLS FIRST, reward, rank, r.id) > 1 AS copy
FROM repeated_rewards AS r LEFT JOIN (FROM decided WHERE NOT copy) AS d USING (event_id);

CREATE TABLE rewards AS
SELECT d.id AS decision, r.reward, r.metric, r.action, coalesce(r.time, d.time) AS time, r.time - d.time AS delay, CASE
    WHEN s.copy THEN 'rewards_duplicate'
    WHEN d.id IS NULL AND coalesce(in_window(r.time), true) THEN 'rewards_unmatched'
    WHEN too_late(delay) AND (in_window(d.time) OR in_window(r.time))
    THEN CASE WHEN r.metric IS NULL THEN 'rewards_late' ELSE 'metrics_late' END
    WHEN d.id IS NULL OR NOT in_window(d.time) THEN 'rewards_outside_window'
    WHEN too_early(delay) THEN 'rewards_early'
    WHEN d.fate <> 'decisions_used' THEN 'rewards_set_aside'
    WHEN r.metric IS NULL THEN 'rewards_used'
    WHEN r.metric IN getvariable('metrics') THEN 'metrics_used'
    ELSE 'metrics_unnamed' END AS fate
FROM lines AS r
LEFT JOIN reward_copies AS s ON s.id = r.id
LEFT JOIN (FROM decisions WHERE NOT copy) AS d USING (event_id)
WHERE r.kind = 'reward';

CREATE VIEW set_aside AS
SELECT DISTINCT event_id, fate FROM decisions WHERE fate NOT IN ('decisions_used', 'decisions_outside_window');

CREATE VIEW kept AS
SELECT l.id AS decision, time AS time_ms, * REPLACE (eligible(actions) AS actions) FROM lines AS l
WHERE kind = 'decision' AND in_window(l.time)
    AND l.id NOT IN (SELECT id FROM decisions WHERE fate <> 'decisions_used' AND in_window(time));

CREATE VIEW earned_by_event AS
SELECT decision, time, reward, metric, action, delay FROM rewards WHERE fate IN ('rewards_used', 'metrics_used');

CREATE VIEW rivals AS
SELECT d.id AS decision, d.event_id, d.time, unit_id, in_window(d.time) AS inside
FROM decided AS d JOIN lines ON lines.id = d.id
WHERE NOT copy AND conflicting IS NOT TRUE AND d.id NOT IN (SELECT decision FROM notices WHERE in_time);

-- Refunds may all carry the id of their order.
CREATE TABLE order_copies AS
SELECT nullif(unit_id, '') AS unit_id, time, reward, metric, action, row_number() OVER (
    PARTITION BY unit_id, metric, action, reward_id, CASE WHEN reward_id IS NULL OR reward < 0 THEN (
        reward, CASE WHEN stamped THEN time END, json_normalize(json_merge_patch(decode(raw),
        '{"unit_id": null, "reward": null, "timestamp": null, "received_at": null, "type": null}'))) END
    ORDER BY time, reward) > 1 AS copy
FROM lines WHERE kind = 'order';

CREATE VIEW orders AS SELECT * EXCLUDE (copy) FROM order_copies WHERE NOT copy;

CREATE VIEW counts AS
SELECT fate, count(*) FROM (
    SELECT fate FROM decisions UNION ALL SELECT fate FROM rewards UNION ALL SELECT fate FROM notices UNION ALL
    SELECT 'rewards_duplicate' FROM order_copies WHERE copy UNION ALL
    SELECT CASE WHEN fault = 'blank' THEN 'blank' ELSE 'malformed' END FROM lines WHERE kind = 'faulty'
) GROUP BY fate;
