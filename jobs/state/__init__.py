"""Our own `recrawl_*` tables."""
