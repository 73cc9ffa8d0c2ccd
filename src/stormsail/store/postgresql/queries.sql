-- No query joins a batch to a table: each looks rows up one by one. So a plan that was made for an empty
-- table is still right for a full one.

-- name: now
SELECT {clock};

-- name: take_turn
-- A transaction takes this first if it may wait for one run's row while it holds another's, or if it reads
-- the lock table to change it. So those happen one at a time, as on SQLite, and none can deadlock.
SELECT pg_advisory_xact_lock(1937010546, 1);

-- name: share_turn
-- Enough to take free keys for oneself alone, and to free keys that nobody waits for.
SELECT pg_advisory_xact_lock_shared(1937010546, 1);

-- name: hold_run
SELECT status, phase, cancelled, waits FROM stormsail.runs WHERE id = :id FOR NO KEY UPDATE;

-- name: fence_runs
SELECT id, owner, epoch, cancelled, mail FROM stormsail.runs WHERE id IN (:ids) FOR NO KEY UPDATE;

-- name: insert_runs
INSERT INTO stormsail.runs (
    id, saga, token, status, phase, owner, wake_at, deadline, created_at, updated_at,
    problem, waits, answer, arguments
)
SELECT
    new ->> 0, new ->> 1, new ->> 2, new ->> 3, new ->> 4, new ->> 5, (new ->> 6)::bigint, (new ->> 7)::bigint,
    (new ->> 8)::bigint, (new ->> 8)::bigint, new ->> 9, new ->> 10, new ->> 11, new ->> 12
FROM jsonb_array_elements(:created::jsonb) AS new WHERE {allowed};

-- name: insert_entries
INSERT INTO stormsail.log (run, position, records)
SELECT (SELECT number FROM stormsail.runs WHERE id = entry ->> 0), (entry ->> 1)::integer, entry ->> 2
FROM jsonb_array_elements(:entries::jsonb) AS entry;

-- name: update_runs
UPDATE stormsail.runs SET
    (status, phase, owner, wake_at, updated_at, problem, waits, answer) = (
        SELECT
            new ->> 1, new ->> 2, new ->> 3, (new ->> 4)::bigint, (new ->> 5)::bigint,
            new ->> 6, new ->> 7, new ->> 8
        FROM jsonb_extract_path(
            (SELECT jsonb_object_agg(value ->> 0, value) FROM jsonb_array_elements(:updated::jsonb)), id
        ) AS new
    ),
    version = version + 1
WHERE id = ANY (ARRAY(SELECT value ->> 0 FROM jsonb_array_elements(:updated::jsonb))) AND {allowed};

-- name: hold_keys
-- A run that holds a key alone keeps it alone.
INSERT INTO stormsail.locks AS locks (key, ticket, run, shared)
SELECT hold ->> 0, 0, hold ->> 1, (hold ->> 2)::boolean FROM jsonb_array_elements(:holds::jsonb) AS hold
WHERE {allowed} ORDER BY 1
ON CONFLICT (key, ticket, run) DO UPDATE SET shared = locks.shared AND excluded.shared;

-- name: keys_in_use
SELECT wanted FROM unnest(:keys::text[]) AS wanted
WHERE (SELECT TRUE FROM stormsail.locks WHERE key = wanted LIMIT 1);

-- name: try_writes
-- A whole commit, if nothing about it needs deciding: each run is as its worker expects, each new id and
-- each key is free, and nobody waits for a key that is given up. Otherwise it changes nothing and gives no row.
-- A part within {if list} is left out when that list is empty, since the server would still set it up.
WITH fenced AS MATERIALIZED (
    SELECT found.* FROM jsonb_array_elements(:expected::jsonb) AS expected, LATERAL (
        SELECT id, mail FROM stormsail.runs
        WHERE id = expected ->> 0 AND owner IS NOT DISTINCT FROM :worker AND epoch = (expected ->> 1)::bigint
          AND (NOT cancelled OR (expected ->> 2)::boolean) AND mail = coalesce((expected ->> 3)::bigint, mail)
        FOR NO KEY UPDATE SKIP LOCKED
    ) AS found
), verdict AS MATERIALIZED (
    SELECT (SELECT count(*) FROM fenced) = jsonb_array_length(:expected::jsonb)
       {if ids} AND NOT EXISTS (SELECT FROM stormsail.runs WHERE id IN (:ids) ORDER BY id OFFSET 0) {end}
       {if keys} AND NOT EXISTS ({keys_in_use}) {end}
       {if runs} AND NOT EXISTS ({keys_awaited_from}) {end} AS allowed
), renewed AS (
    {renew_lease}
) {if created}, created AS (
    {insert_runs} RETURNING id, number
) {end}, logged AS (
    INSERT INTO stormsail.log (run, position, records)
    SELECT
        coalesce(
            {if created} ((SELECT jsonb_object_agg(id, number) FROM created) ->> (entry ->> 0))::bigint, {end}
            (SELECT number FROM stormsail.runs WHERE id = entry ->> 0)
        ),
        (entry ->> 1)::integer, entry ->> 2
    FROM jsonb_array_elements(:entries::jsonb) AS entry WHERE {allowed}
) {if updated}, updated AS (
    {update_runs}
) {end} {if holds}, held AS (
    INSERT INTO stormsail.locks (key, ticket, run, shared)
    SELECT hold ->> 0, 0, hold ->> 1, (hold ->> 2)::boolean FROM jsonb_array_elements(:holds::jsonb) AS hold
    WHERE {allowed} ORDER BY 1
) {end} {if runs}, freed AS (
    {free_locks} AND {allowed}
) {end}
SELECT (SELECT json_object_agg(id, mail) FROM fenced WHERE mail > 0) FROM verdict WHERE allowed;

-- name: claim_runs
UPDATE stormsail.runs SET owner = :worker, epoch = epoch + 1, wake_at = NULL
WHERE number = ANY (ARRAY(
    SELECT due.number FROM unnest(:sagas::text[]) AS known, LATERAL (
        SELECT number, wake_at FROM stormsail.runs WHERE saga = known AND wake_at <= :now
        ORDER BY wake_at LIMIT :limit FOR NO KEY UPDATE SKIP LOCKED
    ) AS due
    ORDER BY due.wake_at LIMIT :limit
))
RETURNING {run_columns};

-- name: next_wake
SELECT min((SELECT wake_at FROM stormsail.runs WHERE saga = known AND wake_at IS NOT NULL ORDER BY wake_at LIMIT 1))
FROM unnest(:sagas::text[]) AS known;

-- name: delete_finished
DELETE FROM stormsail.runs WHERE number = ANY (ARRAY(
    SELECT number FROM stormsail.runs WHERE status IN ('completed', 'undone') AND updated_at < :before
    ORDER BY updated_at LIMIT :limit FOR UPDATE SKIP LOCKED
))
RETURNING number, id;

-- name: pulse
-- Changes when there is news. Each worker counts its commits in its own row, so writers share no lock, as
-- they would for NOTIFY. An application's transaction has no such row, but its run shows at the head of a queue.
WITH RECURSIVE heads AS (
    (SELECT saga, number FROM stormsail.runs WHERE wake_at IS NOT NULL ORDER BY saga, wake_at LIMIT 1)
    UNION ALL
    SELECT next.* FROM heads, LATERAL (
        SELECT saga, number FROM stormsail.runs WHERE wake_at IS NOT NULL AND saga > heads.saga
        ORDER BY saga, wake_at LIMIT 1
    ) AS next
)
SELECT
    (SELECT sum(changes)::bigint FROM stormsail.workers WHERE id > '' AND id <> :worker),
    (SELECT sum(number)::bigint FROM heads);

-- name: oust_stalled
-- The server's own timeout misses a worker that stopped halfway through sending or reading a message.
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE datname = current_database() AND usename = session_user AND xact_start IS NOT NULL
  AND wait_event IN ('ClientRead', 'ClientWrite')
  AND state_change < clock_timestamp()
      - substring(application_name FROM '^stormsail, lease ([0-9]+) ms$')::bigint / 2 * interval '1 ms';

-- name: configure
-- A commit is on disk when it returns, even where the server's default says otherwise.
SELECT set_config(key, value, :local) FROM json_each_text(:settings::json)
UNION ALL
SELECT set_config('synchronous_commit', 'on', :local) WHERE current_setting('synchronous_commit') = 'off';

-- name: backend
SELECT pg_backend_pid();

-- name: identity
-- No copy, replica or restored dump shares this, and any role may read it in any database.
SELECT CAST(extract(epoch FROM pg_postmaster_start_time()) AS text) || '/' || CAST(oid AS text) AS identity
FROM pg_catalog.pg_database WHERE datname = current_database();

-- name: begin_writing
BEGIN ISOLATION LEVEL READ COMMITTED;

-- name: begin_reading
BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;

-- name: commit
COMMIT;

-- name: rollback
ROLLBACK;
