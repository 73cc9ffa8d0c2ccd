from tests.connections.places import client, filled, place, shared_mongo, shared_postgres  # noqa: F401
from tests.servers import mongo_server, postgres_server  # noqa: F401
