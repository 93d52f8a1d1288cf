-- Sums up `shares` by status. jobs/join/amounts.py says what each column holds.
-- A reward without a decision gets a random `draw`. Its whole part picks the group, and its fraction the group's sample.
WITH drawn AS (
    SELECT *, fate IN ('rewards_late', 'metrics_late') AS is_late,
        CASE WHEN coalesce(event_id, unit_id) IS NOT NULL
            THEN @samples@ * draw_of(coalesce(event_id, unit_id) || ' ' || time || coalesce(action, '')) END AS draw
    FROM shares
), grouped AS (
    SELECT fate, metric, reward IS NULL AS is_notice,
        fate IN ('rewards_used', 'rewards_unplaced') AND action IS NOT NULL AS names_item,
        fate IN (@placed_in_time@) AND coalesce(for_window, false) AS for_window,
        fate IN (@placed_in_time@) AND coalesce(in_window(time), false) AS in_window,
        count(*) FILTER (is_line) AS lines, coalesce(fsum(reward), 0) AS total,
        fsum(coalesce(abs(reward), 1)) AS size, max(coalesce(abs(reward), 1)) AS largest,
        max(CASE WHEN is_late THEN delay END) AS delay_ms,
        arg_min(CASE WHEN draw IS NOT NULL THEN {
                event_id: event_id, unit_id: unit_id, action: action, time_ms: time, last_ms: coalesce(day_end, time)} END,
            -ln(1 - (draw - floor(draw))) / nullif(abs(reward), 0)) AS sample
    FROM drawn
    GROUP BY 1, 2, 3, 4, 5, 6, CASE WHEN is_late THEN ceil(@steps@ * ln(delay)) ELSE floor(draw) END
)
SELECT * EXCLUDE (sample), sample.* FROM grouped
