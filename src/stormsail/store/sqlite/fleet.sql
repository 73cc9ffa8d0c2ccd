-- name: fleet_skip_sync
-- For this connection alone. With a write-ahead log, a power cut can then lose its last commits, and no more.
PRAGMA synchronous = NORMAL;

-- name: fleet_take
INSERT INTO stormsail.fleet_leases (pool, holder, expires_at)
SELECT :pool, value, {clock} + :life FROM json_each(:holders)
WHERE key < :limit - (SELECT count(*) FROM stormsail.fleet_leases WHERE pool = :pool);

-- name: fleet_hold
INSERT INTO stormsail.fleet_leases (pool, holder, expires_at)
SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'), {clock} + json_extract(value, '$[2]')
FROM json_each(:leases) WHERE TRUE
ON CONFLICT (pool, holder) DO UPDATE SET expires_at = excluded.expires_at;
