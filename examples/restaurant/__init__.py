"""An ordering API that keeps taking orders while its providers fail."""
