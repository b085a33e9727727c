global:
  scrape_interval: 30s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: recrawl
    static_configs:
      - targets: ["recrawl:9753"]
