"""The process: the command line, the daemon, and what they report."""
