"""Breakers, limits and switches that many processes share."""

from stormsail.fleet.operator import Operator, UnknownNameError

__all__ = ["Operator", "UnknownNameError"]
