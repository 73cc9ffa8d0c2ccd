"""What `once`, `add`, `save` and `transition` raise. None of these leaves a write behind."""

from __future__ import annotations

from decimal import Decimal

from stormsail.errors import ConflictError, RefusedError, StormsailError, UsageError


class RecordNotFoundError(RefusedError, LookupError):
    """No record has this id."""


class BelowFloorError(RefusedError):
    """The field holds `found`, and adding `amount` would take it below `floor`."""

    def __init__(self, what: str, found: int | Decimal, amount: int | Decimal, floor: int | Decimal) -> None:
        super().__init__(f"{what} is {found}, and adding {amount} would take it below {floor}")
        self.found = found
        self.amount = amount
        self.floor = floor


class StateError(ConflictError):
    """The field holds `found`, which the transition does not start from."""

    def __init__(self, what: str, found: object, expected: tuple[object, ...]) -> None:
        super().__init__(f"{what} is {found!r}, not {' or '.join(map(repr, expected))}; nothing was written")
        self.found = found
        self.expected = expected


class AlreadyUndoneError(RefusedError):
    """The action arrived after its own undo."""


class FieldError(UsageError):
    """A field is missing, is of the wrong type, or cannot hold the value exactly."""


class BadKeyError(StormsailError, ValueError):
    """A request's key is missing or malformed."""


# These two are no refusals: a refusal would tell the saga that there is nothing to undo.


class KeyPrunedError(StormsailError):
    """The key is older than the last pruning, so nobody knows whether its action ran."""


class ChangedRetryError(UsageError):
    """A key came back with other arguments than those that were applied under it."""
