-- Turns `kept`, the window's decisions, and the `shares` that count for each into the view `joined`.
CREATE VIEW earned AS FROM shares WHERE fate IN ('rewards_used', 'metrics_used');
-- Reverses the four bytes of a number.
CREATE MACRO swapped(n) AS
    ((n & 255) << 24) + (((n >> 8) & 255) << 16) + (((n >> 16) & 255) << 8) + (n >> 24);
-- A number from 0 to 1, from the first four bytes of an id's MD5. Reading them from its hexadecimal text is slower.
CREATE MACRO draw_of(id) AS swapped((md5_number(id) & 4294967295::UHUGEINT)::BIGINT) / 4294967296;
-- A table, so that the memory of the grouping is free for the join below.
CREATE TABLE totals AS
SELECT decision, @combine@ AS reward, count(*)::INTEGER AS rewards, min(delay) AS delay
FROM earned WHERE metric IS NULL GROUP BY decision;
CREATE VIEW matched AS
WITH metric_lists AS (
    SELECT decision, list(metric) AS metric_names, list(reward) AS metric_amounts, list(action) AS metric_items
    FROM earned WHERE metric IS NOT NULL GROUP BY decision
), named AS (
    SELECT decision, list_sort(list((time, reward, action))) AS named
    FROM earned WHERE metric IS NULL AND action IS NOT NULL GROUP BY decision
)
SELECT event_id, time_ms, observation, actions, action_features, action, action_prob, action_probs,
    coalesce(c.reward, getvariable('default')) AS reward, coalesce(c.rewards, 0) AS rewards, c.delay AS reward_delay_ms,
    coalesce(sample_prob, draw_of(coalesce(nullif(unit_id, ''), event_id))) AS sample_prob,
    slate, [entry[3] FOR entry IN named] AS credited, [entry[2] FOR entry IN named] AS credits,
    @carried joined@ @metrics@ @slate_metrics@
FROM (
    SELECT decision, event_id, time_ms, observation, actions, action_features, action, action_prob, action_probs,
        sample_prob, slate, @carried name@ FROM kept
) LEFT JOIN totals AS c USING (decision) LEFT JOIN named USING (decision) LEFT JOIN metric_lists USING (decision);

-- Each reward of a slate goes to its item. `credited` and `credits` list the items and amounts, oldest first.
CREATE VIEW joined AS
WITH combined AS (
    SELECT *, [
        coalesce(@combine_place@, getvariable('default'))
        FOR amounts IN [list_filter(credits, lambda amount, n: credited[n] = item) FOR item IN items_of(slate)]
    ] AS slate_rewards FROM matched
)
SELECT * EXCLUDE (credited, credits) REPLACE (coalesce(list_sum(slate_rewards), reward) AS reward) FROM combined;
