-- name: id_matches
-- SQLite's LIKE ignores the case of ASCII letters, and so does this under the ids' collation.
id ILIKE :text ESCAPE '!';
