"""The work: what runs, against which tables, and what is recorded."""
