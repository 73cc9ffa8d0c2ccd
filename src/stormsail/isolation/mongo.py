"""The ledger and the application's own collections, on MongoDB.

MongoDB has no row locks to wait on. A transaction that meets another's write is aborted and run again, and
outside a transaction each write carries its own condition.
"""

from __future__ import annotations

import decimal
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from decimal import Decimal
from typing import Any, TypeVar

from bson import Decimal128
from pymongo import ReadPreference, ReturnDocument, WriteConcern
from pymongo.asynchronous.database import AsyncDatabase
from pymongo.database import Database

from stormsail import validate
from stormsail.connections import Row, run_sync
from stormsail.errors import UsageError
from stormsail.isolation import exact
from stormsail.isolation.backend import FIRST_PAGE, HORIZON_ID, LEDGER, Number
from stormsail.isolation.errors import FieldError

T = TypeVar("T")

_NO_TRANSACTIONS = (
    "this MongoDB server is a standalone, which has no transactions, and a write needs one to commit with "
    "its key; run it as a replica set (one node will do: mongod --replSet rs0, then rs.initiate())"
)
_ABSENT: Any = object()
# $inc keeps 15 digits of a double when it adds a decimal to it.
_WHOLE_DOUBLES = 10**15


class MongoBackend:
    def __init__(self, database: Any, session: Any) -> None:
        if not isinstance(database, Database | AsyncDatabase):
            raise UsageError(f"pass a PyMongo database, such as client.shop, not a {type(database).__name__}")
        self.is_async = isinstance(database, AsyncDatabase)
        self._database: Any = database
        self._given_session = session

    @property
    def _session(self) -> Any:
        # PyMongo has no public way to ask which session is bound.
        return self._given_session or self._database.client._get_bound_session()

    async def call(self, collection: str, method: str, *args: Any, **kwargs: Any) -> Any:
        # A secondary may be behind, and would turn every save into a conflict.
        primary = self._database.get_collection(collection, read_preference=ReadPreference.PRIMARY)
        result = getattr(primary, method)(*args, session=self._session, **kwargs)
        if method == "find":
            result = result.to_list()
        return await result if self.is_async else result

    async def atomically(self, body: Callable[[], Awaitable[T]], *, one_write: bool = False) -> T:
        if one_write:
            return await body()
        client, session = self._database.client, self._session
        async with AsyncExitStack() as stack:
            bound = (session or client.start_session()).bind(end_session=session is None)
            # Bound, so that the application's own calls join the transaction without naming it.
            session = await stack.enter_async_context(bound) if self.is_async else stack.enter_context(bound)
            return await (body() if session.in_transaction else self._transact(session, body))

    async def _is_standalone(self) -> bool:
        client = self._database.client
        if not client.topology_description.has_known_servers:
            reply = self._database.command("ping")
            if self.is_async:
                await reply
        return any(
            known.server_type_name == "Standalone" for known in client.topology_description.known_servers
        )

    async def _transact(self, session: Any, body: Callable[[], Any]) -> Any:
        if await self._is_standalone():
            raise UsageError(_NO_TRANSACTIONS)
        # Anything less than a majority can be rolled back after the saga has gone on.
        options = {"write_concern": WriteConcern("majority"), "read_preference": ReadPreference.PRIMARY}
        if self.is_async:
            return await session.with_transaction(lambda _: body(), **options)
        return session.with_transaction(lambda _: run_sync(body()), **options)

    def check_still_open(self, what: str) -> None:
        if not self._session.in_transaction:
            raise UsageError(f"{what} ended the transaction; commit or abort in its caller")

    async def claim(self, page: str, born: float | None) -> tuple[str, str]:
        # Only a write that changes the document makes other transactions conflict with this one.
        found = await self.call(
            LEDGER, "find_one_and_update", {"_id": page}, {"$inc": {"claims": 1}}, upsert=True
        )
        if found and found.get("page"):
            return found["page"], ""
        horizon = None if born is None else await self.call(LEDGER, "find_one", {"_id": HORIZON_ID})
        return "", horizon["page"] if horizon else ""

    async def write(self, page: str, text: str) -> None:
        await self.call(LEDGER, "update_one", {"_id": page}, {"$set": {"page": text}})

    async def prepare(self) -> None:
        await self.raise_horizon("")

    async def raise_horizon(self, horizon: str) -> None:
        await self.call(LEDGER, "update_one", {"_id": HORIZON_ID}, {"$max": {"page": horizon}}, upsert=True)

    async def delete_pages(self, before: str, limit: int) -> int:
        # Outside a transaction the server yields to other writers by itself, so there is no need for batches.
        result = await self.call(LEDGER, "delete_many", {"_id": {"$gt": FIRST_PAGE, "$lt": before}})
        return int(result.deleted_count)

    def table(self, table: Any, key: str | None, version: str | None) -> MongoTable:
        return MongoTable(self, table, "_id" if key is None else key, "__v" if version is None else version)


def _converted(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {name: _converted(item, kind, convert) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_converted(item, kind, convert) for item in value]
    return convert(value) if isinstance(value, kind) else value


def _decimal128(value: Decimal) -> Decimal128:
    try:
        return Decimal128(value)
    except decimal.DecimalException:
        raise FieldError(f"MongoDB cannot hold {value} exactly: its decimals have 34 digits") from None


def _to_bson(value: Any) -> Any:
    return _converted(value, Decimal, _decimal128)


def _from_bson(document: Any) -> Any:
    return _converted(document, Decimal128, Decimal128.to_decimal)


def _lookup(row: Row, path: str) -> Any:
    value: Any = row
    for part in path.split("."):
        if not part or part.startswith("$"):
            raise FieldError(f"{path!r} is not a field name or a dotted path")
        if value is not _ABSENT and not isinstance(value, dict):
            raise FieldError(f"{path!r} goes through a {type(value).__name__}, and not a document")
        value = _ABSENT if value is _ABSENT else value.get(part, _ABSENT)
    return value


def _holds(value: Any) -> Row:
    # $eq, so that a value that came from a request is never taken for an operator.
    return {"$exists": False} if value is _ABSENT else {"$eq": value}


class MongoTable:
    def __init__(self, backend: MongoBackend, name: str, key: str, version: str) -> None:
        self._backend = backend
        self.name = validate.name("the collection's name", name)
        self.key = validate.name("key", key)
        self.version = validate.name("version", version)
        for field in (key, version):
            if "." in field or field.startswith("$"):
                raise FieldError(f"{field!r} is not the name of a top-level field")

    async def read(self, id: Any, *, lock: bool) -> Row | None:
        query = _to_bson({self.key: _holds(id)})
        if self.key == "_id":
            return _from_bson(await self._backend.call(self.name, "find_one", query))  # type: ignore[no-any-return]
        found = await self._backend.call(self.name, "find", query, limit=2)
        if len(found) > 1:
            raise FieldError(
                f"{self.name} has several documents whose {self.key} is {id!r}; key= must be unique"
            )
        return _from_bson(found[0]) if found else None

    def field(self, row: Row, field: str) -> Any:
        value = _lookup(row, field)
        return None if value is _ABSENT else value

    def number(self, value: Any) -> Number | None:
        # JavaScript clients store large whole numbers as doubles.
        if isinstance(value, float):
            return int(value) if value.is_integer() and abs(value) < _WHOLE_DOUBLES else None
        if isinstance(value, int):
            return None if isinstance(value, bool) else int(value)
        return value if isinstance(value, Decimal) else None

    async def _update(self, row: Row, conditions: Row, update: dict[str, Row]) -> Row | None:
        # $inc refuses a null.
        operator = "$set" if row.get(self.version, 0) is None else "$inc"
        update.setdefault(operator, {})[self.version] = 1
        written = await self._backend.call(
            self.name,
            "find_one_and_update",
            _to_bson({"_id": _holds(row["_id"]), **conditions}),
            _to_bson({operator: fields for operator, fields in update.items() if fields}),
            return_document=ReturnDocument.AFTER,
        )
        return _from_bson(written)  # type: ignore[no-any-return]

    async def increment(self, row: Row, field: str, amount: Number, floor: Number | None) -> Number | None:
        stored = self.field(row, field)
        total = exact.plus(self.number(stored) or 0, amount)
        if isinstance(total, Decimal):
            _decimal128(total)
        elif max(abs(total), abs(int(amount))) >= (_WHOLE_DOUBLES if isinstance(stored, float) else 2**63):
            raise FieldError(f"{field} of {self.name} cannot hold {total} exactly; keep it as a Decimal128")
        # The condition also keeps $inc from making a field that has just been removed.
        condition = {"$exists": True} if floor is None else {"$gte": exact.plus(floor, exact.negated(amount))}
        written = await self._update(row, {field: condition}, {"$inc": {field: amount}})
        return None if written is None else self.number(self.field(written, field))

    async def write(self, row: Row, changes: Row, removed: list[str], *, versioned: bool) -> Row | None:
        fields = [*changes, *removed]
        if versioned and (dotted := [field for field in fields if "." in field]):
            raise FieldError(f"save takes whole fields, and {dotted[0]!r} is a path; change the nested dict")
        guarded = [*fields, self.version] if versioned else fields
        conditions = {field: _holds(_lookup(row, field)) for field in guarded}
        return await self._update(
            row, conditions, {"$set": dict(changes), "$unset": dict.fromkeys(removed, "")}
        )
