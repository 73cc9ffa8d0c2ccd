"""A service's refusal speaks for one copy of one request, so the step's undo must still be sent."""

import sqlite3
from contextlib import closing
from contextvars import Context

import pytest

from stormsail import Engine, NotSentError, saga, step
from stormsail.isolation import AlreadyUndoneError, BelowFloorError, records, serving, step_headers


class Payments:
    def __init__(self, db):
        db.execute("CREATE TABLE users (id TEXT PRIMARY KEY, balance INTEGER)")
        db.execute("INSERT INTO users VALUES ('ada', 100), ('bob', 0)")
        self.users = records(db, "users")
        self.requests = []

    def charge(self, headers, user):
        def handle():
            with serving(headers):
                self.users.add(user, "balance", -30, floor=0)

        self.requests.append(headers)
        Context().run(handle)  # As in another process.

    def balance(self, user):
        return self.users.get(user)["balance"]


@pytest.fixture
def payments():
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        yield Payments(db)


async def charge_all(payments, users, nested=False):
    @step
    async def charge() -> None:
        for user in users:
            payments.charge(step_headers(), user)

    @charge.undo
    async def refund(result: None) -> None:
        for user in users:
            payments.charge(step_headers(), user)

    @step
    async def check_out() -> None:
        await charge()

    @check_out.undo
    async def take_back(result: None) -> None:
        await refund(None)

    @saga
    async def buy() -> None:
        await (check_out() if nested else charge())

    async with Engine("sqlite:///:memory:", sagas=[buy]) as engine:
        await engine.run(buy())


@pytest.mark.parametrize("nested", [False, True])
async def test_a_late_copy_of_a_refused_request_has_no_effect(payments, nested):
    with pytest.raises(BelowFloorError):
        await charge_all(payments, ["bob"], nested)
    payments.users.add("bob", "balance", 50)
    with pytest.raises(AlreadyUndoneError):
        payments.charge(payments.requests[0], "bob")
    assert payments.balance("bob") == 50


async def test_a_request_is_undone_when_a_later_one_of_its_step_is_refused(payments):
    with pytest.raises(BelowFloorError):
        await charge_all(payments, ["ada", "bob"])
    assert (payments.balance("ada"), payments.balance("bob")) == (100, 0)


async def test_a_request_that_was_not_sent_needs_no_undo(payments):
    def unreachable(headers, user):
        payments.requests.append(headers)
        raise NotSentError

    payments.charge = unreachable
    with pytest.raises(NotSentError):
        await charge_all(payments, ["ada"])
    assert len(payments.requests) == 1
