"""A bounded pool of threads that survives a fork and never holds up the interpreter's exit."""
