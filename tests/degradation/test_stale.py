import asyncio
import gc
import threading
import weakref
from collections import OrderedDict, namedtuple
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import django.db.models
import flask
import httpx
import pydantic
import pytest
import requests
from asgiref.local import Local

from stormsail import CircuitOpenError, Dependency, PerKey, RefusedError, SettingError, UsageError
from stormsail.degradation import Stale, reporting, stale
from stormsail.integrations.http import guard_client
from tests.connections.clients import django_settings


@pytest.fixture
def menus():
    return Dependency("menus")


def echo(menus, **options):
    return menus.guard(lambda value=None: repr(value), fallback=Stale(60, **options))


def test_serves_the_last_answer_with_its_age_until_max_age(menus, clock):
    answers = iter(["old", "new"])
    get = menus.guard(lambda: next(answers), fallback=Stale(max_age=timedelta(minutes=1)))
    with reporting() as fresh:
        assert [get(), get()] == ["old", "new"]
    menus.force_open()
    clock.advance(59)
    with reporting() as report:
        assert get() == "new"
    assert not fresh
    assert report.stale == {"menus": pytest.approx(59)}
    clock.advance(2)
    with pytest.raises(CircuitOpenError):
        get()


@dataclass(frozen=True)
class Query:
    text: str
    tenant: str = field(compare=False)


class Filter(pydantic.BaseModel):
    tags: list[str]


class Label(str):
    pass


def distinct_values():
    noon = datetime(2030, 1, 1, 12, tzinfo=UTC)
    return [
        *(1, True, 1.0, "1", b"1", Label("1"), Label("2"), Decimal(1), Decimal("1.0"), 0.0, -0.0, None),
        *((1,), [1], {1}, (True,), {"a": 1}, {"a": True}, OrderedDict(a=1), OrderedDict(a=2), Point(1)),
        *(noon, noon.astimezone(timezone(timedelta(hours=1))), noon.astimezone(ZoneInfo("Asia/Tokyo"))),
        *(Query("q", "a"), Query("q", "b"), Filter(tags=["a"]), Filter(tags=["b"]), UUID(int=1), UUID(int=2)),
        *(bytearray(b"1"), float("nan"), len, Query, str.upper),
    ]


Point = namedtuple("Point", "x")


def test_arguments_that_python_calls_equal_keep_their_own_answers(menus):
    numbers = iter(range(100))
    get = menus.guard(lambda value: next(numbers), fallback=Stale(60))
    fresh = [get(value) for value in distinct_values()]
    menus.force_open()
    assert [get(value) for value in distinct_values()] == fresh


def test_positional_keyword_and_default_arguments_are_one_question(menus):
    get = menus.guard(lambda name, lang="en": (name, lang), fallback=Stale(60))
    get("a")
    menus.force_open()
    assert get("a", "en") == get(lang="en", name="a") == ("a", "en")
    with pytest.raises(CircuitOpenError):
        get("a", "fr")


def test_an_argument_changed_afterwards_is_another_question(menus):
    get, params = echo(menus), {"tenant": "a"}
    get(params)
    params["tenant"] = "b"
    menus.force_open()
    assert get({"tenant": "a"}) == "{'tenant': 'a'}"
    with pytest.raises(CircuitOpenError):
        get(params)


def test_a_function_that_consumes_its_argument_leaks_nothing(menus):
    @menus.guard(fallback=Stale(60))
    def get(params):
        tenant = params.pop("tenant")
        if down:
            raise ConnectionError
        return tenant

    down = False
    get({"tenant": "a"})
    down = True
    with pytest.raises(ConnectionError):
        get({"tenant": "b"})
    assert get({"tenant": "a"}) == "a"


@pytest.mark.parametrize("local_class", [False, True])
def test_callers_cannot_change_the_kept_answer(menus, local_class):
    class Local(dict):
        pass

    get = menus.guard(lambda: (Local if local_class else dict)(items=["soup"]), fallback=Stale(60))
    get()["items"].append("fresh caller's")
    menus.force_open()
    get()["items"].append("stale caller's")
    assert get() == {"items": ["soup"]}


@pytest.mark.parametrize("decorate", [lambda cls: cls, dataclass])
def test_each_instance_and_each_tenant_that_it_acts_for_has_its_own_answers(menus, decorate):
    @decorate
    class Client:
        @menus.guard(fallback=Stale(60))
        def get(self):
            self.calls += 1
            return self.secret

    first, second = Client(), Client()
    vars(first).update(secret="first", tenant_id="a", calls=0)
    vars(second).update(secret="second", tenant_id="a", calls=0)
    first.get()
    menus.force_open()
    assert first.get() == "first"
    with pytest.raises(CircuitOpenError):
        second.get()
    first.tenant_id = "b"
    with pytest.raises(CircuitOpenError):
        first.get()


def test_an_object_is_not_kept_alive_and_its_successor_inherits_nothing(menus):
    class Session:
        pass

    get, session = echo(menus), Session()
    get(session)
    gone = weakref.ref(session)
    del session
    gc.collect()
    assert gone() is None
    menus.force_open()
    for successor in [Session() for _ in range(100)]:
        with pytest.raises(CircuitOpenError):
            get(successor)


shop, request_id, started = ContextVar("shop"), ContextVar("request_id"), ContextVar("started")


def within(values, function):
    def run():
        for variable, value in values.items():
            variable.set(value)
        return function()

    return copy_context().run(run)


def test_context_variables_keep_tenants_apart_but_a_request_id_does_not(menus, caplog):
    get = menus.guard(lambda: shop.get(), fallback=Stale(60))
    within({shop: "a", request_id: 1}, get)
    menus.force_open()
    assert within({shop: "a", request_id: 2}, get) == "a"
    with pytest.raises(CircuitOpenError):
        within({shop: "b", request_id: 3}, get)
    assert "context variable shop differs" in caplog.text


def test_scope_replaces_the_context_and_key_the_arguments(menus):
    fallback = Stale(60, scope=shop.get, key=lambda session, name: name)
    get = menus.guard(lambda session, name: (shop.get(), name), fallback=fallback)
    within({shop: "a", started: 1}, lambda: get(object(), "x"))
    menus.force_open()
    assert within({shop: "a", started: 2}, lambda: get(object(), "x")) == ("a", "x")
    for context in ({shop: "b"}, {}):
        with pytest.raises(CircuitOpenError):
            within(context, lambda: get(object(), "x"))


def test_a_function_that_reads_request_globals_must_name_its_scope(menus):
    local = threading.local()

    def helper():
        return local.tenant

    def from_another_package():
        return local.tenant

    class Client:
        def get(self):
            return flask.session["tenant"]

    from_another_package.__module__, client = "tenants.middleware", Client()
    for function, name in [
        (lambda: flask.request.host, "request"),
        (lambda: helper(), "local"),
        (lambda: from_another_package(), "local"),
        (lambda: client.get(), "session"),
        (lambda: django.db.connection.schema_name, "connection"),
    ]:
        with pytest.raises(UsageError, match=f"uses `{name}`.*scope="):
            menus.guard(function, fallback=Stale(60))
        menus.guard(function, fallback=Stale(60, scope=helper))


def test_the_usual_clients_need_no_scope(menus):
    session = requests.Session()
    for function in (lambda: requests.get(""), lambda: httpx.get(""), lambda: session.get("")):
        assert menus.guard(function, fallback=Stale(60)).__wrapped__ is function


def test_a_thread_local_in_a_later_helper_or_another_method_shares_no_answer(menus, caplog):
    local = threading.local()
    get = menus.guard(lambda: written_below(), fallback=Stale(60))

    def written_below():
        return local.tenant

    class Client:
        @menus.guard(fallback=Stale(60))
        def get(self):
            return self.headers

        @property
        def headers(self):
            return local.tenant

    local.tenant, calls = "a", [get, Client().get]
    assert [call() for call in calls] == ["a", "a"]
    menus.force_open()
    local.tenant = "b"
    for call in calls:
        with pytest.raises(CircuitOpenError):
            call()
    assert caplog.text.count("uses `local`") == 2


APPLICATION = """
import types

class Client:
    def headers(self):
        return {"X-Tenant": self.tenant}

class Config: ...

state, client, request, other_module = {}, None, types.SimpleNamespace(), types.ModuleType("other")

def helper():
    return current_tenant
"""


@pytest.mark.parametrize(
    ("write", "read"),
    [
        ("TENANT_ID = {!r}", "TENANT_ID"),
        ("current_tenant = {!r}", "helper()"),
        ("other_module.org = {!r}", "other_module.org"),
        ("state['tenant'] = {!r}", "state['tenant']"),
        ("state['tenant'] = {!r}", "state.get('tenant')"),
        ("Config.account = {!r}", "Config.account"),
        ("request.user = {!r}", "request.user"),
        ("client = client or Client(); client.tenant = {!r}", "client.headers()['X-Tenant']"),
    ],
)
def test_a_tenant_in_a_plain_global_has_its_own_answers(menus, caplog, write, read):
    module = {"__name__": __name__}
    exec(APPLICATION, module)
    get = menus.guard(eval(f"lambda: {read}", module), fallback=Stale(60))

    def request(tenant):
        exec(write.format(tenant), module)
        return get()

    assert [request("a"), request("b")] == ["a", "b"]
    menus.force_open()
    assert [request("a"), request("b")] == ["a", "b"]
    with pytest.raises(CircuitOpenError):
        request("c")
    assert "global or context variable" in caplog.text


def test_globals_that_are_not_the_caller_may_change(menus):
    users, calls_by_user, user_service = {}, {}, {"calls": 0}

    @menus.guard(fallback=Stale(60))
    def get(user):
        user_service["calls"] += 1
        if flask.has_app_context():
            return flask.g.user
        users[user] = calls_by_user[user] = user_service["calls"]
        return {"user": user}

    get("a")
    menus.force_open()
    assert get("a") == {"user": "a"}


def test_flasks_g_keeps_tenants_apart_wherever_it_is_read(menus):
    app, hooks = flask.Flask(__name__), [lambda: flask.g.shop]
    get = menus.guard(lambda: hooks[0](), fallback=Stale(60))

    def request(shop, number):
        with app.test_request_context():
            flask.g.shop, flask.g.request_id = shop, number
            return get()

    request("a", 1)
    menus.force_open()
    assert request("a", 2) == "a"
    with pytest.raises(CircuitOpenError):
        request("b", 3)


@pytest.mark.parametrize("name", ["request_identity", "REQUEST_IDENTITY"])
def test_an_identity_is_not_taken_for_a_request_id(menus, name):
    identity = ContextVar(name)
    get = menus.guard(lambda: identity.get(), fallback=Stale(60))
    within({identity: "a"}, get)
    menus.force_open()
    with pytest.raises(CircuitOpenError):
        within({identity: "b"}, get)


def test_a_django_row_matches_its_next_copy_as_an_argument_or_as_the_tenant(menus):
    with django_settings():
        meta = type("Meta", (), {"app_label": "stale_answers"})
        model = type("Shop", (django.db.models.Model,), {"__module__": __name__, "Meta": meta})
        local = Local()
        get = menus.guard(lambda row: (row.pk, local.shop.pk), fallback=Stale(60))

        def request(argument, tenant):
            local.shop = model(pk=tenant)
            return get(model(pk=argument))

        copy_context().run(request, 1, 2)
        menus.force_open()
        assert copy_context().run(request, 1, 2) == (1, 2)
        for others in ((3, 2), (1, 3)):
            with pytest.raises(CircuitOpenError):
                copy_context().run(request, *others)


def test_what_is_new_for_each_request_is_logged_before_any_outage(menus, caplog):
    class Session:
        pass

    by_argument, by_context, sound = echo(menus), echo(menus), echo(menus)
    for number in range(60):
        by_argument(Session())
        within({started: number}, by_context)
        within({shop: number // 2}, sound)
    first, second = caplog.messages
    assert "another Session" in first and "key=" in first
    assert "context variable started" in second and "scope=" in second


def test_what_a_failed_request_returned_is_not_a_good_answer(menus):
    replies = [httpx.Response(200, text="soup"), httpx.Response(503, text="down")]
    with guard_client(httpx.Client(transport=httpx.MockTransport(lambda _: replies.pop(0))), menus) as client:
        get = menus.guard(lambda: client.get("http://localhost/menu").text, fallback=Stale(60))
        get()
        get()
        menus.force_open()
        assert get() == "soup"


def test_functions_and_per_key_dependencies_share_no_answers():
    tenants, fallback, current = PerKey("tenants"), Stale(60), ["a"]
    guard = tenants.guard(key=lambda: current[0], fallback=fallback)
    get, other = guard(lambda: current[0]), guard(lambda: "other")
    get()
    tenants["a"].force_open()
    tenants["b"].force_open()
    with reporting() as report:
        assert get() == "a"
    assert list(report.stale) == ["tenants"]
    with pytest.raises(CircuitOpenError):
        other()
    current[0] = "b"
    with pytest.raises(CircuitOpenError):
        get()


def test_a_refusal_is_raised_and_ends_the_old_answer(menus):
    errors = [None, RefusedError("access revoked"), ConnectionError()]

    @menus.guard(fallback=Stale(60))
    def get():
        if error := errors.pop(0):
            raise error

    get()
    with pytest.raises(RefusedError):
        get()
    with pytest.raises(ConnectionError):
        get()


@pytest.mark.parametrize("limit", [{"max_entries": 2}, {"max_bytes": 2500}])
def test_the_oldest_answers_go_first(menus, limit):
    get = echo(menus, **limit)
    for letter in "abac":
        get(letter * 1000)
    menus.force_open()
    assert get("a" * 1000) and get("c" * 1000)
    with pytest.raises(CircuitOpenError):
        get("b" * 1000)


def test_an_answer_built_on_a_stale_one_is_not_kept_as_fresh(menus, clock):
    pages, inner = Dependency("pages", timeout=5), echo(menus)
    outer = pages.guard(lambda: inner(), fallback=Stale(60))
    outer()
    menus.force_open()
    clock.advance(50)
    outer()
    pages.force_open()
    clock.advance(50)
    with pytest.raises(CircuitOpenError):
        outer()


async def test_a_slow_old_answer_does_not_replace_a_newer_one(menus, clock):
    replies = [asyncio.Future(), asyncio.Future()]
    waiting = iter(replies)

    @menus.guard(fallback=Stale(60))
    async def get():
        return await next(waiting)

    slow = asyncio.create_task(get())
    await asyncio.sleep(0)
    clock.advance(1)
    replies[1].set_result("new")
    await get()
    replies[0].set_result("old")
    await slow
    menus.force_open()
    assert await get() == "new"


@pytest.mark.parametrize("refused", [False, True])
def test_an_answer_on_its_way_does_not_outlive_a_refusal_or_a_clearing(menus, refused):
    fallback = Stale(60, key=lambda work: None)
    get = menus.guard(lambda work: work(), fallback=fallback)

    def refuse():
        raise RefusedError("access revoked")

    def overtaken():
        with suppress(RefusedError):
            get(refuse) if refused else fallback.clear()
        return "old"

    assert get(overtaken) == "old"
    with pytest.raises(ZeroDivisionError):
        get(lambda: 1 / 0)
    assert [get(lambda: "new"), get(lambda: 1 / 0)] == ["new", "new"]


def test_what_cannot_be_keyed_or_copied_harms_no_call_and_is_logged_once(menus, caplog):
    cycle = []
    cycle.append(cycle)
    get, lock = echo(menus), menus.guard(lambda: threading.Lock(), fallback=Stale(60))
    calls = [lambda: get(iter([1])), lambda: get(cycle), lambda: get([0] * 20_000), lock, lock]
    assert all(call() for call in calls)
    assert len(caplog.records) == 2
    menus.force_open()
    for call in calls:
        with pytest.raises(CircuitOpenError):
            call()


@pytest.mark.parametrize("forget", [Stale.clear, lambda _: stale.reset()])
def test_answers_can_be_forgotten(menus, forget):
    fallback = Stale(60)
    get = menus.guard(lambda: 1, fallback=fallback)
    get()
    forget(fallback)
    menus.force_open()
    with pytest.raises(CircuitOpenError):
        get()


def test_misuse_is_named(menus):
    with pytest.raises(SettingError, match="max_age"):
        Stale("1h")
    with pytest.raises(SettingError, match=r"scope.*tenant\.get"):
        Stale(60, scope=shop)
    with pytest.raises(UsageError, match="generator"):
        menus.guard(lambda: (yield), fallback=Stale(60))
