# promtool test rules deploy/prometheus/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 5m
tests:
  - name: a missed run is overdue after an hour, once for both replicas
    interval: 1m
    input_series:
      - {series: 'recrawl_queue_info{job="q", instance="a", queue="q"}', values: 1x620}
      - {series: 'recrawl_queue_info{job="q", instance="b", queue="q"}', values: 1x620}
      - {series: 'recrawl_job_overdue_seconds{job="q", instance="a", job_name="reset"}', values: 0+60x120}
      - {series: 'recrawl_job_overdue_seconds{job="q", instance="b", job_name="reset"}', values: 0+60x120}
    promql_expr_test:
      - {expr: 'ALERTS{alertname="RecrawlRunOverdue"}', eval_time: 55m, exp_samples: []}
      - expr: count by (job_name) (ALERTS{alertname="RecrawlRunOverdue", alertstate="firing"})
        eval_time: 75m
        exp_samples: [{labels: '{job_name="reset"}', value: 1}]

  - name: a failure alerts unless a retry has made it good
    interval: 1m
    input_series:
      - {series: 'recrawl_queue_info{job="q", queue="q"}', values: 1x620}
      - {series: 'recrawl_job_failing{job="q", job_name="reset"}', values: 0 0 1 0x60}
      # A line that hangs, or an @reboot line, is never overdue and may have no failed run.
      - {series: 'recrawl_job_failing{job="q", job_name="backup"}', values: 0 0 1x60}
    promql_expr_test:
      - expr: count by (job_name) (ALERTS{alertname="RecrawlRunsFailing", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job_name="backup"}', value: 1}]

  - name: a lasting database outage alerts, and a blip does not
    interval: 1m
    input_series:
      - {series: 'recrawl_queue_info{instance="blip", queue="q"}', values: 1x620}
      - {series: 'recrawl_queue_info{instance="down", queue="q"}', values: 1x620}
      - {series: 'recrawl_database_up{instance="blip"}', values: 1x3 0 0 1x20}
      - {series: 'recrawl_database_up{instance="down"}', values: 1x3 0x22}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="RecrawlDatabaseDown", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="down"}', value: 1}]

  - name: the daemon is absent only when every replica is
    interval: 1m
    input_series:
      - {series: 'recrawl_queue_info{queue="q", instance="a"}', values: 1x5 stale}
      - {series: 'recrawl_queue_info{queue="q", instance="b"}', values: 1x30 stale}
    promql_expr_test:
      - {expr: 'ALERTS{alertname="RecrawlAbsent"}', eval_time: 25m, exp_samples: []}
      - expr: count(ALERTS{alertname="RecrawlAbsent", alertstate="firing"})
        eval_time: 45m
        exp_samples: [{labels: "{}", value: 1}]

  - name: each queue's daemon is missed on its own, and is still missed days later
    interval: 5m
    input_series:
      - {series: 'recrawl_queue_info{job="pods", queue="news", instance="a"}', values: 1x2 stale}
      - {series: 'recrawl_queue_info{job="pods", queue="shops", instance="b"}', values: 1x600}
    promql_expr_test:
      - {expr: 'ALERTS{alertname="RecrawlAbsent"}', eval_time: 10m, exp_samples: []}
      - expr: count by (queue) (ALERTS{alertname="RecrawlAbsent", alertstate="firing"})
        eval_time: 49h
        exp_samples: [{labels: '{queue="news"}', value: 1}]
    alert_rule_test:
      - alertname: RecrawlAbsent
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: pods, queue: news, severity: critical}
            exp_annotations:
              summary: "Queue news: no recrawl daemon is being scraped."
              action: Read the service's log. Exit status 2 means a wrong setting.
              runbook_url: docs/troubleshooting.md#no-daemon-is-running

  - name: a queue that the same target now serves under another label is not absent
    interval: 1m
    input_series:
      - {series: 'recrawl_queue_info{job="q", instance="a", queue="old-host/crawl/urls"}', values: 1x5 stale}
      - {series: 'recrawl_queue_info{job="q", instance="a", queue="new-host/crawl/urls"}', values: _x6 1x60}
    promql_expr_test:
      - {expr: 'ALERTS{alertname="RecrawlAbsent"}', eval_time: 45m, exp_samples: []}

  - name: a daemon that was never scraped is absent too
    interval: 1m
    input_series:
      - {series: 'up{job="news", instance="a"}', values: 0x30}
    alert_rule_test:
      - alertname: RecrawlAbsent
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No recrawl daemon is being scraped.
              action: Read the service's log. Exit status 2 means a wrong setting.
              runbook_url: docs/troubleshooting.md#no-daemon-is-running

  - name: a pause of over a day alerts, also across a restart, and one that was ended does not
    interval: 5m
    input_series:
      - {series: 'recrawl_queue_info{job="q", instance="old", queue="q"}', values: 1x620}
      - {series: 'recrawl_queue_info{job="q", instance="new", queue="q"}', values: 1x620}
      - {series: 'recrawl_job_paused{job="q", instance="old", job_name="prune"}', values: 0 1x100 stale}
      - {series: 'recrawl_job_paused{job="q", instance="new", job_name="prune"}', values: _x105 1x220}
      - {series: 'recrawl_job_paused{job="q", instance="old", job_name="reset"}', values: 0 1x100 stale}
      - {series: 'recrawl_job_paused{job="q", instance="new", job_name="reset"}', values: _x105 0x20 1x200}
    promql_expr_test:
      - {expr: 'ALERTS{alertname="RecrawlPauseForgotten"}', eval_time: 23h, exp_samples: []}
      - expr: count by (job, job_name) (ALERTS{alertname="RecrawlPauseForgotten", alertstate="firing"})
        eval_time: 25h
        exp_samples: [{labels: '{job="q", job_name="prune"}', value: 1}]

  - name: daemons that disagree alert once, and a rolling restart does not
    interval: 1m
    input_series:
      - {series: 'recrawl_queue_info{job="split", instance="a", queue="split"}', values: 1x620}
      - {series: 'recrawl_queue_info{job="split", instance="b", queue="split"}', values: 1x620}
      - {series: 'recrawl_queue_info{job="rolling", instance="c", queue="rolling"}', values: 1x620}
      - {series: 'recrawl_settings_conflict{job="split", instance="a"}', values: 0 1x30}
      - {series: 'recrawl_settings_conflict{job="split", instance="b"}', values: 0 1x30}
      - {series: 'recrawl_settings_conflict{job="rolling", instance="c"}', values: 0x10 1x5 0x15}
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="RecrawlSettingsConflict", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{job="split"}', value: 1}]

  - name: dropped log lines alert for an hour
    interval: 1m
    input_series:
      - {series: 'recrawl_queue_info{job="q", instance="blocked", queue="q"}', values: 1x620}
      - {series: 'recrawl_queue_info{job="q", instance="fine", queue="q"}', values: 1x620}
      - {series: 'recrawl_log_lines_dropped_total{job="q", instance="blocked"}', values: 0x5 40x90}
      - {series: 'recrawl_log_lines_dropped_total{job="q", instance="fine"}', values: 0x95}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="RecrawlLogLinesDropped", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="blocked"}', value: 1}]
      - {expr: 'ALERTS{alertname="RecrawlLogLinesDropped"}', eval_time: 80m, exp_samples: []}

  - name: a failing SQL job alerts under its own name, in its own queue
    interval: 1m
    input_series:
      - {series: 'recrawl_queue_info{job="news", queue="news"}', values: 1x620}
      - {series: 'recrawl_queue_info{job="shops", queue="shops"}', values: 1x620}
      - {series: 'recrawl_job_failing{job="news", job_name="rescue"}', values: 1x30}
      - {series: 'recrawl_job_failing{job="shops", job_name="rescue"}', values: 0x30}
    alert_rule_test:
      - alertname: RecrawlRunsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: news, queue: news, job_name: rescue, severity: warning}
            exp_annotations:
              summary: "Queue news: the job rescue has failed or hangs, and has not succeeded since."
              action: The error in `recrawl history` names the cause and the remedy.
              runbook_url: docs/troubleshooting.md#a-job-keeps-failing

  - name: a stuck queue alerts, but not a growing or an empty one
    interval: 5m
    input_series:
      - {series: 'recrawl_queue_info{job="stuck", queue="stuck"}', values: 1x620}
      - {series: 'recrawl_queue_info{job="growing", queue="growing"}', values: 1x620}
      - {series: 'recrawl_queue_info{job="empty", queue="empty"}', values: 1x620}
      - {series: 'recrawl_urls{job="stuck", state="pending"}', values: 500x100}
      - {series: 'recrawl_urls{job="stuck", state="visited"}', values: 900x100}
      - {series: 'recrawl_urls{job="growing", state="pending"}', values: 500+9x100}
      - {series: 'recrawl_urls{job="growing", state="visited"}', values: 900+5x100}
      - {series: 'recrawl_urls{job="empty", state="pending"}', values: 0x100}
      - {series: 'recrawl_urls{job="empty", state="visited"}', values: 900x100}
    promql_expr_test:
      - {expr: 'ALERTS{alertname="RecrawlQueueNotDraining"}', eval_time: 5h, exp_samples: []}
      - expr: count by (job) (ALERTS{alertname="RecrawlQueueNotDraining", alertstate="firing"})
        eval_time: 7h
        exp_samples: [{labels: '{job="stuck"}', value: 1}]

  - name: a stalled crawler alerts
    interval: 5m
    input_series:
      - {series: 'recrawl_queue_info{job="stalled", queue="stalled"}', values: 1x620}
      - {series: 'recrawl_queue_info{job="working", queue="working"}', values: 1x620}
      - {series: 'recrawl_crawler_stalled{job="stalled"}', values: 0x3 1x10}
      - {series: 'recrawl_crawler_stalled{job="working"}', values: 0x14}
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="RecrawlCrawlerStalled", alertstate="firing"})
        eval_time: 1h
        exp_samples: [{labels: '{job="stalled"}', value: 1}]

  - name: a wave of parking alerts, and a steady heap does not
    interval: 5m
    input_series:
      - {series: 'recrawl_queue_info{job="wave", queue="wave"}', values: 1x620}
      - {series: 'recrawl_queue_info{job="heap", queue="heap"}', values: 1x620}
      - {series: 'recrawl_urls_held{job="wave", reason="parked"}', values: 50x290 2000x20}
      - {series: 'recrawl_urls{job="wave", state="skipped"}', values: 10000x310}
      - {series: 'recrawl_urls_held{job="heap", reason="parked"}', values: 5000x290 5200x20}
      - {series: 'recrawl_urls{job="heap", state="skipped"}', values: 10000x310}
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="RecrawlManyUrlsParked", alertstate="firing"})
        eval_time: 25h
        exp_samples: [{labels: '{job="wave"}', value: 1}]

  - name: cooldowns that hold most URLs for days alert
    interval: 5m
    input_series:
      - {series: 'recrawl_queue_info{job="long", queue="long"}', values: 1x620}
      - {series: 'recrawl_queue_info{job="short", queue="short"}', values: 1x620}
      - {series: 'recrawl_urls_held{job="long", reason="cooldown"}', values: 900x600}
      - {series: 'recrawl_urls{job="long", state="skipped"}', values: 1000x600}
      - {series: 'recrawl_urls_held{job="short", reason="cooldown"}', values: 900x288 10x312}
      - {series: 'recrawl_urls{job="short", state="skipped"}', values: 1000x600}
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="RecrawlMostUrlsCooling", alertstate="firing"})
        eval_time: 49h
        exp_samples: [{labels: '{job="long"}', value: 1}]

  - name: a catch-up after three days of downtime counts once, also with two replicas
    interval: 5m
    input_series:
      - {series: 'recrawl_queue_info{job="q", instance="a", queue="q"}', values: 1x12 stale _x863 1x400}
      - {series: 'recrawl_queue_info{job="q", instance="b", queue="q"}', values: 1x12 stale _x863 1x400}
      - {series: 'recrawl_history_rows_affected_total{job="q", instance="a", job_name="reset"}', values: 500x12 stale _x863 600x400}
      - {series: 'recrawl_history_rows_affected_total{job="q", instance="b", job_name="reset"}', values: 500x12 stale _x863 500 600x399}
      - {series: 'recrawl_history_runs_total{job="q", instance="a", job_name="reset", status="success"}', values: 5x12 stale _x863 6x400}
    promql_expr_test:
      - {expr: 'sum(recrawl:rows:1d)', eval_time: 1h, exp_samples: [{labels: '{}', value: 0}]}
      - {expr: 'sum(recrawl:rows:1h)', eval_time: 3d1h30m, exp_samples: [{labels: '{}', value: 100}]}
      - {expr: 'sum(recrawl:rows:1d)', eval_time: 3d12h, exp_samples: [{labels: '{}', value: 100}]}
      - {expr: 'sum(recrawl:runs:1h)', eval_time: 3d1h30m, exp_samples: [{labels: '{}', value: 1}]}
      - {expr: 'sum(recrawl:runs:1d)', eval_time: 3d12h, exp_samples: [{labels: '{}', value: 1}]}
      - {expr: 'sum(recrawl:rows:1d)', eval_time: 4d3h, exp_samples: [{labels: '{}', value: 0}]}

  - name: a restored dump releases nothing, and what follows it counts
    interval: 5m
    input_series:
      - {series: 'recrawl_queue_info{job="q", queue="q"}', values: 1x60}
      - {series: 'recrawl_history_rows_affected_total{job="q", job_name="reset"}', values: 600x12 500x23 530x23}
      - {series: 'recrawl_job_last_success_timestamp_seconds{job="q", job_name="reset"}', values: 600x60}
    promql_expr_test:
      - {expr: 'sum(recrawl:rows:1d)', eval_time: 2h, exp_samples: [{labels: '{}', value: 0}]}
      - {expr: 'sum(recrawl:rows:1d)', eval_time: 4h, exp_samples: [{labels: '{}', value: 30}]}
      - {expr: 'sum(recrawl:seconds_since_success)', eval_time: 1h, exp_samples: [{labels: '{}', value: 3000}]}

  - name: a jump of the backlog alerts, also after downtime, but its daily growth and a first day do not
    interval: 5m
    input_series:
      - {series: 'recrawl_queue_info{job="jump", queue="jump"}', values: 1x700}
      - {series: 'recrawl_urls{job="jump", state="skipped"}', values: 11000x500 stale _x75 51000x100}
      - {series: 'recrawl_queue_info{job="daily", queue="daily"}', values: 1x700}
      - {series: 'recrawl_urls{job="daily", state="skipped"}', values: 0+200x287 0+200x287 0+200x100}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertname="RecrawlBacklogJumped"}[2d])', eval_time: 2d, exp_samples: []}
      - expr: count by (queue) (ALERTS{alertname="RecrawlBacklogJumped", alertstate="firing"})
        eval_time: 2d1h
        exp_samples: [{labels: '{queue="jump"}', value: 1}]
