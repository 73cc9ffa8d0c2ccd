"""Why an operator's request came to nothing."""

from stormsail.errors import StormsailError


class InputError(StormsailError, ValueError):
    """What the operator typed, or the file that they named, cannot be used."""


class NotApplicableError(StormsailError):
    """The action does not apply to the run as it is now, so nothing was changed."""
