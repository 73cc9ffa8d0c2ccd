"""What Prometheus and OpenTelemetry share: the metrics, and the code that measures them."""
