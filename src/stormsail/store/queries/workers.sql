-- name: newer_format
SELECT version AS found, {format} AS known FROM stormsail.format WHERE version > {format};

-- name: renew_lease
-- A commit that has been barred, or that finds the store migrated past it, breaks NOT NULL, and so fails.
INSERT INTO stormsail.workers (id, expires_at, commit_number, changes)
SELECT :worker, CASE WHEN NOT EXISTS ({newer_format}) THEN {clock} + :lease END, :commit_number, :changes
WHERE {allowed}
ON CONFLICT (id) DO UPDATE SET
    expires_at = excluded.expires_at, changes = stormsail.workers.changes + excluded.changes,
    commit_number = CASE WHEN excluded.commit_number > stormsail.workers.barred THEN excluded.commit_number END;

-- name: bar_commits
-- Waits for a commit that is under way, and shuts out one that the network has yet to deliver.
INSERT INTO stormsail.workers (id, expires_at, commit_number, barred) VALUES (:worker, {clock}, 0, :commit_number)
ON CONFLICT (id) DO UPDATE SET
    barred = CASE WHEN excluded.barred > stormsail.workers.barred THEN excluded.barred ELSE stormsail.workers.barred END
RETURNING commit_number;

-- name: forget_worker
DELETE FROM stormsail.workers WHERE id = :worker AND barred = 0;

-- name: run_owners
SELECT owner, (SELECT expires_at FROM stormsail.workers WHERE id = owner)
FROM (SELECT DISTINCT owner FROM stormsail.runs WHERE owner IS NOT NULL) AS owners;

-- name: disown_runs
UPDATE stormsail.runs SET owner = NULL, wake_at = 0 WHERE owner IN (:workers);

-- name: forget_workers
DELETE FROM stormsail.workers WHERE expires_at < :before;

-- name: claim_runs
UPDATE stormsail.runs SET owner = :worker, epoch = epoch + 1, wake_at = NULL
WHERE number IN (
    SELECT number FROM stormsail.runs
    WHERE wake_at <= :now AND saga IN (:sagas) ORDER BY wake_at LIMIT :limit
)
RETURNING {run_columns};

-- name: next_wake
SELECT wake_at FROM stormsail.runs WHERE wake_at IS NOT NULL AND saga IN (:sagas) ORDER BY wake_at LIMIT 1;

-- name: owned_mail
SELECT id, mail FROM stormsail.runs WHERE owner = :worker AND mail > 0;
