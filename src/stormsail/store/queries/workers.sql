-- name: last_commit
SELECT commit_number FROM stormsail.workers WHERE id = :worker;

-- name: run_owners
SELECT owners.owner, workers.expires_at
FROM (SELECT DISTINCT owner FROM stormsail.runs WHERE owner IS NOT NULL) AS owners
LEFT JOIN stormsail.workers AS workers ON workers.id = owners.owner;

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
