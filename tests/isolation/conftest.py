from tests.connections.places import client, filled, place, shared_mongo, shared_postgres  # noqa: F401
