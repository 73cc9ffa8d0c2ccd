-- What operators ask. Each query reads through an index, or can be given a range of run numbers.
-- A run that has not completed is in one of two partial indexes: the owned runs, or the resting ones.

-- name: id_matches
id LIKE :text ESCAPE '!';

-- name: wanted
-- The ids in the range have been listed already.
(:saga = '' OR saga = :saga) AND created_at >= :since
AND (:text = '' OR {id_matches}) AND NOT (id >= :first_id AND id < :last_id);

-- name: newest_number
SELECT coalesce(max(number), 0) FROM stormsail.runs;

-- name: list_any
SELECT number FROM stormsail.runs
WHERE number < :before AND number >= :floor AND {wanted} AND status IN (:statuses)
ORDER BY number DESC LIMIT :limit;

-- name: list_stuck
-- Ranges here and below, since on equality a planner may choose to walk the whole table by number.
SELECT number FROM stormsail.runs
WHERE owner IS NULL AND status <> 'completed'
  AND status BETWEEN :status AND :status AND (status, number) < (:status, :before)
  AND (:saga = '' OR saga = :saga) AND created_at >= :since
  AND (:text = '' OR {id_matches} OR lower(problem) LIKE lower(:text) ESCAPE '!')
ORDER BY status DESC, number DESC LIMIT :limit;

-- name: list_resting
SELECT number FROM stormsail.runs
WHERE owner IS NULL AND status <> 'completed'
  AND status BETWEEN :status AND :status AND (status, number) < (:status, :before) AND {wanted}
ORDER BY status DESC, number DESC LIMIT :limit;

-- name: list_completed_of_saga
SELECT number FROM stormsail.runs
WHERE status = 'completed' AND saga BETWEEN :saga AND :saga AND (saga, number) < (:saga, :before)
  AND created_at >= :since
ORDER BY saga DESC, number DESC LIMIT :limit;

-- name: list_owned
-- The sums keep a planner from walking the whole table by number.
SELECT number FROM stormsail.runs
WHERE owner > '' AND number + 0 < :before AND {wanted} AND status IN (:statuses)
ORDER BY number + 0 DESC LIMIT :limit;

-- name: count_finished_since
SELECT count(*) FROM (
    SELECT 1 FROM stormsail.runs WHERE status IN ('completed', 'undone') AND updated_at >= :since
    ORDER BY updated_at LIMIT :limit
) AS some_of_them;

-- name: list_finished_since
SELECT number FROM stormsail.runs
WHERE status IN ('completed', 'undone') AND updated_at >= :since AND number + 0 < :before
  AND {wanted} AND status || '' IN (:statuses)
ORDER BY number + 0 DESC LIMIT :limit;

-- name: count_id_range
SELECT count(*) FROM (
    SELECT 1 FROM stormsail.runs WHERE id >= :first_id AND id < :last_id ORDER BY id LIMIT :limit
) AS some_of_them;

-- name: list_id_range
SELECT number FROM stormsail.runs
WHERE id >= :first_id AND id < :last_id AND number + 0 < :before
  AND (:saga = '' OR saga || '' = :saga) AND created_at >= :since AND status || '' IN (:statuses)
ORDER BY number + 0 DESC LIMIT :limit;

-- name: listed_runs
-- Arguments and results are left behind, since they may be megabytes.
SELECT number, id, saga, status, phase, cancelled, created_at, updated_at, problem, waits,
    CASE WHEN phase = 'undoing' THEN answer END
FROM stormsail.runs WHERE number IN (:numbers) ORDER BY number DESC;

-- name: count_resting
SELECT count(*) FROM stormsail.runs WHERE owner IS NULL AND status <> 'completed' AND status = :status;

-- name: count_owned
SELECT status, count(*) FROM stormsail.runs WHERE owner > '' GROUP BY status;

-- name: count_finished
SELECT count(*) FROM stormsail.runs WHERE status IN ('completed', 'undone') AND updated_at < :before;

-- name: count_due
SELECT count(*), min(nullif(wake_at, 0)) FROM stormsail.runs WHERE wake_at <= :now;

-- name: count_live_workers
SELECT count(*) FROM stormsail.workers WHERE expires_at > :now;

-- name: awaited_keys
SELECT key FROM stormsail.locks WHERE ticket > 0 AND lower(key) LIKE lower(:text) ESCAPE '!'
GROUP BY key ORDER BY count(*) DESC, key LIMIT :limit;

-- name: count_behind_stuck
SELECT count(DISTINCT run) FROM stormsail.locks
WHERE ticket > 0 AND key IN (
    SELECT key FROM stormsail.locks WHERE ticket = 0 AND run IN (
        SELECT id FROM stormsail.runs WHERE owner IS NULL AND status <> 'completed' AND status = 'stuck'
    )
);

-- name: held_keys
SELECT DISTINCT key FROM stormsail.locks WHERE lower(key) LIKE lower(:text) ESCAPE '!' ORDER BY key LIMIT :limit;

-- name: keys_of_run
SELECT DISTINCT key FROM stormsail.locks WHERE run = :run ORDER BY key LIMIT :limit;

-- name: lock_lines
-- The first few holders and waiters of each key, with how many there are of each.
SELECT line.key, line.waiting, line.total, line.run, runs.saga, runs.status, line.shared
FROM (
    SELECT key, run, shared, ticket > 0 AS waiting,
        count(*) OVER (PARTITION BY key, ticket > 0) AS total,
        row_number() OVER (PARTITION BY key, ticket > 0 ORDER BY ticket, run) AS place
    FROM stormsail.locks WHERE key IN (:keys)
) AS line
JOIN stormsail.runs AS runs ON runs.id = line.run
WHERE line.place <= :limit ORDER BY line.place;
