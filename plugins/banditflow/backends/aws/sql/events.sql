-- Where rewards name no units, each goes whole to the decision that it names.
, credited AS (
    SELECT *, fate AS outcome, id AS decision, decided AS decided_ms, at_ms AS earned_ms, decided_inside AS for_window,
        amount AS share, 0e0 AS elsewhere, true AS is_line
    FROM classified
)
