"""`recrawl serve`."""
