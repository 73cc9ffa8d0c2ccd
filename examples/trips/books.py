"""The three services' databases, opened directly: to stock them, and to audit them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, closing
from decimal import Decimal
from typing import Self

from examples.trips.services import flights, payments, trips
from examples.trips.services.databases import connect

IN_MEMORY = "sqlite:///:memory:"


class Books:
    def __init__(
        self, trips_url: str = IN_MEMORY, flights_url: str = IN_MEMORY, payments_url: str = IN_MEMORY
    ) -> None:
        with ExitStack() as opened:
            self.trips = opened.enter_context(closing(connect(trips_url, trips.SCHEMA)))
            self.flights = opened.enter_context(closing(connect(flights_url, flights.SCHEMA)))
            self.payments = opened.enter_context(closing(connect(payments_url, payments.SCHEMA)))
            self.close = opened.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def add_users(self, users: Iterable[str], deposit: Decimal) -> None:
        for user in users:
            self.payments.insert("wallets", id=user, deposited=deposit, balance=deposit, version=0)

    def add_flights(self, names: Iterable[str], capacity: int, refundable: bool = True) -> None:
        for name in names:
            self.flights.insert("flights", id=name, capacity=capacity, refundable=refundable)

    def states(self) -> dict[str, str]:
        return {trip["id"]: trip["state"] for trip in self.trips.rows("trips")}

    def seats(self) -> dict[str, str]:
        """The flight of each trip that has a seat."""
        return {seat["trip"]: seat["flight"] for seat in self.flights.rows("seats")}

    def balances(self, field: str = "balance") -> dict[str, Decimal]:
        return {wallet["id"]: Decimal(str(wallet[field])) for wallet in self.payments.rows("wallets")}

    def audit(self) -> dict[str, list[str]]:
        """Each rule, with what breaks it. It reads the databases alone, and trusts no engine."""
        approved = [trip for trip in self.trips.rows("trips") if trip["state"] == "APPROVED"]
        spent: dict[str, Decimal] = defaultdict(Decimal)
        for trip in approved:
            spent[trip["user"]] += Decimal(trip["price"])
        deposits, balances = self.balances("deposited"), self.balances()
        due = {user: deposits.get(user, 0) - spent[user] for user in deposits.keys() | spent.keys()}
        seated, booked = self.seats().items(), {(trip["id"], trip["flight"]) for trip in approved}
        sold = Counter(flight for _, flight in seated)
        capacity = {flight["id"]: flight["capacity"] for flight in self.flights.rows("flights")}
        return {
            "No money made or lost": [
                f"{user} has {balances.get(user, 'no wallet')}, and should have {amount}"
                for user, amount in sorted(due.items())
                if balances.get(user) != amount
            ],
            "No wallet overdrawn": [f"{user} has {left}" for user, left in balances.items() if left < 0],
            "No seat without a trip": [
                f"{trip} holds a seat on {on}" for trip, on in sorted(seated - booked)
            ],
            "No trip without a seat": [f"{trip} has no seat on {on}" for trip, on in sorted(booked - seated)],
            "No flight oversold": [
                f"{flight} has sold {count}"
                for flight, count in sold.items()
                if count > capacity.get(flight, 0)
            ],
            "Nothing left PENDING": [trip for trip, state in self.states().items() if state == "PENDING"],
        }

    def problems(self) -> list[str]:
        return [f"{rule}: {fault}" for rule, faults in self.audit().items() for fault in faults]
