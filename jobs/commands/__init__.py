"""Crontab jobs: shell commands that run on a schedule."""
