import uuid
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

import psycopg
import pytest
import sqlalchemy
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from sqlalchemy.orm.exc import StaleDataError

from stormsail.connections import adapt
from stormsail.errors import RefusedError
from stormsail.isolation import FieldError, keyed, once, prune, records
from tests.connections.clients import SQL, settled
from tests.isolation.service import Step, add

BOTH = ["sqlite/sqlite3", "postgresql/psycopg"]


@pytest.mark.parametrize("kind", [kind for kind in SQL if "autocommit" not in kind])
async def test_the_key_rolls_back_with_the_callers_transaction(place, client):
    async def failing(db):
        await settled(add(db, "ada", -10))
        raise KeyError

    step = Step()
    with step.attempt(), pytest.raises(KeyError):
        await client.run(failing)
    assert place.balance() == 100
    with step.attempt():
        await client.run(add, "ada", -10)
    assert place.balance() == 90


@pytest.mark.parametrize("kind", SQL)
async def test_identifiers_are_quoted(place, client):
    table, field = 'order"; DROP TABLE users; --', "100% :of `it`'s %s"
    quoted = '"' + table.replace('"', '""') + '"'
    place.direct.execute(f'CREATE TABLE {quoted} ("select" integer PRIMARY KEY, "{field}" integer)')
    place.direct.execute(f"INSERT INTO {quoted} VALUES (1, 2)")
    assert await client.run(lambda db: records(db, table, key="select").add(1, field, 3)) == 5
    assert place.balance() == 100


@pytest.mark.parametrize(
    ("kind", "column", "fits", "too_fine"),
    [
        ("sqlite/sqlite3", "INTEGER", "3", "0.5"),
        ("sqlite/sqlite3", "INTEGER", "3", str(2**63)),
        ("sqlite/sqlite3", "DECIMAL(10, 2)", "0.10", "0.005"),
        ("sqlite/sqlite3", "NUMERIC", "0.1", "1234567890123456.01"),
        ("sqlite/sqlite3", "REAL", "0.1", "1e-20"),
        ("sqlite/sqlite3", "REAL", "0.1", str(2**60 + 1)),
        ("postgresql/psycopg", "integer", "3", "0.5"),
        ("postgresql/psycopg", "numeric(10, 2)", "0.10", "0.005"),
    ],
)
async def test_a_column_holds_the_exact_sum_or_refuses_it(place, client, column, fits, too_fine):
    place.direct.execute(f"CREATE TABLE tills (id integer PRIMARY KEY, cash {column})")
    place.direct.execute("INSERT INTO tills VALUES (1, 0)")

    def work(db):
        tills = records(db, "tills")
        for _ in range(30):
            tills.add(1, "cash", Decimal(fits))
        with pytest.raises(FieldError, match="exactly"):
            tills.add(1, "cash", Decimal(too_fine))

    await client.run(work)
    assert Decimal(str(place.direct.execute("SELECT cash FROM tills").fetchone()[0])) == Decimal(fits) * 30


@pytest.mark.parametrize("kind", BOTH)
async def test_a_float_that_has_drifted_and_a_key_that_is_not_unique_are_refused(place, client):
    place.direct.execute("CREATE TABLE tills (id integer, cash double precision)")
    place.direct.execute("INSERT INTO tills VALUES (1, 0.30000000000000004), (2, 0), (2, 0)")
    with pytest.raises(FieldError, match="not an exact number"):
        await client.run(lambda db: records(db, "tills").add(1, "cash", 1))
    with pytest.raises(FieldError, match="must be unique"):
        await client.run(lambda db: records(db, "tills").add(2, "cash", 1))


@pytest.mark.parametrize("kind", ["postgresql/psycopg"])
async def test_save_sees_changes_inside_json_and_arrays(place, client):
    place.direct.execute("CREATE TABLE carts (id integer, meta jsonb, items jsonb, tags text[], odd float)")
    place.direct.execute("""INSERT INTO carts VALUES (1, '{"a": 1}', '[1]', '{x}', 'NaN')""")

    def change(cart):
        cart["meta"]["a"] = True
        cart["items"].append(2)
        cart["tags"].append("y")

    await client.run(lambda db: records(db, "public.carts").update(1, change))
    saved = place.direct.execute("SELECT meta::text, items, tags FROM carts").fetchone()
    assert saved == ('{"a": true}', [1, 2], ["x", "y"])


@pytest.mark.parametrize("kind", ["postgresql/psycopg"])
async def test_an_old_snapshot_does_not_take_a_pruned_key_for_new(place, client, clock):
    step = Step()
    with step.attempt():
        await client.run(add, "ada", -10)
    clock.advance(timedelta(days=2))

    async def late_duplicate(db):
        await adapt(db).execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        await adapt(db).execute("SELECT 1")
        assert prune(place.direct, older_than=timedelta(days=1)) == 1
        add(db, "ada", -10)

    with step.attempt(), pytest.raises(psycopg.errors.SerializationFailure):
        await client.run(late_duplicate)
    assert place.balance() == 90


@pytest.mark.parametrize("kind", BOTH)
async def test_an_undo_finds_its_add_however_the_id_is_spelt(place, client):
    id_type = "uuid" if place.database == "postgresql" else "CHAR(32)"
    place.direct.execute(f"CREATE TABLE tills (id {id_type} PRIMARY KEY, cash integer)")
    step, id = Step(), uuid.UUID(int=0xABC)
    place.direct.execute(f"INSERT INTO tills VALUES ('{id.hex}', 0)")
    with step.attempt():
        assert await client.run(lambda db: records(db, "tills").add(id, "cash", 5)) == 5
    with step.undo():
        assert await client.run(lambda db: records(db, "tills").add(id.hex, "cash", -5)) == 0


class Base(DeclarativeBase):
    pass


class Wallet(Base):
    __tablename__ = "wallets"
    owner: Mapped[uuid.UUID] = mapped_column(primary_key=True)
    cents: Mapped[int]
    revision: Mapped[int] = mapped_column()
    __mapper_args__ = {"version_id_col": revision}  # noqa: RUF012


@pytest.mark.parametrize("kind", ["sqlite/sqlalchemy-autocommit", "postgresql/sqlalchemy-session"])
async def test_sqlalchemy_models_share_the_version_and_the_rollback(client):
    @once
    def refuse(session):
        session.add(Wallet(owner=uuid.uuid4(), cents=0))
        raise RefusedError

    def work(session):
        Base.metadata.create_all(session.connection())
        wallet = Wallet(owner=uuid.uuid4(), cents=5)
        session.add(wallet)
        with keyed("k"), suppress(RefusedError):
            refuse(session)
        assert session.scalars(sqlalchemy.select(Wallet)).all() == [wallet]
        assert records(session, Wallet).add(wallet.owner, "cents", 2) == 7
        wallet.cents = 0
        session.flush()

    with pytest.raises(StaleDataError):
        await client.run(work)


@pytest.mark.parametrize("kind", ["sqlite/django", "postgresql/django"])
async def test_django_models_keep_exact_money(client):
    from django.apps.registry import Apps
    from django.db import connection, models

    def work(_):
        class Account(models.Model):
            number = models.UUIDField(primary_key=True, default=uuid.uuid4)
            balance = models.DecimalField(max_digits=12, decimal_places=2)

            class Meta:
                app_label = "bank"
                apps = Apps()

        with connection.cursor() as cursor:
            cursor.execute(connection.schema_editor().table_sql(Account)[0])
        account, accounts = Account.objects.create(balance=Decimal("0.10")), records(connection, Account)
        for _ in range(2):
            with keyed("k"):
                assert accounts.add(account.pk, "balance", Decimal("0.20")) == Decimal("0.30")
        with pytest.raises(FieldError, match="exactly"):
            accounts.add(account.pk, "balance", Decimal("0.005"))
        accounts.update(account.pk, lambda row: {"balance": row["balance"] * 3})
        return list(Account.objects.values_list("balance", flat=True))

    assert await client.run(work) == [Decimal("0.90")]
