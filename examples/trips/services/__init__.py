"""The three services that the sagas call, each with its own database and no engine."""
