-- The joined rows, as jobs/credit.sql and jobs/slates.sql make them, and the notes that tallies.py reads.
, sorted_out AS (
    SELECT *, outcome = 'used' AND kind <> 'decision' AND metric IS NULL AS is_reward,
        outcome = 'used' AND kind <> 'decision' AND metric IS NOT NULL AS is_metric
    FROM credited
), grouped AS (
    -- An aggregate with DISTINCT or ORDER BY would keep the engine from spilling this to disk.
    SELECT outcome, CASE WHEN outcome IN ('used', 'malformed') OR kind = 'decision' AND inside THEN decision END AS event_id,
        fault, raw, map_keys(histogram(path)) AS paths, min(decided_ms) AS time_ms, bool_or(inside) AS inside,
        count(*) AS line_count, count(*) FILTER (WHERE is_line AND is_reward) AS reward_lines,
        count(*) FILTER (WHERE is_line AND is_metric) AS metric_lines,
        count(*) FILTER (WHERE is_line AND fate = 'order' AND time_ms BETWEEN @start@ AND @last_order@) AS orders,
        min(time_ms - decided_ms) FILTER (WHERE is_reward) AS reward_delay_ms,
        transform(array_sort(array_agg(ROW(coalesce(time_ms, decided_ms), share)) FILTER (WHERE is_reward)),
            one -> one[2]) AS shares,
        transform(array_sort(array_agg(ROW(coalesce(time_ms, decided_ms), share, action))
            FILTER (WHERE is_reward AND action IS NOT NULL)), one -> ARRAY[one[3], CAST(one[2] AS varchar)]) AS named,
        array_agg(ARRAY[metric, CAST(share AS varchar)]) FILTER (WHERE is_metric) AS metered,
        @of_decision content@, @of_decision observation@, @of_decision menu@, @of_decision action_features@,
        @of_decision action@, @of_decision action_prob@, @of_decision action_probs@, @of_decision sample_prob@,
        @of_decision slate@, @carried_of_decision@
    FROM sorted_out GROUP BY 1, 2, 3, 4
), gathered AS (
    SELECT *, outcome = 'used' AND (@kept@) AS is_row,
        transform(@of_places action@, item -> @amounts_of named@) AS earned,
        transform(@metric_names@, item -> @amounts_of metered@) AS measured
    FROM grouped
), combined AS (
    SELECT *, transform(earned, amounts -> @combine amounts@) AS slate_rewards,
        map(@metric_names@, transform(measured, amounts -> coalesce(@sum amounts@, 0e0))) AS metrics
    FROM gathered
), joined AS (
    SELECT *, coalesce(reduce(slate_rewards, 0e0, (total, amount) -> total + amount, total -> total),
            @combine shares@) AS reward,
        coalesce(cardinality(CASE WHEN slate IS NULL THEN shares ELSE flatten(earned) END), 0) AS rewards
    FROM combined
), noted AS (
    -- A note is a topic, a key and an amount. One without a key is dropped.
    SELECT *, ARRAY[
        ARRAY['fate', CASE WHEN is_row THEN 'decisions_used' WHEN outcome = 'used' THEN 'decisions_erased'
            WHEN outcome = 'rival' THEN 'decisions_outside_window' ELSE outcome END,
            CAST(CASE WHEN outcome = 'used' THEN 1 ELSE line_count END AS varchar)],
        ARRAY['fate', CASE WHEN reward_lines > 0 THEN 'rewards_used' END, CAST(reward_lines AS varchar)],
        ARRAY['fate', CASE WHEN metric_lines > 0 THEN 'metrics_used' END, CAST(metric_lines AS varchar)],
        ARRAY['orders', CASE WHEN orders > 0 THEN 'all' END, CAST(orders AS varchar)],
        ARRAY['aside', CASE WHEN outcome LIKE 'decisions%' AND inside THEN outcome || ' ' || event_id END, '0'],
        ARRAY['malformed', CASE WHEN outcome = 'malformed' THEN json_format(CAST(
            ARRAY[event_id, fault, to_base64(raw), CAST(inside AS varchar)] AS json)) END, CAST(line_count AS varchar)]
    ] || transform(paths, path -> ARRAY['path', path, '0']) AS of_lines, ARRAY[
        ARRAY['row', event_id, '0'],
        ARRAY['rewards', 'all', CAST(reward AS varchar)],
        ARRAY['rewards', CASE WHEN rewards > 0 THEN 'matched' END, '0'],
        ARRAY['rewards', CASE WHEN slate IS NOT NULL THEN 'unplaced' END,
            CAST(coalesce(cardinality(shares), 0) - rewards AS varchar)],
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
    SELECT *, element_at(note, 1) AS topic, element_at(note, 2) AS note_key, CAST(element_at(note, 3) AS double) AS figure
    FROM noted CROSS JOIN UNNEST(CASE
        WHEN NOT is_row THEN of_lines WHEN slate IS NULL THEN of_lines || of_row ELSE of_lines || of_row || of_slate
    END) AS each_note (note)
), tallied AS (
    SELECT topic, note_key, min(time_ms) AS time_ms,
        ARRAY[CAST(count(*) AS double), sum(figure), sum(figure * figure), min(figure), max(figure)] AS figures,
        to_hex(checksum(CASE WHEN topic = 'rewards' THEN json_format(CAST(ARRAY[
            event_id, CAST(time_ms AS varchar), content, CAST(reward AS varchar), catalogue_version,
            json_format(CAST(slate_rewards AS json))] AS json)) END)) AS digest,
        @of_row observation@, @of_row menu@, @of_row action_features@, @of_row action@, @of_row action_prob@,
        @of_row action_probs@, @of_row reward@, @of_row rewards@, @of_row reward_delay_ms@, @of_row sample_prob@,
        @of_row slate@, @of_row metrics@, @of_row slate_rewards@, @carried_of_row@
    FROM notes WHERE note_key IS NOT NULL GROUP BY topic, note_key
)
-- Both parts of an UNLOAD have the same columns, so a note borrows those of a row.
SELECT note_key AS event_id, time_ms, coalesce(@unmarked observation@, digest) AS observation,
    json_format(CAST(menu AS json)) AS actions, @unmarked action_features@ AS action_features,
    coalesce(action, topic) AS action, action_prob,
    CASE WHEN topic = 'row' THEN action_probs ELSE figures END AS action_probs,
    reward, CAST(rewards AS integer) AS rewards, reward_delay_ms,
    coalesce(sample_prob, from_base(substr(to_hex(md5(to_utf8(note_key))), 1, 8), 16) / 4294967296e0) AS sample_prob,
    @unmarked slate@ AS slate, @carried joined@, @metrics_column@ slate_rewards,
    CASE WHEN topic = 'row' THEN 'rows' ELSE 'notes' END AS part
FROM tallied
