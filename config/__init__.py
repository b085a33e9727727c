"""Settings and their value types."""
