from tests.store.support import (  # noqa: F401
    bouncer,
    database,
    empty_postgres,
    join,
    shared_url,
    url,
)
