-- Parses and checks each of `log_lines`, for joins and imports alike. docs/logs.md states the rules.
-- Users' text reaches these statements only as data and variables. jobs/join/sql.py fills in what lies between at-signs.

-- Whether training's JSON reader would refuse what DuckDB accepts: odd spellings of NaN, deep nesting or very long
-- numbers. The second and third cases are quick ways to pass most values.
CREATE MACRO unreadable(json) AS CASE
    WHEN NOT (starts_with(json, '[') OR starts_with(json, '{')) THEN true
    WHEN strlen(json) < 400 AND NOT (contains(lower(json), 'nan') OR contains(lower(json), 'inf'))
        AND json NOT LIKE '%]%]%]%]%]%]%]%]%' AND json NOT LIKE '%}%}%}%}%}%}%}%}%' THEN false
    WHEN NOT regexp_matches(json, '(?i)[\[,:-](nan|inf)|\d{400}|([\[{][^\[{]*){32}') THEN false
    ELSE regexp_matches(
        regexp_replace(json, '"(?:[^"\\]|\\.)*"|([\[,:])(?:NaN|-?Infinity)\b', '\1', 'g'),
        '(?i)nan|inf|\d{400}|([\[{][^\[\]{}]*){32}') END;

CREATE MACRO is_slate(places, items, chances, first, menu) AS
    places <= @max_slots@ AND list_unique(items) = places AND items[1] = first AND list_has_all(menu, items)
    AND len(list_filter(chances, lambda p: try_cast(p AS DOUBLE) BETWEEN @min_probability@ AND 1 + 1e-6)) = places;

CREATE VIEW checked_lines AS
WITH parsed AS (
    SELECT file, line, raw, in_rewards, fields_of(text, @fields@) AS j
    FROM (SELECT *, CASE WHEN octet_length(raw) <= @max_line@ THEN try(decode(raw)) END AS text FROM log_lines)
), stamped AS (
    SELECT *, is_reward(j, in_rewards, raw) AS rewarding,
        CASE WHEN rewarding THEN coalesce(j.timestamp, j.received_at) ELSE j.timestamp END AS stamp
    FROM parsed
), typed AS (
    SELECT *, time_ms AS time,
        rewarding AND j.repeat_of IS NOT NULL AND j.reward IS NULL AND j.shown IS NULL AS is_repeat,
        @by_unit@ AND rewarding AND j.shown IS NOT FALSE AND NOT is_repeat
            AND (coalesce(j.unit_id, '') <> '' OR coalesce(j.event_id, '') = '') AS by_unit,
        -- Anything else under this name belongs to the application, and is ignored.
        CASE WHEN json_exists(j.slate, '$[1].action_prob') THEN j.slate END AS slate,
        CASE j.reward WHEN 'true' THEN 1 WHEN 'false' THEN 0 ELSE try_cast(j.reward AS DOUBLE) END AS amount,
        -- Null stands for the experiment's actions, which are filled in at the end.
        CASE WHEN j.actions IS NOT NULL THEN j.actions
            WHEN starts_with(j.action_features, '{') THEN json_keys(j.action_features)
            WHEN getvariable('actions') IS NULL OR j.action_probs IS NOT NULL
            THEN coalesce(getvariable('actions'), [j.action]) END AS menu
    FROM (@timed@)
), checked AS (
    SELECT *, CASE
        WHEN j IS NULL THEN CASE
            WHEN octet_length(raw) > @max_line@ THEN 'the line is over 4 MiB'
            WHEN try(decode(raw)) IS NULL THEN 'the line is not UTF-8'
            WHEN regexp_full_match(try(decode(raw)), '\s*') THEN 'blank'
            ELSE 'the line is not one JSON object' END
        WHEN j.banditflow_fault IS NOT NULL THEN j.banditflow_fault  -- a table's cell that could not be read
        WHEN coalesce(j.event_id, '') = '' AND NOT by_unit THEN @fault event_id@
        WHEN time IS NULL AND (stamp IS NOT NULL OR NOT rewarding OR by_unit) THEN @fault timestamp@
        WHEN rewarding THEN CASE
            WHEN j.shown IS NOT FALSE AND NOT is_repeat AND NOT coalesce(abs(amount) <= @max_reward@, false)
            THEN @fault reward@ END
        WHEN j.observation IS NULL OR unreadable(j.observation::VARCHAR) THEN @fault observation@
        WHEN j.action IS NULL THEN 'action is missing'
        WHEN NOT coalesce(j.action_prob BETWEEN @min_probability@ AND 1 + 1e-6, false) THEN @fault action_prob@
        WHEN NOT coalesce(list_contains(menu, j.action), j.action IN getvariable('actions'))
        THEN @fault action@
        WHEN CASE WHEN j.actions IS NULL OR j.actions = getvariable('actions') THEN false  -- the count is slow
            ELSE len(menu) > @max_actions@ OR list_unique(menu) < len(menu) END
        THEN @fault actions@
        WHEN j.action_probs IS NOT NULL AND NOT coalesce(
            len(j.action_probs) = len(menu) AND list_count(j.action_probs) = len(menu)
            AND list_min(j.action_probs) >= 0 AND abs(list_sum(j.action_probs) - 1) < 0.01
            AND abs(j.action_probs[list_position(menu, j.action)] / j.action_prob - 1) < 0.01, false)
        THEN @fault action_probs@
        WHEN j.action_features IS NOT NULL AND (unreadable(j.action_features::VARCHAR)
            OR starts_with(j.action_features, '[') AND json_array_length(j.action_features)
                NOT IN (0, len(coalesce(menu, getvariable('actions')))))
        THEN @fault action_features@
        WHEN j.sample_prob NOT BETWEEN 0 AND 1 THEN @fault sample_prob@
        WHEN slate IS NOT NULL AND NOT coalesce(NOT unreadable(slate::VARCHAR) AND is_slate(
            json_array_length(slate), json_extract_string(slate, '$[*].action'),
            json_extract_string(slate, '$[*].action_prob'), j.action, coalesce(menu, getvariable('actions'))), false)
        THEN @fault slate@
        END AS fault
    FROM typed
)
SELECT file, (file::BIGINT << 40) + line AS id, fault, time, j.event_id,
    CASE WHEN fault IS NOT NULL THEN 'faulty' WHEN NOT rewarding THEN 'decision'
        WHEN j.shown IS FALSE THEN 'not_shown' WHEN is_repeat THEN 'repeat' WHEN by_unit THEN 'order' ELSE 'reward'
        END::ENUM ('faulty', 'decision', 'not_shown', 'repeat', 'order', 'reward') AS kind,
    CASE WHEN fault IS NOT NULL OR rewarding THEN raw END AS raw,
    j.observation::VARCHAR AS observation, CASE WHEN menu IS NOT NULL THEN to_json(menu)::VARCHAR END AS actions,
    j.action_features::VARCHAR AS action_features, CASE WHEN rewarding THEN nullif(j.action, '') ELSE j.action END AS action,
    least(j.action_prob, 1) AS action_prob, j.action_probs,
    @carried parsed@, j.sample_prob, slate::VARCHAR AS slate,
    CASE WHEN rewarding AND j.shown IS NOT FALSE AND abs(amount) <= @max_reward@ THEN amount END AS reward,
    nullif(j.metric, '') AS metric, CASE WHEN rewarding THEN day_end_ms END AS day_end, j.reward_id, j.timestamp IS NOT NULL AS stamped,
    -- For logs/time_scan.py:
    hash(hash(line, raw)) AS fingerprint, j IS NOT NULL AND rewarding AS rewarding,
    j IS NOT NULL AND rewarding AND stamp IS NULL AND j.banditflow_fault IS NULL AS untimed
FROM checked;
