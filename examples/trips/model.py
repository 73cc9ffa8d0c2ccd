"""What the booking API and the services agree on."""

from decimal import Decimal
from typing import Annotated

from msgspec import Meta, Struct

from stormsail import ConflictError, RefusedError

Name = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f\x7f-\x9f]{1,100}\Z")]
MAX_PRICE = 1_000_000


class Trip(Struct, frozen=True):
    id: Name
    user: Name
    flight: Name
    price: Decimal

    def __post_init__(self) -> None:
        if not (self.price.is_finite() and 0 < self.price <= MAX_PRICE) or self.price != round(self.price, 2):
            raise ValueError(f"the price must be from 0.01 to {MAX_PRICE}, in whole cents")


class Wallet(Struct, frozen=True):
    balance: Decimal
    version: int


class DeclinedError(RefusedError):
    """The user cannot pay."""


class NotRefundableError(RefusedError):
    """The airline does not take this seat back."""


class NotFoundError(RefusedError):
    """There is no such trip, flight or user."""


class SoldOutError(RefusedError):
    """The flight has no seat left."""


# A refusal crosses HTTP as its status. It promises that nothing was done, so its step needs no undo.
REFUSALS: dict[int, type[RefusedError]] = {
    402: DeclinedError,
    403: NotRefundableError,
    404: NotFoundError,
    409: ConflictError,
    410: SoldOutError,
}
