"""Applications built on Stormsail's public API."""
