"""Whether the retries help: `recrawl report`. It only reads."""
