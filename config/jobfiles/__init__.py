"""The two files of jobs: a crontab, and a file of SQL jobs."""
