-- The joined rows, as jobs/join/credit.sql makes them, the window's repeats, and the notes that backends/aws/join.py reads.
, by_role AS (
    -- Repeat each line once for each role: `line` goes into a row or a count of lines, `amount` into the sums of
    -- jobs/join/amounts.sql, and `elsewhere` is the part of an order that other windows earn.
    SELECT *, role = 'line' AND outcome = 'used' AND kind <> 'decision' AND metric IS NULL AS is_reward,
        role = 'line' AND outcome = 'used' AND kind <> 'decision' AND metric IS NOT NULL AS is_metric,
        CASE WHEN role = 'elsewhere' THEN 'rewards_outside_window' WHEN role = 'line' OR outcome <> 'used' THEN outcome
            WHEN metric IS NULL THEN 'rewards_used' ELSE 'metrics_used' END AS counted_as,
        CASE WHEN role = 'elsewhere' THEN elsewhere ELSE share END AS counted_amount,
        CASE WHEN kind = 'repeat' AND time_ms >= @start@ AND time_ms < @end@ THEN named_id END AS repeat_id,
        CASE WHEN kind = 'repeat' THEN coalesce(repeated_from, time_ms) ELSE decided_ms END AS chosen_ms,
        CASE WHEN outcome = 'rewards_unprompted' THEN nullif(unit_id, '')
            WHEN outcome = 'rewards_unmatched' AND earned_ms IS NOT NULL THEN id END AS unmatched_id
    FROM credited CROSS JOIN UNNEST(filter(ARRAY[
        CASE WHEN kind IN ('decision', 'repeat', 'faulty') OR outcome = 'used' THEN 'line' END,
        CASE WHEN kind NOT IN ('decision', 'repeat', 'faulty') OR amount IS NOT NULL THEN 'amount' END,
        CASE WHEN elsewhere <> 0 THEN 'elsewhere' END], one -> one IS NOT NULL)) AS roles (role)
), drawn AS (
    SELECT *, role <> 'line' AS is_amount, counted_as IN ('rewards_late', 'metrics_late') AS is_late,
        coalesce(earned_ms, decided_ms) AS counted_ms,
        @samples@ * (@draw_of unmatched_key@) AS draw
    FROM (SELECT *, unmatched_id || ' ' || CAST(earned_ms AS varchar) || coalesce(action, '') AS unmatched_key FROM by_role)
), keyed AS (
    SELECT *, CASE WHEN is_amount THEN json_format(CAST(ARRAY[metric, CAST(counted_amount IS NULL AS varchar),
            CAST(counted_as IN ('rewards_used', 'rewards_unplaced') AND action IS NOT NULL AS varchar),
            CAST(counted_as IN (@placed_in_time@) AND coalesce(for_window, false) AS varchar),
            CAST(counted_as IN (@placed_in_time@) AND coalesce(counted_ms >= @start@ AND counted_ms < @end@, false) AS varchar),
            CAST(CASE WHEN is_late THEN ceil(@steps@ * ln(earned_ms - decided_ms)) ELSE floor(draw) END AS varchar)
        ] AS json)) END AS amount_key
    FROM drawn
), grouped AS (
    -- Sort arrays after aggregating: an aggregate with DISTINCT or ORDER BY cannot spill to disk.
    SELECT counted_as AS outcome, amount_key,
        CASE WHEN NOT is_amount AND (outcome IN ('used', 'malformed') OR kind = 'decision' AND inside) THEN decision
            ELSE repeat_id END AS event_id,
        CASE WHEN NOT is_amount THEN fault END AS fault, CASE WHEN NOT is_amount THEN raw END AS raw,
        map_keys(histogram(path)) AS paths, min(chosen_ms) AS time_ms, bool_or(inside) AS inside, count(*) AS line_count,
        count(*) FILTER (WHERE role = 'amount' AND is_line AND fate = 'order' AND earned_ms BETWEEN @start@ AND @last_order@) AS orders,
        count(*) FILTER (WHERE role = 'amount' AND is_line AND kind <> 'faulty') AS amount_lines, sum(counted_amount) AS total,
        sum(coalesce(abs(counted_amount), 1e0)) AS size, max(coalesce(abs(counted_amount), 1e0)) AS largest,
        max(earned_ms - decided_ms) FILTER (WHERE is_late) AS delay_ms,
        min_by(ARRAY[CASE WHEN kind = 'reward' THEN unmatched_id END, CASE WHEN kind = 'order' THEN unmatched_id END, action,
                CAST(earned_ms AS varchar), CAST(coalesce(day_end, earned_ms) AS varchar)],
            -ln(1 - (draw - floor(draw))) / nullif(abs(counted_amount), 0)) FILTER (WHERE draw IS NOT NULL) AS sample,
        min(earned_ms - decided_ms) FILTER (WHERE is_reward) AS reward_delay_ms,
        transform(array_sort(array_agg(ROW(counted_ms, share)) FILTER (WHERE is_reward)), one -> one[2]) AS shares,
        transform(array_sort(array_agg(ROW(counted_ms, share, action))
            FILTER (WHERE is_reward AND action IS NOT NULL)), one -> ARRAY[one[3], CAST(one[2] AS varchar)]) AS named,
        array_agg(ARRAY[metric, CAST(share AS varchar), action]) FILTER (WHERE is_metric) AS metric_amounts,
        @of_decision content@, @of_decision observation@, @of_decision menu@, @of_decision action_features@,
        @of_decision action@, @of_decision action_prob@, @of_decision action_probs@, @of_decision sample_prob@,
        @of_decision slate@, @carried_of_request@
    FROM keyed GROUP BY 1, 2, 3, 4, 5
), by_item AS (
    SELECT *, outcome = 'used' AS is_row,
        transform(@of_places action@, item -> @amounts_of named@) AS earned,
        transform(@metric_names@, item -> @amounts_of metric_amounts@) AS measured,
        transform(@part_names@, item -> transform(@of_places action@, shown -> transform(
            filter(coalesce(metric_amounts, CAST(ARRAY[] AS array(array(varchar)))),
                one -> element_at(one, 1) = item AND element_at(one, 3) = shown),
            one -> CAST(element_at(one, 2) AS double)))) AS measured_by_place
    FROM grouped
), combined AS (
    SELECT *, transform(earned, amounts -> @combine amounts@) AS slate_rewards,
        map(@metric_names@, transform(measured, amounts -> coalesce(@sum amounts@, 0e0))) AS metrics,
        CASE WHEN slate IS NOT NULL THEN map(@part_names@, transform(measured_by_place,
            places -> transform(places, amounts -> coalesce(@sum amounts@, 0e0)))) END AS slate_metrics
    FROM by_item
), joined AS (
    SELECT *, coalesce(reduce(slate_rewards, 0e0, (total, amount) -> total + amount, total -> total),
            @combine shares@) AS reward,
        coalesce(cardinality(shares), 0) AS rewards
    FROM combined
), with_notes AS (
    -- A note is a topic, a key and an amount. One without a key is dropped.
    SELECT *, ARRAY[
        ARRAY['fate', CASE WHEN is_row THEN 'decisions_used' WHEN outcome = 'competitor' THEN 'decisions_outside_window'
            WHEN amount_key IS NULL THEN outcome END, CAST(CASE WHEN is_row THEN 1 ELSE line_count END AS varchar)],
        ARRAY['amount', CASE WHEN amount_key IS NOT NULL THEN json_format(CAST(ARRAY[
            outcome, amount_key, CAST(amount_lines AS varchar), CAST(coalesce(total, 0e0) AS varchar), CAST(size AS varchar),
            CAST(largest AS varchar), CAST(delay_ms AS varchar), json_format(CAST(sample AS json))] AS json)) END, '0'],
        ARRAY['orders', CASE WHEN orders > 0 THEN 'all' END, CAST(orders AS varchar)],
        ARRAY['set_aside', CASE WHEN outcome IN ('decisions_duplicate', 'decisions_conflicting', 'decisions_not_shown')
            THEN outcome || ' ' || event_id END, '0'],
        ARRAY['repeat', CASE WHEN outcome = 'repeats' THEN event_id END, '0'],
        ARRAY['malformed', CASE WHEN outcome = 'malformed' AND amount_key IS NULL THEN json_format(CAST(
            ARRAY[event_id, fault, to_base64(raw), CAST(inside AS varchar)] AS json)) END, CAST(line_count AS varchar)]
    ] || transform(paths, path -> ARRAY['path', path, '0']) AS of_lines, ARRAY[
        ARRAY['row', event_id, '0'],
        ARRAY['rewards', 'all', CAST(reward AS varchar)],
        ARRAY['rewards', CASE WHEN rewards > 0 THEN 'matched' END, '0'],
        ARRAY['action', action, '0'],
        ARRAY['catalogue', catalogue_version, '0'],
        ARRAY['revision', CASE WHEN NOT coalesce(holdout, false) THEN CAST(revision AS varchar) END, CAST(reward AS varchar)],
        ARRAY['delay', CASE WHEN reward_delay_ms IS NOT NULL
            THEN CAST(cardinality(filter(ARRAY[@delay_edges@], edge -> edge * 1000 < reward_delay_ms)) AS varchar) END, '0']
    ] || transform(@metric_names@, item -> ARRAY['metric', item, CAST(metrics[item] AS varchar)]) AS of_row,
        CASE WHEN slate IS NOT NULL THEN transform(sequence(1, cardinality(slate_rewards)),
            n -> ARRAY['place', CAST(n AS varchar), CAST(element_at(slate_rewards, n) AS varchar)]) END AS of_slate
    FROM joined
), notes AS (
    SELECT *, element_at(note, 1) AS topic, element_at(note, 2) AS note_key, CAST(element_at(note, 3) AS double) AS note_amount
    FROM with_notes CROSS JOIN UNNEST(CASE
        WHEN NOT is_row THEN of_lines WHEN slate IS NULL THEN of_lines || of_row ELSE of_lines || of_row || of_slate
    END) AS each_note (note)
), aggregated AS (
    SELECT topic, note_key, min(time_ms) AS time_ms,
        ARRAY[CAST(count(*) AS double), sum(note_amount), sum(note_amount * note_amount), min(note_amount), max(note_amount)] AS note_totals,
        to_hex(checksum(CASE WHEN topic = 'rewards' THEN json_format(CAST(ARRAY[
            event_id, CAST(time_ms AS varchar), content, CAST(reward AS varchar), catalogue_version,
            json_format(CAST(slate_rewards AS json))] AS json)) END)) AS digest,
        @of_row observation@, @of_row menu@, @of_row action_features@, @of_row action@, @of_row action_prob@,
        @of_row action_probs@, @of_row reward@, @of_row rewards@, @of_row reward_delay_ms@, @of_row sample_prob@,
        @of_row slate@, @of_row metrics@, @of_row slate_metrics@, @of_row slate_rewards@, @carried_of_row@
    FROM notes WHERE note_key IS NOT NULL GROUP BY topic, note_key
)
-- All parts of an UNLOAD have the same columns, so notes and repeats borrow those of a row.
SELECT note_key AS event_id, time_ms, coalesce(@unmarked observation@, digest) AS observation,
    json_format(CAST(menu AS json)) AS actions, @unmarked action_features@ AS action_features,
    coalesce(action, topic) AS action, action_prob,
    CASE WHEN topic = 'row' THEN action_probs ELSE note_totals END AS action_probs,
    reward, CAST(rewards AS integer) AS rewards, reward_delay_ms,
    coalesce(sample_prob, @draw_of split_key@) AS sample_prob,
    @unmarked slate@ AS slate, @carried joined@, @metric_columns@ slate_rewards,
    CASE WHEN topic = 'row' THEN 'rows' WHEN topic = 'repeat' THEN 'repeats' ELSE 'notes' END AS part
FROM (SELECT *, coalesce(nullif(unit_id, ''), note_key) AS split_key FROM aggregated)
