"""Stormsail in the libraries that people already use. Import the one that you need."""
