-- The rules of jobs/join/units.sql. An order is a reward that names a unit.
-- A unit's decisions are numbered by time, in `ordinal`, and an order gets a row for each decision that earns it.
, with_competitors AS (
    -- `competitor_id` is the id of a decision that competes for the orders of its unit.
    SELECT *, CASE WHEN kind = 'decision' AND fate IN ('used', 'competitor') AND unit_id <> '' THEN id END AS competitor_id,
        CASE WHEN fate IN ('used', 'competitor', 'order') AND kind <> 'reward' AND unit_id <> ''
            THEN 'unit ' || normalize(unit_id) ELSE 'line ' || id END AS unit
    FROM classified
), itemised AS (
    -- Where a unit's orders name items, each of its decisions has a further row for each item that it showed.
    SELECT *, kind = 'decision' AND item <> '' AS is_item_row FROM (
        SELECT *, count(CASE WHEN fate = 'order' THEN action END) OVER (PARTITION BY unit) > 0 AS names_items FROM with_competitors
    ) CROSS JOIN UNNEST(CASE WHEN fate = 'order' THEN ARRAY[coalesce(action, '')]
        WHEN competitor_id IS NOT NULL AND names_items THEN array_distinct(ARRAY[''] || items) ELSE ARRAY[''] END) AS each_item (item)
), same_day AS (
    SELECT *, count(competitor_id) OVER that_day AS day_decisions, min(CASE WHEN competitor_id IS NOT NULL THEN at_ms END) OVER that_day AS day_ms,
        count(CASE WHEN inside THEN competitor_id END) OVER that_day > 0 AS day_inside
    FROM (SELECT *, CASE WHEN fate = 'order' THEN coalesce(day_end - at_ms, 0) ELSE 0 END AS day_length FROM itemised)
    WINDOW that_day AS (PARTITION BY unit, item ORDER BY at_ms RANGE BETWEEN CURRENT ROW AND day_length FOLLOWING)
), ranked AS (
    SELECT *, count(competitor_id) OVER (PARTITION BY unit, item ORDER BY earned_ms, id ROWS UNBOUNDED PRECEDING) AS line_place,
        count(competitor_id) OVER (PARTITION BY unit, item ORDER BY earned_ms) AS latest,
        max(CASE WHEN competitor_id IS NOT NULL THEN earned_ms END) OVER (PARTITION BY unit, item ORDER BY earned_ms) AS latest_ms,
        count(competitor_id) OVER (PARTITION BY unit, item ORDER BY earned_ms
            RANGE BETWEEN UNBOUNDED PRECEDING AND wait_ms + 1 PRECEDING) + 1 AS earliest,
        count(CASE WHEN earned_ms < @start@ THEN competitor_id END) OVER (PARTITION BY unit, item) + 1 AS first_inside,
        count(CASE WHEN earned_ms < @end@ THEN competitor_id END) OVER (PARTITION BY unit, item) AS last_inside
    FROM (SELECT *, CASE WHEN day_length > 0 THEN coalesce(day_ms, at_ms) ELSE at_ms END AS earned_ms FROM same_day)
), attributed AS (
    SELECT *, CASE WHEN @credit@ = 'last' THEN latest ELSE earliest END AS first_winner,
        CASE WHEN @credit@ = 'first' THEN earliest ELSE latest END AS last_winner,
        earned_ms >= @start@ AND earned_ms < @end@ AS earned_inside,
        CASE WHEN fate = 'order' THEN latest_ms >= @start@ AND latest_ms < @end@ ELSE decided_inside END AS for_window
    FROM ranked
), with_credit_status AS (
    SELECT *, CASE
        WHEN fate <> 'order' THEN fate
        WHEN day_length > 0 AND day_decisions > 1 THEN CASE WHEN day_inside THEN 'rewards_ambiguous' ELSE 'rewards_outside_window' END
        WHEN earliest <= latest THEN CASE
            WHEN greatest(first_winner, first_inside) <= least(last_winner, last_inside) THEN 'earned' ELSE 'rewards_outside_window' END
        WHEN latest > 0 AND (earned_inside OR for_window AND earned_ms < @reach_end@)
        THEN CASE WHEN metric IS NULL THEN 'rewards_late' ELSE 'metrics_late' END
        WHEN NOT earned_inside THEN 'rewards_outside_window'
        WHEN metric IS NULL AND NOT contains(CAST(json_parse(@actions@) AS array(varchar)), action) THEN 'rewards_unplaced'
        ELSE 'rewards_unprompted' END AS credit_status
    FROM attributed
), with_winners AS (
    SELECT *, credit_status = 'earned' AS is_earned, last_winner - first_winner + 1 AS winners,
        CASE WHEN credit_status = 'earned' THEN greatest(first_winner, first_inside) ELSE line_place END AS low,
        CASE WHEN credit_status = 'earned' THEN least(last_winner, last_inside) ELSE line_place END AS high
    FROM with_credit_status
), shared AS (
    SELECT *, ordinal = low AS is_line, CASE WHEN is_earned THEN amount / winners ELSE amount END AS share,
        CASE WHEN is_earned AND ordinal = low THEN amount * (1 - CAST(high - low + 1 AS double) / winners) ELSE 0e0 END AS elsewhere,
        CASE WHEN is_earned THEN max(competitor_id) OVER (PARTITION BY unit, item, ordinal) ELSE id END AS decision,
        CASE WHEN is_earned THEN max(CASE WHEN competitor_id IS NOT NULL THEN earned_ms END) OVER (PARTITION BY unit, item, ordinal)
            WHEN fate = 'order' THEN latest_ms ELSE decided END AS decided_ms,
        count(CASE WHEN competitor_id IS NOT NULL THEN slate END) OVER (PARTITION BY unit, item, ordinal) > 0 AS for_slate
    FROM with_winners  -- a sequence holds 10,000 numbers at most
    CROSS JOIN UNNEST(sequence(low, high, 10000)) AS runs (run)
    CROSS JOIN UNNEST(sequence(run, least(run + 9999, high))) AS ordinals (ordinal)
), credited AS (
    SELECT *, CASE WHEN NOT is_earned THEN credit_status
        WHEN metric IS NOT NULL THEN CASE WHEN contains(@metric_names@, metric) THEN 'used' ELSE 'metrics_unnamed' END
        WHEN for_slate AND action IS NULL THEN 'rewards_unplaced' ELSE 'used' END AS outcome
    FROM shared WHERE NOT is_item_row
)
