"""Races, each with a twin that is `fixed`. Each function gives a scenario function."""

import asyncio
import time

from stormsail import RefusedError, blocking, lock, pivot, receive, saga, sleep, spawn, step, task
from stormsail.testing import Scenario


def scenario_of(state, calls, **options):
    """`state` is a dict that is put back as it is now before each schedule."""
    start = dict(state)

    def scenario():
        state.clear()
        state.update(start)
        made = calls()
        extras = {
            name: value(*made) if name in ("signals", "cancels") else value for name, value in options.items()
        }
        return Scenario(made, **({"observe": lambda: state} | extras))

    return scenario


def like_counter(fixed):
    post = {"likes": 0}

    @step
    async def add_like() -> None:
        seen = post["likes"]
        await asyncio.sleep(0.5)
        post["likes"] = (post["likes"] if fixed else seen) + 1

    @saga
    async def like() -> None:
        await add_like()

    return scenario_of(post, lambda: [like(), like()])


def meter_on_threads(fixed):
    meter = {"used": 0}

    @task
    def record_usage(units: int) -> None:
        seen = meter["used"]
        time.sleep(0.5)
        meter["used"] = (meter["used"] if fixed else seen) + units

    return scenario_of(meter, lambda: [record_usage(1), record_usage(2)])


def last_item_oversold(fixed):
    shelf = {"stock": 1}

    @step
    def check_stock() -> None:
        if shelf["stock"] < 1:
            raise RefusedError("sold out")

    @step
    def take_item() -> None:
        shelf["stock"] -= 1

    @saga
    def buy() -> None:
        if fixed:
            blocking.lock("shelf", wait=30)
        check_stock()
        take_item()

    return scenario_of(shelf, lambda: [buy(), buy()])


def on_call_write_skew(fixed):
    rota = {"ann": True, "bob": True}

    @step
    async def check_cover(doctor: str) -> None:
        if not any(on for other, on in rota.items() if other != doctor):
            raise RefusedError("nobody else is on call")

    @step
    async def sign_off(doctor: str) -> None:
        rota[doctor] = False

    @saga
    async def go_home(doctor: str) -> None:
        await lock("rota" if fixed else f"doctor:{doctor}")
        await check_cover(doctor)
        await sign_off(doctor)

    return scenario_of(rota, lambda: [go_home("ann"), go_home("bob")])


def _wiki(edit_with):
    page = {"text": ""}

    @step
    async def read_page() -> str:
        return page["text"]

    @step
    async def write_page(text: str) -> None:
        page["text"] = text

    @saga
    async def edit(word: str) -> None:
        await write_page(await edit_with(read_page) + word)

    return scenario_of(page, lambda: [edit("a"), edit("b")])


def wiki_read_before_lock(fixed):
    async def read(read_page):
        early = await read_page()
        await lock("page", wait=30)
        return await read_page() if fixed else early

    return _wiki(read)


def wiki_written_under_shared_lock(fixed):
    async def read(read_page):
        await lock("page", shared=True)
        text = await read_page()
        if fixed:  # Two upgrades deadlock, and one of them is undone, which is no anomaly.
            await lock("page", wait=30)
        return text

    return _wiki(read)


def bonus_points_dirty_read(fixed):
    member = {"points": 0, "gifts": 0}

    @step
    async def grant_points() -> None:
        member["points"] += 10

    @grant_points.undo
    async def revoke_points(result: None) -> None:
        member["points"] -= 10

    @step
    async def verify_referral() -> None:
        raise RefusedError("a referral of oneself")

    @saga
    async def refer() -> None:
        if not fixed:
            await grant_points()
        await verify_referral()
        await grant_points()

    @step
    async def spend_points() -> None:
        if member["points"] < 10:
            raise RefusedError("too few points")
        member.update(points=member["points"] - 10, gifts=1)

    @saga
    async def redeem() -> None:
        await spend_points()

    return scenario_of(member, lambda: [refer(), redeem()])


def invoice_non_repeatable_read(fixed):
    shop = {"price": 10, "quoted": None, "billed": None}

    @step
    async def copy_price(to: str) -> None:
        shop[to] = shop["price"]

    @step
    async def set_price() -> None:
        shop["price"] = 12

    @saga
    async def invoice() -> None:
        await lock("price", shared=True, wait=30)
        await copy_price("quoted")
        await copy_price("billed")

    @saga
    async def reprice() -> None:
        if fixed:
            await lock("price", wait=30)
        await set_price()

    return scenario_of(shop, lambda: [invoice(), reprice()])


def quota_undo_restores_old_value(fixed):
    quota = {"free": 10}

    @step
    async def allocate(size: int) -> int:
        quota["free"] -= size
        return quota["free"] + size

    @allocate.undo
    async def release(before: int, size: int) -> None:
        quota["free"] = quota["free"] + size if fixed else before

    @saga
    async def provision(size: int) -> None:
        await allocate(size)
        if size > 4:
            raise RefusedError("no host is that large")

    return scenario_of(quota, lambda: [provision(5), provision(1)])


def branches_share_a_total(fixed):
    cart = {"total": 0}

    @step
    async def add_line(amount: int) -> None:
        seen = cart["total"]
        await asyncio.sleep(0)
        cart["total"] = (cart["total"] if fixed else seen) + amount

    @saga
    async def price_cart() -> None:
        await asyncio.gather(add_line(1), add_line(2))

    return scenario_of(cart, lambda: [price_cart()])


def spawned_indexer_races_editor(fixed):
    site = {"title": "", "indexed": ""}

    @step
    async def set_title(title: str) -> None:
        site["title"] = title

    @task
    async def reindex(title: str) -> None:
        site["indexed"] = site["title"] if fixed else title

    @saga
    async def rename(title: str) -> None:
        await set_title(title)
        await spawn(reindex(title))

    return scenario_of(
        site, lambda: [rename("a"), rename("b")], invariant=lambda state: state["title"] == state["indexed"]
    )


def webhook_races_timeout(fixed):
    ticket = {"held": False, "issued": False}

    @step
    async def hold_ticket() -> None:
        ticket["held"] = True

    if fixed:

        @hold_ticket.undo
        async def free_ticket(result: None) -> None:
            ticket["held"] = False

    @step
    async def issue_ticket() -> None:
        ticket["issued"] = True

    @saga
    async def sell() -> None:
        await hold_ticket()
        await receive("paid", int, timeout=900)
        await issue_ticket()

    return scenario_of(ticket, lambda: [sell()], signals=lambda sale: [(sale, "paid", 20)])


def cancel_after_parcel_left(fixed):
    parcel = {"shipped": False, "billed": False}

    @step
    async def mark(what: str) -> None:
        parcel[what] = True

    @saga
    async def fulfil() -> None:
        await sleep(3 * 24 * 3600)
        if fixed:
            await pivot()
        await mark("shipped")
        await mark("billed")

    return scenario_of(parcel, lambda: [fulfil()], cancels=lambda order: [order])


def approval_awaited_for_ever(fixed):
    @saga
    async def claim_expenses() -> None:
        await receive("approved", timeout=3600 if fixed else None)

    return scenario_of({}, lambda: [claim_expenses()], signals=lambda claim: [(claim, "rejected")])


def username_taken_after_pivot(fixed):
    names = {"owner": None}

    @step
    async def check_name() -> None:
        if names["owner"]:
            raise RefusedError("taken")

    @step
    async def claim_name(user: str) -> None:
        await check_name()
        names["owner"] = user

    @saga
    async def sign_up(user: str) -> None:
        if fixed:
            await lock("name", wait=30)
        await check_name()
        await pivot()
        await claim_name(user)

    return scenario_of(names, lambda: [sign_up("ann"), sign_up("bob")])


# Each with the kind of finding, and how its advice begins.
RACES = [
    (like_counter, "not_serializable", "Lost update: "),
    (meter_on_threads, "not_serializable", "Lost update: "),
    (last_item_oversold, "not_serializable", "Lost update or stale read"),
    (on_call_write_skew, "not_serializable", "Lost update or stale read"),
    (wiki_read_before_lock, "not_serializable", "Lost update or stale read"),
    (wiki_written_under_shared_lock, "not_serializable", "Lost update or stale read"),
    (bonus_points_dirty_read, "not_serializable", "Dirty read"),
    (invoice_non_repeatable_read, "not_serializable", "Lost update or stale read"),
    (quota_undo_restores_old_value, "not_serializable", "Dirty read"),
    (branches_share_a_total, "not_serializable", "Lost update: "),
    (spawned_indexer_races_editor, "invariant", ""),
    (webhook_races_timeout, "not_serializable", "Missing undo"),
    (cancel_after_parcel_left, "not_serializable", "Missing undo"),
    (approval_awaited_for_ever, "never_ends", "Bound the wait"),
    (username_taken_after_pivot, "stuck", "Lost update or stale read"),
]
