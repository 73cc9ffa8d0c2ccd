"""Turns a named query and Python values into what PostgreSQL's protocol takes."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from stormsail.store.database import named_queries

_NOW = "CAST(extract(epoch FROM clock_timestamp()) * 1000 AS bigint)"
_QUOTED_OR_PARAMETER = re.compile(r"'[^']*'|(?<!:):([a-z_]\w*)(?=(::json)?)")
_OPTIONAL = re.compile(r"\{if (\w+)\}(.*?)\{end\}", re.DOTALL)
_TYPES: dict[type, int] = {bool: 16, int: 20, float: 701}  # The server infers the rest.
_to_json = msgspec.json.Encoder().encode


class Statement(NamedTuple):
    query: str
    sql: bytes
    types: tuple[int, ...]
    values: list[bytes | None]


@functools.cache
def _template(query: str, empty: tuple[str, ...]) -> tuple[bytes, dict[str, bool]]:
    """The SQL, and its parameters in order, with whether each is JSON."""
    sql = _OPTIONAL.sub(lambda part: "" if part[1] in empty else part[2], named_queries("postgresql")[query])
    sql = sql.replace("{allowed}", "(SELECT allowed FROM verdict)" if query == "try_writes" else "TRUE")
    sql = re.sub(r"IN \((:\w+)\)", r"= ANY (\1)", re.sub(r"NOT IN \((:\w+)\)", r"<> ALL (\1)", sql))
    names: dict[str, bool] = {}

    def numbered(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        names.setdefault(match[1], match[2] is not None)
        return f"${list(names).index(match[1]) + 1}"

    return _QUOTED_OR_PARAMETER.sub(numbered, sql.replace("{clock}", _NOW)).encode(), names


def statement(query: str, parameters: Mapping[str, Any]) -> Statement:
    sql, names = _template(query, tuple([name for name, value in parameters.items() if value == []]))
    types, values = [], []
    for name, is_json in names.items():
        value = parameters[name]
        kind = type(value)
        types.append(_TYPES.get(kind, 0))
        as_json = kind is int or (is_json and kind is not str and value is not None)
        values.append(_to_json(value) if as_json else _text(value))
    return Statement(query, sql, tuple(types), values)


def _text(value: object) -> bytes | None:
    if value is None:
        return None
    if isinstance(value, list):
        quoted = ['"' + str(item).replace("\\", "\\\\").replace('"', '\\"') + '"' for item in value]
        value = "{" + ",".join(quoted) + "}"
    text = str(value)
    if "\0" in text:  # libpq would silently end the value there.
        raise ValueError("PostgreSQL's text cannot hold NUL")
    return text.encode()
