-- These run on the application's connection. A taken id raises no error, which would spoil its transaction.

-- name: enqueue_run
INSERT INTO stormsail.runs (id, saga, token, status, phase, wake_at, deadline, created_at, updated_at, arguments)
SELECT :id, :saga, :token, 'pending', :phase, :created_at, :deadline, :created_at, :created_at, :arguments
WHERE NOT EXISTS ({newer_format})
ON CONFLICT (id) DO NOTHING RETURNING number;

-- name: enqueued_call
SELECT saga, arguments FROM stormsail.runs WHERE id = :id;
