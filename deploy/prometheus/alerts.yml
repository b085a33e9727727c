# The label `queue` names the queue, however its daemons are scraped. Each rule takes it from `recrawl:queue`.
# The label `job_name` names one of the queue's jobs: reset, cooldown, an SQL job or a crontab line.
# Each `runbook_url` is a path in the project's repository. Put your copy's address in front of it to get a link.
groups:
  - name: recrawl
    rules:
      - record: recrawl:queue
        # Daemons that have stopped lately count too. If an address has served two queues, the present one wins.
        expr: |
          recrawl_queue_info
          or on (job, instance) topk by (job, instance) (1, last_over_time(recrawl_queue_info[2d]))

      # Each `:new` is the growth since the last total that was seen, however long ago. So it must stand before its
      # `:total`. A total that falls, as after a restored dump, adds nothing.
      - record: recrawl:rows:new
        expr: |
          clamp_min(
            max by (queue, job, job_name) (recrawl_history_rows_affected_total * on (job, instance) group_left (queue) recrawl:queue)
            - last_over_time(recrawl:rows:total[7d]), 0)
      - record: recrawl:rows:total
        expr: max by (queue, job, job_name) (recrawl_history_rows_affected_total * on (job, instance) group_left (queue) recrawl:queue)
      - record: recrawl:rows:1h
        expr: sum_over_time(recrawl:rows:new[1h])
      - record: recrawl:rows:1d
        expr: sum_over_time(recrawl:rows:new[1d])

      - record: recrawl:runs:new
        expr: |
          clamp_min(
            max by (queue, job, job_name, status) (recrawl_history_runs_total * on (job, instance) group_left (queue) recrawl:queue)
            - last_over_time(recrawl:runs:total[7d]), 0)
      - record: recrawl:runs:total
        expr: max by (queue, job, job_name, status) (recrawl_history_runs_total * on (job, instance) group_left (queue) recrawl:queue)
      - record: recrawl:runs:1h
        expr: sum_over_time(recrawl:runs:new[1h])
      - record: recrawl:runs:1d
        expr: sum_over_time(recrawl:runs:new[1d])

      - record: recrawl:seconds_since_success
        expr: time() - max by (queue, job, job_name) (recrawl_job_last_success_timestamp_seconds * on (job, instance) group_left (queue) recrawl:queue)

      - record: recrawl:backlog
        expr: max by (queue, job) (recrawl_urls{state="skipped"} * on (job, instance) group_left (queue) recrawl:queue)

      - alert: RecrawlRunOverdue
        expr: max by (queue, job, job_name) (recrawl_job_overdue_seconds * on (job, instance) group_left (queue) recrawl:queue) > 3600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Queue {{ $labels.queue }}: the job {{ $labels.job_name }} has not succeeded since it was due, over an hour ago."
          action: Run `recrawl status` and `recrawl history`. If the job is still running, look for a throttle in the log.
          runbook_url: docs/troubleshooting.md#a-job-is-overdue

      - alert: RecrawlRunsFailing
        # The wait lets a retry make a failure good.
        expr: max by (queue, job, job_name) (recrawl_job_failing * on (job, instance) group_left (queue) recrawl:queue) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }}: the job {{ $labels.job_name }} has failed or hangs, and has not succeeded since."
          action: The error in `recrawl history` names the cause and the remedy.
          runbook_url: docs/troubleshooting.md#a-job-keeps-failing

      - alert: RecrawlDatabaseDown
        expr: recrawl_database_up * on (job, instance) group_left (queue) recrawl:queue == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Queue {{ $labels.queue }}: {{ $labels.instance }} cannot reach the database."
          action: Run `recrawl check` there. A missed run is caught up once it is back.
          runbook_url: docs/troubleshooting.md#the-database-cannot-be-reached

      - alert: RecrawlAbsent
        # A queue is remembered for a week, so silence this alert for that long when you retire one.
        # It is not absent while one of its scrape targets is up, because its label changes with the database's host.
        expr: |
          max by (queue, job) (last_over_time(recrawl_queue_info[7d]))
          unless max by (queue, job) (last_over_time(recrawl_queue_info[7d]) and on (job, instance) recrawl_queue_info)
          or absent_over_time(recrawl_queue_info[7d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ if $labels.queue }}Queue {{ $labels.queue }}: no{{ else }}No{{ end }} recrawl daemon is being scraped."
          action: Read the service's log. Exit status 2 means a wrong setting.
          runbook_url: docs/troubleshooting.md#no-daemon-is-running

      - alert: RecrawlPauseForgotten
        # A paused job is never overdue, so no other alert covers it. Unlike `for: 1d`, this outlasts a restart.
        expr: |
          min by (queue, job, job_name) (min_over_time(recrawl_job_paused[1d]) * on (job, instance) group_left (queue) recrawl:queue) == 1
          and max by (queue, job, job_name) (last_over_time(recrawl_job_paused[1h] offset 1d) * on (job, instance) group_left (queue) recrawl:queue) == 1
          and max by (queue, job, job_name) (last_over_time(recrawl_job_paused[1h]) * on (job, instance) group_left (queue) recrawl:queue) == 1
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }}: the job {{ $labels.job_name }} has been paused for over a day."
          action: "Run `recrawl resume {{ $labels.job_name }}`. To stop a job for good, set its schedule to `off`."
          runbook_url: docs/troubleshooting.md#a-job-is-still-paused

      - alert: RecrawlSettingsConflict
        # The wait lets a rolling restart with new settings finish.
        expr: max by (queue, job) (recrawl_settings_conflict * on (job, instance) group_left (queue) recrawl:queue) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Queue {{ $labels.queue }}: its daemons have different settings for the URL table, so each gets only some runs."
          action: Run `recrawl check`, and give all daemons the same settings. Make a second rule an SQL job.
          runbook_url: docs/troubleshooting.md#daemons-have-different-settings

      - alert: RecrawlLogLinesDropped
        expr: increase(recrawl_log_lines_dropped_total[1h]) * on (job, instance) group_left (queue) recrawl:queue > 0
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }}: {{ $labels.instance }} has dropped log lines in the last hour."
          action: Check the program that reads the daemon's stderr. The jobs go on, and `recrawl history` has their runs.
          runbook_url: docs/troubleshooting.md#log-lines-are-dropped

      - alert: RecrawlQueueNotDraining
        expr: |
          max by (queue, job) (min_over_time(recrawl_urls{state="pending"}[6h]) * on (job, instance) group_left (queue) recrawl:queue) > 0
          and max by (queue, job) (recrawl_urls{state="pending"} offset 6h * on (job, instance) group_left (queue) recrawl:queue) > 0
          and max by (queue, job) (resets(recrawl_urls{state="pending"}[6h]) * on (job, instance) group_left (queue) recrawl:queue) == 0
          and max by (queue, job) (changes(recrawl_urls{state="visited"}[6h]) * on (job, instance) group_left (queue) recrawl:queue) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }}: URLs are pending, but none has been fetched for 6 hours."
          action: Check that the crawler is running. recrawl only requeues.
          runbook_url: docs/troubleshooting.md#pending-urls-are-not-fetched

      - alert: RecrawlCrawlerStalled
        expr: max by (queue, job) (recrawl_crawler_stalled * on (job, instance) group_left (queue) recrawl:queue) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }}: the crawler has touched no released URL for RECRAWL_RETRY_STALLED_AFTER."
          action: Check that the crawler is running, and that it fetches rows which were put back to pending.
          runbook_url: docs/troubleshooting.md#pending-urls-are-not-fetched

      - alert: RecrawlBacklogJumped
        # A backlog grows from one reset to the next, so it is compared with its peak, once a whole day is known.
        expr: |
          recrawl:backlog > 2 * max_over_time(recrawl:backlog[2d] offset 6h) + 1000
          and last_over_time(recrawl:backlog[1d] offset 1d)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }}: the skipped URLs are over twice their peak of the last two days."
          action: Read `recrawl hosts`, to see whether it is one site or all of them.
          runbook_url: docs/troubleshooting.md#the-backlog-has-jumped

      - alert: RecrawlManyUrlsParked
        expr: |
          max by (queue, job) (recrawl_urls_held{reason="parked"} * on (job, instance) group_left (queue) recrawl:queue)
          - max by (queue, job) (recrawl_urls_held{reason="parked"} offset 1d * on (job, instance) group_left (queue) recrawl:queue)
          > clamp_min(0.05 * sum by (queue, job) (max by (queue, job, state) (recrawl_urls * on (job, instance) group_left (queue) recrawl:queue)), 100)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }}: over 5% of all URLs were parked within a day."
          action: If an outage used up their attempts, run `recrawl revive --since` with its start.
          runbook_url: docs/troubleshooting.md#many-urls-are-parked

      - alert: RecrawlMostUrlsCooling
        expr: |
          max by (queue, job) (recrawl_urls_held{reason="cooldown"} * on (job, instance) group_left (queue) recrawl:queue)
          > clamp_min(0.5 * max by (queue, job) (recrawl_urls{state="skipped"} * on (job, instance) group_left (queue) recrawl:queue), 100)
        for: 2d
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }}: cooldowns have held most skipped URLs for two days."
          action: Read the end times in `recrawl check`, and the hosts in `recrawl run reset --dry-run`.
          runbook_url: docs/troubleshooting.md#cooldowns-hold-most-urls
