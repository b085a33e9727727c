"""Moving from cron: reading a crontab line and its UPDATE, and the files that `recrawl init` writes."""
