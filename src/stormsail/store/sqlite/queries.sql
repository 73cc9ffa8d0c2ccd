-- A whole batch goes in and out as one JSON value. Python gives up the GIL for every row that SQLite steps
-- through, and beside a busy event loop it can take milliseconds to get it back each time.

-- name: now
SELECT {clock};

-- name: take_turn
-- Nothing: SQLite has only one writer at a time.

-- name: share_turn

-- name: define_try_writes
-- An insert into this view is a whole commit in one call, if nothing about it needs deciding: each run is as
-- its worker expects, each new id and each key is free, and nobody waits for a key that is given up.
PRAGMA temp_store = MEMORY;
CREATE TEMP VIEW IF NOT EXISTS routine (
    worker, lease, commit_number, changes, expected, ids, keys, runs, created, entries, updated, holds
) AS VALUES (0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
CREATE TEMP TRIGGER IF NOT EXISTS write_routine INSTEAD OF INSERT ON routine BEGIN
    SELECT RAISE(ABORT, 'not routine')
    WHERE json_array_length(:expected) <> (
        SELECT count(*) FROM json_each(:expected) AS expected
        CROSS JOIN stormsail.runs AS runs ON runs.id = json_extract(value, '$[0]')
        WHERE +owner = :worker AND epoch = json_extract(value, '$[1]')
          AND (NOT cancelled OR json_extract(value, '$[2]'))
          AND (mail = 0 OR note_mail(runs.id, mail)) AND mail = coalesce(json_extract(value, '$[3]'), mail)
    )
    OR EXISTS (SELECT 1 FROM stormsail.runs WHERE id IN (:ids))
    OR EXISTS ({keys_in_use})
    OR EXISTS ({keys_awaited_from});
    {renew_lease};
    {insert_runs};
    {insert_entries};
    {update_runs};
    {hold_keys};
    {free_locks};
END;

-- name: try_writes
INSERT INTO routine VALUES (
    :worker, :lease, :commit_number, :changes, :expected, :ids, :keys, :runs, :created, :entries, :updated, :holds
);

-- name: fence_runs
SELECT json_group_array(json_array(runs.id, runs.owner, runs.epoch, runs.cancelled, runs.mail)) AS packed
FROM json_each(:ids) AS wanted CROSS JOIN stormsail.runs AS runs ON runs.id = wanted.value;

-- name: insert_runs
INSERT INTO stormsail.runs (
    id, saga, token, status, phase, owner, wake_at, deadline, created_at, updated_at,
    problem, waits, answer, arguments
)
SELECT
    json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]'),
    json_extract(value, '$[3]'), json_extract(value, '$[4]'), json_extract(value, '$[5]'),
    json_extract(value, '$[6]'), json_extract(value, '$[7]'), json_extract(value, '$[8]'),
    json_extract(value, '$[8]'), json_extract(value, '$[9]'), json_extract(value, '$[10]'),
    json_extract(value, '$[11]'), json_extract(value, '$[12]')
FROM json_each(:created);

-- name: insert_entries
INSERT INTO stormsail.log (run, position, records)
SELECT
    (SELECT number FROM stormsail.runs AS runs WHERE runs.id = json_extract(value, '$[0]')),
    json_extract(value, '$[1]'), json_extract(value, '$[2]')
FROM json_each(:entries);

-- name: update_runs
UPDATE stormsail.runs SET
    status = json_extract(value, '$[1]'), phase = json_extract(value, '$[2]'),
    owner = json_extract(value, '$[3]'), wake_at = json_extract(value, '$[4]'),
    updated_at = json_extract(value, '$[5]'), problem = json_extract(value, '$[6]'),
    waits = json_extract(value, '$[7]'), answer = json_extract(value, '$[8]'), version = version + 1
FROM json_each(:updated) WHERE stormsail.runs.id = json_extract(value, '$[0]');

-- name: hold_keys
-- A run that holds a key alone keeps it alone.
INSERT INTO stormsail.locks (key, ticket, run, shared)
SELECT json_extract(value, '$[0]'), 0, json_extract(value, '$[1]'), json_extract(value, '$[2]')
FROM json_each(:holds) WHERE TRUE
ON CONFLICT (key, ticket, run) DO UPDATE SET shared = shared AND excluded.shared;

-- name: keys_in_use
SELECT wanted.value FROM json_each(:keys) AS wanted
WHERE EXISTS (SELECT 1 FROM stormsail.locks AS locks WHERE locks.key = wanted.value);
