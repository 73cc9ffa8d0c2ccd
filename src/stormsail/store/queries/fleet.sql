-- `(SELECT {clock})` is read once, so an index can be searched with it.

-- name: fleet_read_shelf
SELECT key, value FROM stormsail.fleet_records WHERE shelf = :shelf AND expires_at > (SELECT {clock})
UNION ALL SELECT NULL, CAST({clock} AS text);

-- name: fleet_read_record
SELECT key, value FROM stormsail.fleet_records
WHERE shelf = :shelf AND key = :key AND expires_at > (SELECT {clock})
UNION ALL SELECT NULL, CAST({clock} AS text);

-- name: fleet_write
-- An absent record counts as the empty text.
INSERT INTO stormsail.fleet_records (shelf, key, expires_at, value)
SELECT CAST(:shelf AS text), CAST(:key AS text), {clock} + :life, CAST(:value AS text)
WHERE CAST(:expected AS text) IS NULL OR CAST(:expected AS text) = coalesce((
    SELECT value FROM stormsail.fleet_records
    WHERE shelf = CAST(:shelf AS text) AND key = CAST(:key AS text) AND expires_at > (SELECT {clock})
), '')
ON CONFLICT (shelf, key) DO UPDATE SET expires_at = excluded.expires_at, value = excluded.value;

-- name: fleet_written
SELECT 1 FROM stormsail.fleet_records WHERE shelf = :shelf AND key = :key AND value = :value;

-- name: fleet_expire
DELETE FROM stormsail.fleet_leases WHERE pool = :pool AND expires_at <= (SELECT {clock});

-- name: fleet_free
DELETE FROM stormsail.fleet_leases WHERE pool = :pool AND holder IN (:holders);

-- name: fleet_taken
SELECT
    (SELECT count(*) FROM stormsail.fleet_leases WHERE pool = :pool AND holder IN (:holders)),
    (SELECT min(expires_at) FROM stormsail.fleet_leases WHERE pool = :pool) - {clock};

-- name: fleet_count
SELECT pool, count(*) FROM stormsail.fleet_leases
WHERE pool IN (:pools) AND expires_at > (SELECT {clock}) GROUP BY pool;

-- name: fleet_sweep_records
DELETE FROM stormsail.fleet_records WHERE expires_at <= (SELECT {clock});

-- name: fleet_sweep_leases
DELETE FROM stormsail.fleet_leases WHERE expires_at <= (SELECT {clock});
