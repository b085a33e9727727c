# Give each queue a scrape job of its own. The label `job` then names the queue, and its replicas share it.
# The label `job_name` names one of the queue's jobs: reset, cooldown, an SQL job or a crontab line.
# Each `runbook_url` is a path in the project's repository. Put your copy's address in front of it to get a link.
groups:
  - name: recrawl
    rules:
      - alert: RecrawlRunOverdue
        expr: max by (job, job_name) (recrawl_job_overdue_seconds) > 3600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Queue {{ $labels.job }}: the job {{ $labels.job_name }} has not succeeded since it was due, over an hour ago."
          action: Run `recrawl status` and `recrawl history`. If the job is still running, look for a throttle in the log.
          runbook_url: docs/troubleshooting.md#a-job-is-overdue

      - alert: RecrawlRunsFailing
        # A failure that a retry has made good is no longer overdue.
        expr: |
          sum by (job, job_name) (increase(recrawl_job_runs_total{status=~"failure|partial"}[1h])) > 0
          and max by (job, job_name) (recrawl_job_overdue_seconds) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.job }}: the job {{ $labels.job_name }} has failed and has not succeeded since."
          action: The error in `recrawl history` names the cause and the remedy.
          runbook_url: docs/troubleshooting.md#a-job-keeps-failing

      - alert: RecrawlDatabaseDown
        expr: recrawl_database_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Queue {{ $labels.job }}: {{ $labels.instance }} cannot reach the database."
          action: Run `recrawl check` there. A missed run is caught up once it is back.
          runbook_url: docs/troubleshooting.md#the-database-cannot-be-reached

      - alert: RecrawlAbsent
        # A queue is remembered for a week, so silence this alert for that long when you retire one.
        expr: |
          max by (job) (last_over_time(recrawl_build_info[7d])) unless max by (job) (recrawl_build_info)
          or absent_over_time(recrawl_build_info[7d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ if $labels.job }}Queue {{ $labels.job }}: no{{ else }}No{{ end }} recrawl daemon is being scraped."
          action: Read the service's log. Exit status 2 means a wrong setting.
          runbook_url: docs/troubleshooting.md#no-daemon-is-running

      - alert: RecrawlPauseForgotten
        # A paused job is never overdue, so no other alert covers it. Unlike `for: 1d`, this outlasts a restart.
        expr: |
          min by (job, job_name) (min_over_time(recrawl_job_paused[1d])) == 1
          and max by (job, job_name) (last_over_time(recrawl_job_paused[1h] offset 1d)) == 1
          and max by (job, job_name) (last_over_time(recrawl_job_paused[1h])) == 1
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.job }}: the job {{ $labels.job_name }} has been paused for over a day."
          action: "Run `recrawl resume {{ $labels.job_name }}`. To stop a job for good, set its schedule to `off`."
          runbook_url: docs/troubleshooting.md#a-job-is-still-paused

      - alert: RecrawlSettingsConflict
        # The wait lets a rolling restart with new settings finish.
        expr: max by (job) (recrawl_settings_conflict) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Queue {{ $labels.job }}: its daemons have different settings for the URL table, so each gets only some runs."
          action: Run `recrawl check`, and give all daemons the same settings. Make a second rule an SQL job.
          runbook_url: docs/troubleshooting.md#daemons-have-different-settings

      - alert: RecrawlLogLinesDropped
        expr: increase(recrawl_log_lines_dropped_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.job }}: {{ $labels.instance }} has dropped log lines in the last hour."
          action: Check the program that reads the daemon's stderr. The jobs go on, and `recrawl history` has their runs.
          runbook_url: docs/troubleshooting.md#log-lines-are-dropped

      - alert: RecrawlQueueNotDraining
        expr: |
          max by (job) (min_over_time(recrawl_urls{state="pending"}[6h])) > 0
          and max by (job) (recrawl_urls{state="pending"} offset 6h) > 0
          and max by (job) (resets(recrawl_urls{state="pending"}[6h])) == 0
          and max by (job) (changes(recrawl_urls{state="visited"}[6h])) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.job }}: URLs are pending, but none has been fetched for 6 hours."
          action: Check that the crawler is running. recrawl only requeues.
          runbook_url: docs/troubleshooting.md#pending-urls-are-not-fetched

      - alert: RecrawlCrawlerStalled
        expr: max by (job) (recrawl_crawler_stalled) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.job }}: the crawler has touched no released URL for RECRAWL_RETRY_STALLED_AFTER."
          action: Check that the crawler is running, and that it fetches rows which were put back to pending.
          runbook_url: docs/troubleshooting.md#pending-urls-are-not-fetched

      - alert: RecrawlManyUrlsParked
        expr: |
          max by (job) (recrawl_urls_held{reason="parked"})
          - max by (job) (recrawl_urls_held{reason="parked"} offset 1d)
          > clamp_min(0.05 * sum by (job) (max by (job, state) (recrawl_urls)), 100)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.job }}: over 5% of all URLs were parked within a day."
          action: If an outage used up their attempts, run `recrawl revive --since` with its start.
          runbook_url: docs/troubleshooting.md#many-urls-are-parked

      - alert: RecrawlMostUrlsCooling
        expr: |
          max by (job) (recrawl_urls_held{reason="cooldown"})
          > clamp_min(0.5 * max by (job) (recrawl_urls{state="skipped"}), 100)
        for: 2d
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.job }}: cooldowns have held most skipped URLs for two days."
          action: Read the end times in `recrawl check`, and the hosts in `recrawl run reset --dry-run`.
          runbook_url: docs/troubleshooting.md#cooldowns-hold-most-urls
