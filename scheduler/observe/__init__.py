"""What an operator can watch: the logs, the metrics and the HTTP routes."""
