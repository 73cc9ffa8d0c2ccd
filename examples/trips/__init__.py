"""Booking trips across three services. Start reading at sagas.py."""
