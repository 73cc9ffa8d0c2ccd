from tests.store.support import bouncer, empty_postgres, shared_url  # noqa: F401
