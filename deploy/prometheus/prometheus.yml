global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [recording.yml, alerts.yml]

# Docker's DNS gives one address for each of a service's containers.
scrape_configs:
  - job_name: mvt-learner
    dns_sd_configs:
      - { names: [learner], type: A, port: 9108, refresh_interval: 10s }
  - job_name: mvt-worker
    dns_sd_configs:
      - { names: [worker], type: A, port: 8080, refresh_interval: 10s }
  - job_name: mvt-ingest
    dns_sd_configs:
      - { names: [ingest], type: A, port: 9109, refresh_interval: 10s }
