-- name: keys_held
SELECT DISTINCT key FROM stormsail.locks WHERE key IN (:keys) AND ticket = 0;

-- name: holders
SELECT run FROM stormsail.locks WHERE key = :key AND ticket = 0;

-- name: own_hold
SELECT shared FROM stormsail.locks WHERE key = :key AND ticket = 0 AND run = :run;

-- name: first_in_line
SELECT run FROM stormsail.locks WHERE key = :key AND run <> :run ORDER BY ticket LIMIT 1;

-- name: conflicts
-- Holders, and waiters who are ahead in the line.
SELECT run FROM stormsail.locks
WHERE key = :key AND ticket >= :first AND ticket < :ticket AND NOT (shared AND :shared)
ORDER BY ticket LIMIT :limit;

-- name: last_ticket
SELECT ticket FROM stormsail.locks WHERE key = :key ORDER BY ticket DESC LIMIT 1;

-- name: join_line
INSERT INTO stormsail.locks (key, ticket, run, shared, request) VALUES (:key, :ticket, :run, :shared, :request);

-- name: places_of
SELECT key, ticket, shared, request FROM stormsail.locks WHERE run = :run AND ticket > 0;

-- name: leave_line
DELETE FROM stormsail.locks WHERE run = :run AND ticket > 0 RETURNING key;

-- name: next_waiters
SELECT run, ticket, shared FROM stormsail.locks
WHERE key = :key AND ticket = (
    SELECT ticket FROM stormsail.locks WHERE key = :key AND ticket > :after ORDER BY ticket LIMIT 1
);

-- name: is_awaited
SELECT 1 FROM stormsail.locks AS mine
WHERE run = :run
  AND (SELECT TRUE FROM stormsail.locks WHERE key = mine.key AND ticket > mine.ticket AND run <> :run LIMIT 1)
LIMIT 1;

-- name: keys_awaited_from
SELECT key FROM stormsail.locks AS mine
WHERE run IN (:runs) AND (SELECT TRUE FROM stormsail.locks WHERE key = mine.key AND ticket > 0 LIMIT 1);

-- name: free_locks
DELETE FROM stormsail.locks WHERE run IN (:runs);
