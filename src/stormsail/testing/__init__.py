"""Make the failure paths the easy ones to test."""

from stormsail.testing.clock import FakeClock

__all__ = ["FakeClock"]
