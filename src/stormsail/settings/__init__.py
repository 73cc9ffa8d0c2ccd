"""Dependencies' settings from a TOML file and the environment, laid over those in the code."""

from stormsail.settings.loading import LoadedSettings, load_settings

__all__ = ["LoadedSettings", "load_settings"]
