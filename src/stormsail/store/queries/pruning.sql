-- name: delete_finished
-- An index holds only the finished runs, by age, so nothing that must stay is ever read.
DELETE FROM stormsail.runs WHERE number IN (
    SELECT number FROM stormsail.runs WHERE status IN ('completed', 'undone') AND updated_at < :before
    ORDER BY updated_at LIMIT :limit
)
RETURNING number, id;

-- name: delete_entries
DELETE FROM stormsail.log WHERE run IN (:numbers);

-- name: delete_mail
DELETE FROM stormsail.mail WHERE run IN (:ids);

-- name: delete_published
DELETE FROM stormsail.published WHERE run IN (:ids);

-- name: delete_newer
-- For a test that leaves no runs behind, finished or not.
DELETE FROM stormsail.runs WHERE number > :number RETURNING number, id;
