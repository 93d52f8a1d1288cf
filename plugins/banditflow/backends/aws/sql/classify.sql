-- The rules of jobs/join/lines.sql and join.sql in Athena's dialect. Tests hold the two to the same rows and counts.
-- Each line gets one status, in the column `fate`. A `competitor` is a decision outside the window that may earn a unit's reward.
, checked AS (
    SELECT *, CASE
        WHEN doc IS NULL THEN CASE
            WHEN length(raw) > @max_line@ THEN 'the line is over 4 MiB'
            WHEN text IS NULL THEN 'the line is not UTF-8'
            WHEN regexp_like(text, '^\s*$') THEN 'blank'
            ELSE 'the line is not one JSON object' END
        WHEN coalesce(event_id, '') = '' AND NOT by_unit THEN @fault event_id@
        WHEN time_ms IS NULL AND (stamp IS NOT NULL OR NOT rewarding OR by_unit)
        THEN @fault timestamp@
        WHEN rewarding THEN CASE WHEN coalesce(shown, true) AND NOT is_repeat AND NOT coalesce(abs(amount) <= @max_reward@, false)
            THEN @fault reward@ END
        WHEN observation IS NULL OR @unreadable observation@ THEN @fault observation@
        WHEN action IS NULL THEN 'action is missing'
        WHEN NOT coalesce(action_prob BETWEEN @min_probability@ AND 1e0 + 1e-6, false) THEN @fault action_prob@
        WHEN NOT coalesce(contains(menu, action), false) THEN @fault action@
        WHEN actions IS NOT NULL AND (cardinality(menu) > @max_actions@
            OR cardinality(array_distinct(filter(menu, a -> a IS NOT NULL))) < cardinality(menu))
        THEN @fault actions@
        WHEN action_probs IS NOT NULL AND NOT coalesce(
            cardinality(action_probs) = cardinality(menu)
            AND cardinality(filter(action_probs, p -> p >= 0)) = cardinality(menu)
            AND abs(reduce(action_probs, 0e0, (total, p) -> total + p, total -> total) - 1) < 1e-2
            AND abs(element_at(action_probs, array_position(menu, action)) / action_prob - 1) < 1e-2, false)
        THEN @fault action_probs@
        WHEN action_features IS NOT NULL AND (@unreadable action_features@ OR substr(action_features, 1, 1) = '['
            AND json_array_length(action_features) NOT IN (0, cardinality(menu)))
        THEN @fault action_features@
        WHEN sample_prob IS NOT NULL AND NOT (sample_prob >= 0 AND sample_prob <= 1)
        THEN @fault sample_prob@
        WHEN slate IS NOT NULL AND NOT coalesce(NOT @unreadable slate@ AND cardinality(items) <= @max_slots@
            AND element_at(items, 1) = action AND cardinality(array_intersect(items, menu)) = cardinality(items)
            AND cardinality(filter(item_probs, p -> try_cast(p AS double) BETWEEN @min_probability@ AND 1e0 + 1e-6))
                = cardinality(items), false)
        THEN @fault slate@
        END AS fault
    FROM timed
), lines AS (
    SELECT path, fault, time_ms, metric, observation, menu, action_features, action_probs, @carried name@,
        sample_prob, slate, least(action_prob, 1e0) AS action_prob, coalesce(@erased@, false) AS is_erased,
        CASE WHEN rewarding THEN nullif(action, '') ELSE action END AS action,
        CASE WHEN rewarding AND coalesce(shown, true) AND abs(amount) <= @max_reward@ THEN amount END AS amount,
        CASE WHEN rewarding THEN day_end_ms END AS day_end,
        CASE WHEN fault IS NULL AND NOT rewarding THEN coalesce(items, ARRAY[action]) END AS items,
        CASE WHEN fault IS NOT NULL THEN path WHEN by_unit THEN '@mark@' || coalesce(unit_id, '') ELSE event_id END AS named_id,
        CASE WHEN fault IS NULL AND is_repeat THEN repeated_from END AS repeated_from,
        CASE WHEN fault IS NULL AND is_repeat THEN lpad(CAST(coalesce(repeated_from, 0) AS varchar), 20, '0') || repeat_of END AS repeat_key,
        CASE WHEN fault <> 'blank' THEN raw END AS raw,
        CASE WHEN fault IS NOT NULL THEN 'faulty' WHEN NOT rewarding THEN 'decision'
            WHEN NOT shown THEN 'not_shown' WHEN is_repeat THEN 'repeat' WHEN by_unit THEN 'order' ELSE 'reward' END AS kind,
        -- What two decisions must share to be one. json_parse sorts keys.
        CASE WHEN fault IS NULL AND NOT rewarding THEN to_hex(md5(to_utf8(json_format(CAST(ARRAY[
            json_format(json_parse(observation)), json_format(CAST(menu AS json)), json_format(json_parse(action_features)),
            action, CAST(least(action_prob, 1e0) AS varchar), json_format(CAST(action_probs AS json)),
            @carried text@, CAST(sample_prob AS varchar), json_format(json_parse(slate))
        ] AS json))))) END AS content,
        -- What two rewards must share, beside their times, to be one. Fields that do not count, or count by their value, are overwritten.
        CASE WHEN fault IS NULL AND rewarding THEN json_format(json_parse(json_format(CAST(
            map_concat(try(CAST(json_parse(doc) AS map(varchar, json))), map(
                ARRAY[CASE WHEN by_unit THEN 'unit_id' ELSE 'event_id' END, 'type', 'received_at', 'timestamp', 'reward_id', 'reward'],
                ARRAY[json_parse('0'), json_parse('0'), json_parse('0'), json_parse('0'), json_parse('0'), CAST(amount AS json)]))
            AS json)))) END AS reward_content,
        CASE WHEN rewarding THEN reward_id END AS reward_id, CASE WHEN sent IS NOT NULL THEN time_ms END AS sent_ms
    FROM checked
), repeated AS (
    -- A repeat and its rewards take the id of the first decision. `repeat_key` sorts by that decision's time.
    SELECT *, kind IN ('reward', 'repeat') AND count(CASE WHEN kind = 'decision' THEN 1 END) OVER named = 0 AS may_repeat,
        substr(max(repeat_key) OVER named, 21) AS first_id, max(repeated_from) OVER named AS first_ms,
        min(CASE WHEN kind = 'not_shown' THEN coalesce(time_ms, 0) END) OVER named AS notice_ms
    FROM lines WINDOW named AS (PARTITION BY named_id)
), identified AS (
    SELECT *, coalesce(CASE WHEN may_repeat THEN first_id END, named_id) AS id,
        kind = 'repeat' AND may_repeat AND NOT coalesce(time_ms - first_ms > @wait@, false)
            AND (notice_ms IS NULL OR coalesce(notice_ms - first_ms > @wait@, false)) AS shown_later
    FROM repeated
), dated AS (
    SELECT *, count(CASE WHEN kind = 'decision' THEN 1 END) OVER (PARTITION BY id) > 0 AS has_decision,
        kind = 'decision' AND time_ms >= @reach_start@ AND time_ms < @reach_end@ AS in_reach, coalesce(
        min(CASE WHEN kind = 'decision' AND time_ms >= @reach_start@ AND time_ms < @reach_end@ THEN time_ms END)
            OVER (PARTITION BY id),
        min(CASE WHEN kind = 'decision' THEN time_ms END) OVER (PARTITION BY id),
        CASE WHEN may_repeat THEN first_ms END) AS decided
    FROM identified
), earned AS (
    -- A date without a time stands for the moment of that day that is nearest to the decision.
    SELECT *, CASE WHEN day_end IS NULL OR decided IS NULL THEN time_ms ELSE least(greatest(decided, time_ms), day_end) END AS at_ms
    FROM dated
), delayed AS (
    SELECT *, kind <> 'decision' AND coalesce(decided - at_ms > @early@, false) AS too_early,
        coalesce(at_ms - decided > wait_ms, false) AS too_late
    FROM (SELECT *, CASE WHEN kind = 'not_shown' THEN @wait@ ELSE @wait_of_metric@ END AS wait_ms FROM earned)
), compared AS (
    SELECT *, row_number() OVER copies > 1 AS is_copy, reward_content = first_value(reward_content) OVER copies AS is_retry,
        min(CASE WHEN in_reach THEN content END) OVER (PARTITION BY id)
            <> max(CASE WHEN in_reach THEN content END) OVER (PARTITION BY id) AS conflicting,
        max(CASE WHEN kind = 'not_shown' AND NOT too_early AND NOT too_late THEN 1 ELSE 0 END)
            OVER (PARTITION BY id) = 1 AND count(CASE WHEN shown_later THEN 1 END) OVER (PARTITION BY id) = 0 AS not_shown,
        max(CASE WHEN in_reach AND is_erased THEN 1 ELSE 0 END) OVER (PARTITION BY id) = 1 AS decision_is_erased,
        max(CASE WHEN in_reach THEN items END) OVER (PARTITION BY id) AS shown_items
    FROM delayed WINDOW copies AS (
        PARTITION BY id, named_id, kind, in_reach, too_early, reward_id, CASE WHEN kind IN ('reward', 'order') THEN metric END,
            CASE WHEN kind <> 'decision' THEN action END, CASE WHEN reward_id IS NULL OR amount < 0 THEN reward_content END,
            CASE WHEN reward_id IS NULL AND kind <> 'decision' THEN sent_ms END
        ORDER BY time_ms NULLS FIRST, amount, reward_content, catalogue_version)
), placed AS (
    SELECT *, at_ms >= @start@ AND at_ms < @end@ AS inside, decided >= @start@ AND decided < @end@ AS decided_inside
    FROM compared
), classified AS (
    SELECT *, CASE
        WHEN kind = 'faulty' THEN CASE WHEN fault = 'blank' THEN 'blank' ELSE 'malformed' END
        WHEN kind = 'repeat' THEN 'repeats'
        WHEN kind = 'not_shown' THEN CASE WHEN decided_inside AND too_late THEN 'rewards_late'
            WHEN decided_inside AND too_early THEN 'rewards_early' ELSE 'not_shown_notices' END
        WHEN kind = 'decision' THEN CASE
            WHEN NOT inside THEN CASE WHEN @by_unit@ AND in_reach AND NOT (conflicting OR is_copy OR not_shown)
                THEN 'competitor' ELSE 'decisions_outside_window' END
            WHEN is_erased THEN 'decisions_erased'
            WHEN conflicting THEN 'decisions_conflicting'
            WHEN is_copy THEN 'decisions_duplicate'
            WHEN not_shown THEN 'decisions_not_shown'
            ELSE 'used' END
        WHEN is_copy THEN CASE WHEN is_retry THEN 'rewards_duplicate' ELSE 'rewards_conflicting' END
        WHEN kind = 'order' AND is_erased THEN CASE WHEN inside THEN 'rewards_set_aside' ELSE 'rewards_outside_window' END
        WHEN @metric_is_open@ THEN 'metrics_open'
        WHEN kind = 'order' THEN 'order'
        WHEN NOT has_decision AND NOT too_late AND coalesce(inside, true) THEN 'rewards_unmatched'
        WHEN too_late AND (decided_inside OR inside)
        THEN CASE WHEN metric IS NULL THEN 'rewards_late' ELSE 'metrics_late' END
        WHEN NOT has_decision OR NOT decided_inside THEN 'rewards_outside_window'
        WHEN too_early THEN 'rewards_early'
        WHEN conflicting OR not_shown OR decision_is_erased THEN 'rewards_set_aside'
        WHEN metric IS NOT NULL THEN CASE WHEN contains(@metric_names@, metric) THEN 'used' ELSE 'metrics_unnamed' END
        WHEN coalesce(contains(shown_items, action), cardinality(shown_items) = 1) THEN 'used'
        ELSE 'rewards_unplaced' END AS fate
    FROM placed
)
