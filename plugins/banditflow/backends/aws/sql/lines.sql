-- The start of every query: each line's fields and time. The files of this folder follow one another in one WITH.
-- Athena runs a named query again wherever it is used, so each is used once and the logs are read once.
WITH source AS (
    SELECT "$path" AS path, place = 'rewards' AS in_rewards, to_utf8(coalesce(line, '\N')) AS raw
    FROM @table@ WHERE job = @job@ AND place IN ('decisions', 'rewards')
), decoded AS (
    SELECT path, in_rewards, raw,
        CASE WHEN length(raw) <= @max_line@ AND to_utf8(from_utf8(raw)) = raw THEN from_utf8(raw) END AS text
    FROM source
), quoted AS (
    -- Python writes NaN and Infinity, which Athena's parser refuses. Turn them into marked strings, which rows.sql turns back.
    SELECT path, in_rewards, raw, text, CASE WHEN regexp_like(text, 'NaN|Infinity|,\s*[\]}]') THEN replace(
        regexp_replace(text, '("(?:[^"\\]|\\.)*")|(NaN|-?Infinity)|,(\s*[\]}])', '$1$3"@mark@$2@mark@"'),
        '"@mark@@mark@"', '') ELSE text END AS doc
    FROM decoded
), parsed AS (
    SELECT path, in_rewards, raw, text,
        CASE WHEN regexp_like(doc, '^\s*\{') AND try(json_parse(doc)) IS NOT NULL THEN doc END AS doc
    FROM quoted
), fields AS (
    SELECT path, in_rewards, raw, text, doc,
        @text type@ AS line_type, @text event_id@ AS event_id, @text timestamp@ AS sent, @text received_at@ AS received,
        @json observation@ AS observation, @text action@ AS action, @number action_prob@ AS action_prob,
        @texts actions@ AS actions, transform(@texts action_probs@, p -> try_cast(p AS double)) AS action_probs,
        @json action_features@ AS action_features, @carried_fields@, @number sample_prob@ AS sample_prob,
        @text reward@ IS NOT NULL AS has_reward, @number reward@ AS amount, @text reward_id@ AS reward_id,
        CASE WHEN json_extract(doc, '$.slate[1].action_prob') IS NOT NULL THEN @json slate@ END AS slate,
        @flag shown@ AS shown, nullif(@text metric@, '') AS metric,
        @text repeat_of@ AS repeat_of, try_cast(round(1000 * @number decided_at@) AS bigint) AS repeated_from
    FROM parsed
), sorted AS (
    SELECT *, CASE WHEN line_type IN ('rewards', 'reward') THEN true WHEN line_type = 'actions' THEN false
        ELSE in_rewards OR ((has_reward OR shown IS NOT NULL)
            AND (action IS NULL OR NOT regexp_like(doc, '"(observation|action_prob)"'))) END AS rewarding,
        @of_places action@ AS items, @of_places action_prob@ AS item_probs
    FROM fields
), stamped AS (
    SELECT *, CASE WHEN rewarding THEN coalesce(sent, received) ELSE sent END AS stamp,
        @by_unit@ AND rewarding AND coalesce(shown, true) AND NOT is_repeat
            AND (coalesce(unit_id, '') <> '' OR coalesce(event_id, '') = '') AS by_unit,
        CASE WHEN NOT rewarding THEN coalesce(
            actions,
            CASE WHEN substr(action_features, 1, 1) = '{'
                THEN try(map_keys(CAST(json_extract(action_features, '$') AS map(varchar, json)))) END,
            CAST(json_parse(@actions@) AS array(varchar)),
            ARRAY[action]) END AS menu
    FROM (SELECT *, rewarding AND repeat_of IS NOT NULL AND NOT has_reward AND shown IS NULL AS is_repeat FROM sorted)
), timed AS (
    @timed@
)
