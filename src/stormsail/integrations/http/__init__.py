"""Guard every request of an httpx, httpx2, requests or aiohttp client with one line."""

from stormsail.integrations.http.clients import guard_client

__all__ = ["guard_client"]
