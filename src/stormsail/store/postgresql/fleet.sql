-- name: fleet_skip_sync
SELECT set_config('synchronous_commit', 'off', TRUE);

-- name: fleet_turn
-- The fleet's writes happen one at a time, as on SQLite. No saga waits for this lock.
SELECT pg_advisory_xact_lock(1937010546, 100);

-- name: fleet_take
INSERT INTO stormsail.fleet_leases (pool, holder, expires_at)
SELECT CAST(:pool AS text), holder, {clock} + :life
FROM unnest(:holders::text[]) WITH ORDINALITY AS wanted (holder, place)
WHERE place <= :limit - (SELECT count(*) FROM stormsail.fleet_leases WHERE pool = CAST(:pool AS text));

-- name: fleet_hold
INSERT INTO stormsail.fleet_leases (pool, holder, expires_at)
SELECT lease ->> 0, lease ->> 1, {clock} + (lease ->> 2)::bigint FROM jsonb_array_elements(:leases::jsonb) AS lease
ON CONFLICT (pool, holder) DO UPDATE SET expires_at = excluded.expires_at;
