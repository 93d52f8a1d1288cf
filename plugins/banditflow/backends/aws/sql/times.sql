-- The times that each file holds, hour by hour, as logs/time_scan.py finds them in DuckDB.
, placed AS (
    SELECT path, doc IS NOT NULL AND rewarding AS rewarding, time_ms, day_end_ms, stamp, text FROM timed
)
SELECT path, rewarding, min(time_ms) AS first_ms, max(time_ms) AS last_ms,
    max(CASE WHEN rewarding THEN day_end_ms END) AS day_end,
    bool_or(rewarding AND stamp IS NULL) AS untimed, bool_or(text IS NULL) AS is_binary
FROM placed GROUP BY path, rewarding, time_ms - time_ms % 3600000
