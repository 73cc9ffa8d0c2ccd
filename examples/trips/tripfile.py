"""Reads trips from a CSV file, as a person or a spreadsheet saves it."""

import csv
import io
import re
import unicodedata
from decimal import Decimal
from pathlib import Path

import msgspec

from examples.trips.model import Trip

COLUMNS = ("id", "user", "flight", "price")
MAX_BYTES = 1_000_000

# A price has at most two decimals, so a mark before the last one or two digits is the decimal mark.
_PRICE = re.compile(
    r"(?P<whole>[0-9]+|[1-9][0-9]{0,2}(?P<mark>[ ,.'])[0-9]{3}((?P=mark)[0-9]{3})?)"
    r"((?!(?P=mark))[.,](?P<cents>[0-9]{1,2})0*)?"
)


class TripFileError(ValueError):
    """The message names the line, the cause and the remedy."""


def read_trips(path: Path) -> list[Trip]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise TripFileError(f"it is larger than {MAX_BYTES:,} bytes; split it")
        return _parse(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise TripFileError(f'{path}: it is not UTF-8 text; save it as "CSV UTF-8"') from None
    except OSError as error:
        raise TripFileError(f"{path}: {error.strerror}") from None
    except TripFileError as error:
        raise TripFileError(f"{path}: {error}") from None


def _parse(text: str) -> list[Trip]:
    lines = io.StringIO(text, newline=None).readlines()
    start, delimiter, header = _find_header(lines)
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    trips: dict[str, Trip] = {}
    try:
        for row in rows:
            cells = [_tidy(cell) for cell in row]
            if any(cells) and [cell.lower() for cell in cells] != header:
                trip = _trip(header, cells)
                if trips.setdefault(trip.id, trip) is not trip:
                    raise ValueError(f"the id {trip.id!r} is used twice; give each trip its own")
    except (ValueError, csv.Error) as error:
        raise TripFileError(f"line {start + rows.line_num}: {error}") from None
    if not trips:
        raise TripFileError("it has no trips; add a line for each below the header")
    return list(trips.values())


def _tidy(cell: str) -> str:
    return unicodedata.normalize("NFC", " ".join(cell.split()))


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The number of the header's line, its delimiter and its names. A title may come before it."""
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            names = [_tidy(name).strip('"').lower() for name in line.split(delimiter)]
            if all(names.count(column) == 1 for column in COLUMNS):
                return number, delimiter, names
    raise TripFileError(f"it needs a header line that names each of these once: {','.join(COLUMNS)}")


def _trip(header: list[str], cells: list[str]) -> Trip:
    if any(cell for index, cell in enumerate(cells) if not any(header[index : index + 1])):
        raise ValueError("it has a value under no column; put quotes around a value that holds a comma")
    fields = dict(zip(header, cells, strict=False))
    for column in COLUMNS:
        if not fields.get(column):
            raise ValueError(f"it has no {column}; fill that in, or remove the line if it is not a trip")
        if len(fields[column]) > 100 or re.search(r"[\x00-\x1f\x7f-\x9f]", fields[column]):
            raise ValueError(f"the {column} must be plain text of at most 100 characters")
    return msgspec.convert(fields | {"price": _price(fields["price"])}, Trip)


def _price(text: str) -> Decimal:
    number = unicodedata.normalize("NFKC", text).strip("$€£ ")
    if re.fullmatch(r"[0-9]{1,3}[.,][0-9]{3}", number):
        raise ValueError(f"the price {text!r} can be read in two ways; write it with two decimals")
    if re.fullmatch(r"[0-9](\.[0-9]+)?[eE][+-]?[0-9]{1,2}", number):
        number = f"{Decimal(number):f}"
    match = _PRICE.fullmatch(number)
    if match is None:
        raise ValueError(f"{text!r} is not a price; write one like 1250.50")
    return Decimal(f"{re.sub('[^0-9]', '', match['whole'])}.{match['cents'] or '':0<2}")
