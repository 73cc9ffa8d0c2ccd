import asyncio
from decimal import Decimal

import pymongo
import pytest
from bson import ObjectId

from stormsail.errors import ConflictError, UsageError
from stormsail.isolation import BelowFloorError, FieldError, RecordNotFoundError, keyed, records
from tests.isolation.service import Step, add
from tests.servers import or_skip, run_mongo


@pytest.fixture
def kind():
    return "mongodb/pymongo-async"


async def test_many_steps_on_one_document_have_their_conflicts_retried(place, client):
    async def charge():
        with Step().attempt():
            await add(client.raw, "ada", Decimal("-0.10"), 0)

    await asyncio.gather(*(charge() for _ in range(40)))
    assert (place.balance(), place.value("__v")) == (96, 40)


async def test_the_floor_holds_with_no_transaction(place, client):
    outcomes = await asyncio.gather(
        *(add(client.raw, "ada", -30, 0) for _ in range(8)), return_exceptions=True
    )
    assert sum(isinstance(outcome, BelowFloorError) for outcome in outcomes) == 5
    assert place.balance() == 10


def test_a_standalone_server_refuses_only_what_needs_a_transaction():
    with or_skip(run_mongo(standalone=True)) as server, pymongo.MongoClient(server.url) as client:
        client.shop.users.insert_one({"_id": "ada", "balance": 5})
        users = records(client.shop, "users")
        with keyed("k"), pytest.raises(UsageError, match="replica set"):
            users.add("ada", "balance", 1)
        assert client.shop.stormsail_once.count_documents({}) == 0
        assert users.add("ada", "balance", 1) == 6


@pytest.mark.parametrize("bound", [False, True])
def test_writes_join_the_callers_transaction(filled, bound):
    db = filled.direct
    with db.client.start_session() as session, keyed("k"):
        session.start_transaction()
        if bound:
            with session.bind(end_session=False):
                assert add(db, "ada", -10) == 90
        else:
            assert records(db, "users", session=session).add("ada", "balance", -10) == 90
        session.abort_transaction()
        assert filled.balance() == 100
        add(db, "ada", -10)
    assert filled.balance() == 90


def test_the_version_works_as_mongoose_expects(filled):
    users, collection = records(filled.direct, "users"), filled.direct.users

    def save_as_mongoose(version):
        return collection.update_one({"_id": "ada", "__v": version}, {"$inc": {"__v": 1}}).matched_count

    users.add("ada", "points", 1)
    assert not save_as_mongoose(0)
    ada = users.get("ada")
    assert save_as_mongoose(1)
    with pytest.raises(ConflictError):
        users.save(ada)


def test_nested_fields_and_documents_with_no_version(filled):
    id = filled.direct.carts.insert_one({"totals": {"cents": 3e9}, "old": 1}).inserted_id
    carts = records(filled.direct, "carts")

    def change(cart):
        del cart["old"]
        cart["totals"]["tax"] = Decimal("0.10")

    carts.update(id, change)
    assert carts.add(id, "totals.cents", 1) == 3_000_000_001
    assert carts.get(id) == {"_id": id, "totals": {"cents": 3_000_000_001, "tax": Decimal("0.10")}, "__v": 2}
    with pytest.raises(RecordNotFoundError, match="the str"):
        carts.get(str(ObjectId(id)))


def test_input_is_never_taken_for_an_operator_or_rounded(filled):
    users = records(filled.direct, "users")
    with pytest.raises(RecordNotFoundError):
        users.add({"$ne": None}, "balance", 1)
    with pytest.raises(FieldError, match="not a field name"):
        users.transition("ada", "$where", None, "x")
    with pytest.raises(FieldError, match="34 digits"):
        users.add("ada", "balance", Decimal("1e-33"))
    with pytest.raises(FieldError, match="exactly"):
        users.add("ada", "points", 2**63 - 1)
    with pytest.raises(UsageError, match="PyMongo database"):
        records(filled.direct.users, "users")
    assert filled.value("__v") == 0
