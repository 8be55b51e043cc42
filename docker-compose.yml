# The whole system on one machine. Start it with `make up`, which writes the secrets to .env; see docs/deploy.md.
# Run Compose through deploy/compose, so that an old key that is exported in your shell cannot replace the one in .env.
name: mvt-stream

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  cap_drop: [ALL]
  logging: { driver: local }  # which rotates

x-product: &product
  <<: *service
  image: mvt-stream:local
  pull_policy: never
  read_only: true
  tmpfs: ["/tmp:mode=1777"]
  init: true
  environment: &kafka
    MVT_BOOTSTRAP_SERVERS: kafka:19092

x-health: &health
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 2m

x-after-setup: &after-setup
  setup: { condition: service_completed_successfully }

services:
  kafka:
    <<: *service
    image: apache/kafka:4.4.0
    environment:
      CLUSTER_ID: bXZ0LXN0cmVhbS1sb2NhbA
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:19093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: STACK
      KAFKA_LISTENERS: STACK://:19092,HOST://:9092,CONTROLLER://127.0.0.1:19093
      KAFKA_ADVERTISED_LISTENERS: STACK://kafka:19092,HOST://127.0.0.1:${KAFKA_PORT:-9092}
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: STACK:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 3
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_NUM_PARTITIONS: 3
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
    ports: ["127.0.0.1:${KAFKA_PORT:-9092}:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    stop_grace_period: 1m
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, "exec 3<> /dev/tcp/127.0.0.1/19092"]

  # Creates the topics, and starts or changes the experiment. It also builds the image that the others use.
  # A file that has not changed is not applied again, since that would undo edits made in the console.
  setup:
    <<: *product
    build: { context: ., dockerfile: deploy/Dockerfile }
    restart: "no"
    command: [apply, --queue, --if-changed, /applied, /experiment.toml]
    volumes:
      - type: bind
        source: ${EXPERIMENT_FILE:-./deploy/example.toml}
        target: /experiment.toml
        read_only: true
        bind: { create_host_path: false }
      - applied:/applied
    depends_on:
      kafka: { condition: service_healthy }

  learner:
    <<: *product
    command: [learn, --metrics-host, 0.0.0.0, --metrics-port, "9108"]
    depends_on: *after-setup
    stop_grace_period: 30s
    healthcheck:
      <<: *health
      test: [CMD, mvt-ready, "127.0.0.1:9108"]

  worker:
    <<: *product
    command: [serve, --host, 0.0.0.0, --port, "8080"]
    environment:
      <<: *kafka
      MVT_API_KEY: &key ${MVT_API_KEY:?run make up, which generates it}
    deploy:
      replicas: ${WORKERS:-2}
    depends_on: *after-setup
    stop_grace_period: 30s
    healthcheck:
      <<: *health
      test: [CMD, mvt-ready, "127.0.0.1:8080"]

  console:
    <<: *product
    command: [console, --host, 0.0.0.0, --port, "8090"]
    environment:
      <<: *kafka
      MVT_CONSOLE_KEY: ${MVT_CONSOLE_KEY:?run make up, which generates it}
      MVT_CONSOLE_READ_ONLY: ${CONSOLE_READ_ONLY:-false}
      MVT_WORKER_URL: http://127.0.0.1:${WORKER_PORT:-8080}
    ports: ["127.0.0.1:${CONSOLE_PORT:-8090}:8090"]
    depends_on: *after-setup
    healthcheck:
      <<: *health
      test: [CMD, mvt-ready, "127.0.0.1:8090", /healthz]

  # Runs once `make up SOURCES=FILE` has named a sources file.
  ingest:
    <<: *product
    profiles: [ingest]
    command: [ingest, /sources.toml, --metrics-host, 0.0.0.0, --metrics-port, "9109"]
    environment:
      <<: *kafka
      MVT_SCHEMA_REGISTRY: ${SCHEMA_REGISTRY:-}
    volumes:
      - type: bind
        source: ${SOURCES_FILE:-./deploy/sources/segment.toml}
        target: /sources.toml
        read_only: true
        bind: { create_host_path: false }
    depends_on: *after-setup
    stop_grace_period: 30s
    healthcheck:
      <<: *health
      test: [CMD, mvt-ready, "127.0.0.1:9109"]

  gateway:
    <<: *service
    image: haproxy:3.2-alpine
    command: [haproxy, -f, /usr/local/etc/haproxy/haproxy.cfg]
    read_only: true
    volumes: ["./deploy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    ports: ["127.0.0.1:${WORKER_PORT:-8080}:8080"]
    depends_on:
      worker: { condition: service_healthy }
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8080/readyz"]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=30d
      - --web.listen-address=0.0.0.0:9090
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *service
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run make up, which generates it}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/mvt-stream.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    volumes:
      - ./deploy/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    depends_on:
      prometheus: { condition: service_healthy }
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

  # Simulated visitors go to the example alone, so that they never teach a real experiment.
  example:
    <<: *product
    profiles: [traffic]
    restart: "no"
    command: [apply, --queue, --if-changed, /applied, /example.toml]
    volumes: [&example "./deploy/example.toml:/example.toml:ro", "applied:/applied"]
    depends_on: *after-setup

  traffic:
    <<: *product
    profiles: [traffic]
    command: [traffic, /example.toml, --url, "http://gateway:8080", --rate, "${TRAFFIC_RATE:-100}", --yes]
    environment:
      MVT_API_KEY: *key
    volumes: [*example]
    depends_on:
      example: { condition: service_completed_successfully }
      gateway: { condition: service_healthy }

volumes:
  kafka:
  applied:
  prometheus:
  grafana:
