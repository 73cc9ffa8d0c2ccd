"""Bugs that only a fault shows, each with a twin that is `fixed`."""

import asyncio
import contextlib

from stormsail import RefusedError, current_step, pivot, saga, step, task
from stormsail.testing import Scenario


class Service:
    """Keeps what each key did, and bars a key that has been undone."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.applied, self.barred, self.total = set(), set(), 0

    def apply(self, *, dedupe=True, heed_bar=True):
        key = current_step().key
        if (heed_bar and key in self.barred) or (dedupe and key in self.applied):
            return
        self.applied.add(key)
        self.total += 1

    def revert(self, *, check=True, forget=True):
        key = current_step().key
        if key in self.applied or not (check or key in self.barred):
            self.total -= 1
        self.barred.add(key)
        if forget:
            self.applied.discard(key)

    def scenario(self, call):
        def scenario():
            self.reset()
            return Scenario([call()], lambda: self.total)

        return scenario


def _two_steps(act, undo, then=None):
    service = Service()

    @step
    async def reserve() -> int:
        act(service)
        return 1

    if undo is not None:

        @reserve.undo
        async def unreserve(result: int | None) -> None:
            undo(service, result)

    @step
    async def confirm() -> None:
        if then is not None:
            raise then

    @saga
    async def order() -> None:
        await reserve()
        await confirm()

    return service.scenario(order)


def server_has_no_undo(fixed):
    return _two_steps(Service.apply, (lambda cloud, _: cloud.revert()) if fixed else None)


def restock_of_what_was_never_taken(fixed):
    return _two_steps(Service.apply, lambda warehouse, _: warehouse.revert(check=fixed))


def deposit_kept_when_reply_is_lost(fixed):
    return _two_steps(Service.apply, lambda bank, receipt: (fixed or receipt) and bank.revert())


def room_booked_after_its_undo(fixed):
    return _two_steps(lambda hotel: hotel.apply(heed_bar=fixed), lambda hotel, _: hotel.revert())


def coupon_returned_twice(fixed):
    return _two_steps(Service.apply, lambda shop, _: shop.revert(forget=fixed), RefusedError("out of stock"))


def wage_paid_twice(fixed):
    payroll = Service()

    @task
    async def pay_wage() -> None:
        payroll.apply(dedupe=fixed)

    return payroll.scenario(pay_wage)


def ledger_torn_by_a_crash(fixed):
    ledger = {}

    @step
    async def post_entry() -> None:
        if ledger.get("credit" if fixed else "debit"):
            return
        ledger["debit"] = 5
        await asyncio.sleep(0)
        ledger["credit"] = 5

    @saga
    async def transfer() -> None:
        await pivot()
        await post_entry()

    def scenario():
        ledger.clear()
        return Scenario([transfer()], lambda: ledger)

    return scenario


def domain_undo_refused_for_good(fixed):
    def unregister(registrar, _):
        if not fixed and current_step().key not in registrar.applied:
            raise RefusedError("no such domain")
        registrar.revert()

    return _two_steps(Service.apply, unregister)


def courier_hired_twice_by_a_fallback(fixed):
    couriers = Service()

    @step
    async def hire(firm: str) -> None:
        couriers.apply()

    if fixed:

        @hire.undo
        async def dismiss(result: None, firm: str) -> None:
            couriers.revert()

    @saga
    async def dispatch() -> None:
        with contextlib.suppress(Exception):
            await hire("first")
            return
        await hire("second")

    return couriers.scenario(dispatch)


FAULTS = [
    (server_has_no_undo, "not_serializable", "Missing undo"),
    (restock_of_what_was_never_taken, "not_serializable", "Unsafe undo: that of reserve acts even if"),
    (deposit_kept_when_reply_is_lost, "not_serializable", "Unsafe undo: that of reserve gets None"),
    (room_booked_after_its_undo, "not_serializable", "Late action"),
    (coupon_returned_twice, "not_serializable", "Unsafe to repeat: undo reserve"),
    (wage_paid_twice, "not_serializable", "Unsafe to repeat: pay_wage"),
    (ledger_torn_by_a_crash, "not_serializable", "Unsafe to repeat: post_entry"),
    (domain_undo_refused_for_good, "stuck", "Unsafe undo"),
    (courier_hired_twice_by_a_fallback, "not_serializable", "Missing undo"),
]
