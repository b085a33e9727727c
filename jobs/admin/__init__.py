"""What operators ask of a queue between runs."""
