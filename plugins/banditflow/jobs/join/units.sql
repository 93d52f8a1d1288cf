-- Gives each order, which is a reward that names a unit, to the decisions that may earn it.
-- Both are read beyond the window, so that every window sees the same winners. docs/campaign.md states the rules.
-- Units are compared in Unicode's form NFC, since some systems export an accent as a character of its own.

-- Copies are recognised as in join.sql.
CREATE TABLE orders AS
WITH compared AS (
    SELECT *, (reward, other_fields(raw, 'unit_id')) AS content FROM lines WHERE kind = 'order'
)
SELECT id AS line, nfc_normalize(nullif(unit_id, '')) AS unit_id, coalesce(action, '') AS item, time, day_end, reward, metric, action,
    CASE WHEN row_number() OVER copies > 1 THEN CASE
        WHEN content = first_value(content) OVER copies THEN 'rewards_duplicate' ELSE 'rewards_conflicting' END
    WHEN @erased@ THEN CASE WHEN in_window(time) THEN 'rewards_set_aside' ELSE 'rewards_outside_window' END
    WHEN @metric_is_open@ THEN 'metrics_open'
    END AS left_out
FROM compared WINDOW copies AS (
    PARTITION BY unit_id, metric, action, reward_id,
        CASE WHEN reward_id IS NULL OR reward < 0 THEN content END, CASE WHEN reward_id IS NULL AND stamped THEN time END
    ORDER BY time, content);

-- A decision competes for the orders that name no item, and for those that name one which it showed.
CREATE TABLE ranked AS
WITH eligible_decisions AS (
    SELECT id AS decision, event_id, time, nfc_normalize(unit_id) AS unit_id, slate IS NOT NULL AS is_slate, in_window(time) AS inside,
        unnest(list_distinct([''] || coalesce(items_of(slate), [action]))) AS item
    FROM decided
    WHERE in_reach(time) AND NOT copy AND conflicting IS NOT TRUE AND id NOT IN (SELECT decision FROM notices WHERE applies)
)
SELECT *, row_number() OVER (PARTITION BY unit_id, item ORDER BY time, event_id) AS ordinal
FROM eligible_decisions SEMI JOIN orders USING (unit_id, item);

-- An order with a date alone takes the time of that day's decision.
CREATE TABLE same_day AS
SELECT line, count(*) AS decisions, min(d.time) AS time, bool_or(inside) AS inside
FROM (FROM orders WHERE day_end IS NOT NULL) AS o
JOIN ranked AS d ON d.unit_id = o.unit_id AND d.item = o.item AND d.time BETWEEN o.time AND o.day_end
GROUP BY line;

-- `first` and `last` are the ordinals in `ranked` of the decisions that earn an order. Such an order has no status yet.
CREATE TABLE attributed AS
WITH instants AS (
    SELECT unit_id, item, time, min(ordinal) AS first, max(ordinal) AS last FROM ranked GROUP BY ALL
), timed AS (
    SELECT orders.* REPLACE (coalesce(same_day.time, orders.time) AS time),
        CASE WHEN same_day.decisions > 1 THEN same_day.inside END AS is_ambiguous_here
    FROM orders LEFT JOIN same_day USING (line)
), spans AS (
    SELECT o.*, earliest.first, latest.last, latest.time AS decided, coalesce(earliest.first <= latest.last, false) AS is_earned
    FROM (SELECT *, time - wait_of(metric) AS since FROM timed) AS o
    ASOF LEFT JOIN instants AS latest ON latest.unit_id = o.unit_id AND latest.item = o.item AND o.time >= latest.time
    ASOF LEFT JOIN instants AS earliest
        ON earliest.unit_id = o.unit_id AND earliest.item = o.item AND o.since <= earliest.time
)
SELECT * REPLACE (
    CASE getvariable('credit') WHEN 'last' THEN last ELSE first END AS first,
    CASE getvariable('credit') WHEN 'first' THEN first ELSE last END AS last), CASE
    WHEN left_out IS NOT NULL THEN left_out
    WHEN is_ambiguous_here THEN 'rewards_ambiguous'
    WHEN NOT is_ambiguous_here THEN 'rewards_outside_window'
    WHEN is_earned THEN NULL
    -- Beyond the reach, a later decision may have earned it.
    WHEN decided IS NOT NULL AND (in_window(time) OR in_window(decided) AND in_reach(time))
    THEN CASE WHEN metric IS NULL THEN 'rewards_late' ELSE 'metrics_late' END
    WHEN NOT in_window(time) THEN 'rewards_outside_window'
    WHEN metric IS NULL AND NOT list_contains(getvariable('actions'), action) THEN 'rewards_unplaced'
    ELSE 'rewards_unprompted' END AS fate
FROM spans;

-- A row for each of the window's decisions that earns an order, with its equal share.
CREATE TABLE order_shares AS
SELECT line, decision, o.time, reward / (last - first + 1) AS reward, metric, action, o.time - d.time AS delay,
    true AS for_window, ordinal = min(ordinal) OVER (PARTITION BY line) AS is_line, CASE
    WHEN metric IS NULL THEN CASE WHEN is_slate AND action IS NULL THEN 'rewards_unplaced' ELSE 'rewards_used' END
    WHEN metric IN getvariable('metrics') THEN 'metrics_used'
    ELSE 'metrics_unnamed' END AS fate
FROM (SELECT * EXCLUDE (fate), unnest(generate_series(first, last)) AS ordinal FROM attributed WHERE fate IS NULL) AS o
JOIN ranked AS d USING (unit_id, item, ordinal) WHERE d.inside;

CREATE OR REPLACE VIEW shares AS
FROM shares_by_event UNION ALL BY NAME
SELECT * EXCLUDE (line) FROM order_shares UNION ALL BY NAME
SELECT fate, reward, metric, action, time, day_end, time - decided AS delay, true AS is_line,
    fate = 'rewards_ambiguous' OR in_window(decided) AND left_out IS NULL AS for_window,
    CASE WHEN fate = 'rewards_unprompted' THEN unit_id END AS unit_id
FROM attributed WHERE fate IS NOT NULL UNION ALL BY NAME
-- What the decisions of other windows earn, which may be a part of an order.
SELECT 'rewards_outside_window' AS fate, reward * (1 - coalesce(winners, 0) / (last - first + 1)) AS reward, metric,
    winners IS NULL AS is_line
FROM attributed LEFT JOIN (SELECT line, count(*) AS winners FROM order_shares GROUP BY line) USING (line)
WHERE fate IS NULL AND coalesce(winners, 0) <= last - first;

CREATE VIEW orders_in_reach AS
SELECT count(*) FROM attributed
WHERE left_out IS NULL AND time BETWEEN getvariable('start') AND getvariable('end') + getvariable('wait');
