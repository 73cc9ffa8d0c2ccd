-- Queries that every database runs. Each driver respells `stormsail.`, `:name` and `IN (:list)`,
-- and fills in `{clock}`, its clock in milliseconds, and `{allowed}`, which is true unless the write is a guess.

-- name: run_by_id
SELECT {run_columns} FROM stormsail.runs WHERE id = :id;

-- name: status_by_id
SELECT status FROM stormsail.runs WHERE id = :id;

-- name: hold_run
-- A database with row locks overrides this to take one.
SELECT status, phase, cancelled, waits FROM stormsail.runs WHERE id = :id;

-- name: run_versions
SELECT id, version FROM stormsail.runs WHERE id IN (:ids);

-- name: entries_of
SELECT run, records FROM stormsail.log WHERE run IN (:numbers) ORDER BY run, position;

-- name: mail_after
SELECT number, kind, name, value, sender, sent_at FROM stormsail.mail
WHERE run = :id AND number > :after ORDER BY number;

-- name: mail_of
SELECT run, number, kind, name, value, sender, sent_at FROM stormsail.mail
WHERE run IN (:ids) ORDER BY run, number;

-- name: signal_by_id
SELECT number FROM stormsail.mail WHERE run = :id AND signal_id = :signal_id;

-- name: count_mail
-- Mail wakes an unloaded run ahead of any backlog, since it may hold locks. A stuck one sleeps on.
UPDATE stormsail.runs
SET mail = mail + 1, wake_at = CASE WHEN owner IS NULL AND status <> 'stuck' THEN 0 ELSE wake_at END
WHERE id = :id;

-- name: insert_mail
INSERT INTO stormsail.mail (run, number, kind, name, signal_id, sender, sent_at, value)
VALUES (:id, (SELECT mail FROM stormsail.runs WHERE id = :id), :kind, :name, :signal_id, :sender, :at, :value);

-- name: mark_cancelled
UPDATE stormsail.runs SET cancelled = TRUE WHERE id = :id;

-- name: unstick
UPDATE stormsail.runs
SET status = CASE phase WHEN 'undoing' THEN 'undoing' ELSE 'running' END,
    problem = NULL, version = version + 1, updated_at = :at
WHERE id = :id AND status = 'stuck';

-- name: publish
INSERT INTO stormsail.published (run, name, value) VALUES (:id, :name, :value)
ON CONFLICT (run, name) DO UPDATE SET value = excluded.value;

-- name: published_value
SELECT status, version, (SELECT value FROM stormsail.published WHERE run = :id AND name = :name)
FROM stormsail.runs WHERE id = :id;

-- name: insert_entry
INSERT INTO stormsail.log (run, position, records)
VALUES ((SELECT number FROM stormsail.runs WHERE id = :id), :position, :entry);
