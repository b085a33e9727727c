# Replicas of one queue share a `job` label. Give each queue a scrape job of its own.
groups:
  - name: recrawl
    rules:
      - alert: RecrawlRunOverdue
        expr: max by (job, job_name) (recrawl_job_overdue_seconds) > 3600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} has not succeeded since it was due, over an hour ago."
          action: Run `recrawl status` and `recrawl history`; look for a throttle in the log.

      - alert: RecrawlRunsFailing
        # A failure that a retry has made good is no longer overdue.
        expr: |
          sum by (job, job_name) (increase(recrawl_job_runs_total{status=~"failure|partial"}[1h])) > 0
          and max by (job, job_name) (recrawl_job_overdue_seconds) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} has failed and has not succeeded since."
          action: The error in `recrawl history` names the cause and the remedy.

      - alert: RecrawlDatabaseDown
        expr: recrawl_database_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the database."
          action: Run `recrawl check` there. A missed run is caught up once it is back.

      - alert: RecrawlAbsent
        expr: absent(recrawl_build_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No recrawl daemon is being scraped.
          action: Read the service's log. Exit status 2 means a wrong setting.

      - alert: RecrawlQueueNotDraining
        expr: |
          max by (job) (min_over_time(recrawl_urls{state="pending"}[6h])) > 0
          and max by (job) (recrawl_urls{state="pending"} offset 6h) > 0
          and max by (job) (resets(recrawl_urls{state="pending"}[6h])) == 0
          and max by (job) (changes(recrawl_urls{state="visited"}[6h])) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: URLs are pending, but none has been fetched for 6 hours.
          action: Check that the crawler is running. recrawl only requeues.

      - alert: RecrawlManyUrlsParked
        expr: |
          max by (job) (recrawl_urls_held{reason="parked"})
          - max by (job) (recrawl_urls_held{reason="parked"} offset 1d)
          > clamp_min(0.05 * sum by (job) (max by (job, state) (recrawl_urls)), 100)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of all URLs were parked within a day.
          action: If an outage used up their attempts, run `recrawl revive --since` with its start.

      - alert: RecrawlMostUrlsCooling
        expr: |
          max by (job) (recrawl_urls_held{reason="cooldown"})
          > clamp_min(0.5 * max by (job) (recrawl_urls{state="skipped"}), 100)
        for: 2d
        labels: {severity: warning}
        annotations:
          summary: Cooldowns have held most skipped URLs for two days.
          action: Read the end times in `recrawl check`, and the hosts in `recrawl run reset --dry-run`.
