-- The large columns come last, so that reading the others never walks overflow pages.
CREATE TABLE stormsail_runs (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    saga TEXT NOT NULL,
    token TEXT NOT NULL,
    status TEXT NOT NULL,
    phase TEXT NOT NULL,
    cancelled INTEGER NOT NULL DEFAULT FALSE,
    owner TEXT,
    epoch INTEGER NOT NULL DEFAULT 0,
    mail INTEGER NOT NULL DEFAULT 0,
    version INTEGER NOT NULL DEFAULT 0,
    wake_at INTEGER,
    deadline INTEGER,
    created_at INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    problem TEXT,
    waits TEXT,
    answer TEXT,
    arguments TEXT NOT NULL
);

-- All are partial, so finished runs cost a worker nothing, and nor do sagas that it does not know.
CREATE INDEX stormsail_runs_owned ON stormsail_runs (owner) WHERE owner IS NOT NULL;
CREATE INDEX stormsail_runs_due ON stormsail_runs (saga, wake_at) WHERE wake_at IS NOT NULL;
CREATE INDEX stormsail_runs_resting ON stormsail_runs (status, number, saga, created_at)
    WHERE owner IS NULL AND status <> 'completed';
CREATE INDEX stormsail_runs_finished ON stormsail_runs (updated_at) WHERE status IN ('completed', 'undone');
-- For operators. A run enters it once, and no worker's query can be planned on it.
CREATE INDEX stormsail_runs_completed ON stormsail_runs (saga, number) WHERE status = 'completed';

CREATE TABLE stormsail_log (
    run INTEGER NOT NULL,
    position INTEGER NOT NULL,
    records TEXT NOT NULL,
    PRIMARY KEY (run, position)
);

CREATE TABLE stormsail_mail (
    run TEXT NOT NULL,
    number INTEGER NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    signal_id TEXT,
    sender TEXT,
    sent_at INTEGER NOT NULL,
    value TEXT,
    PRIMARY KEY (run, number)
);

CREATE UNIQUE INDEX stormsail_mail_signals ON stormsail_mail (run, signal_id) WHERE signal_id IS NOT NULL;

CREATE TABLE stormsail_published (
    run TEXT NOT NULL,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (run, name)
);

CREATE TABLE stormsail_locks (
    key TEXT NOT NULL,
    ticket INTEGER NOT NULL,
    run TEXT NOT NULL,
    shared INTEGER NOT NULL,
    request TEXT,
    PRIMARY KEY (key, ticket, run)
) WITHOUT ROWID;

CREATE INDEX stormsail_locks_by_run ON stormsail_locks (run, ticket);

CREATE TABLE stormsail_workers (
    id TEXT PRIMARY KEY,
    expires_at INTEGER NOT NULL,
    commit_number INTEGER NOT NULL,
    barred INTEGER NOT NULL DEFAULT 0,
    changes INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

-- Guards that processes share.
CREATE TABLE stormsail_fleet_records (
    shelf TEXT NOT NULL,
    key TEXT NOT NULL,
    expires_at INTEGER NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (shelf, key)
);

CREATE TABLE stormsail_fleet_leases (
    pool TEXT NOT NULL,
    holder TEXT NOT NULL,
    expires_at INTEGER NOT NULL,
    PRIMARY KEY (pool, holder)
) WITHOUT ROWID;

CREATE INDEX stormsail_fleet_leases_ending ON stormsail_fleet_leases (pool, expires_at);
