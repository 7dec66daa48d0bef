# MongoDB, the proxy, Prometheus and Grafana, to try things out. Nothing asks for a password, so
# every port is published on loopback only.
name: mongoroll

services:
  mongodb:
    image: mongo:7.0
    command: [--replSet, rs0, --bind_ip_all]
    volumes:
      - data:/data/db
    healthcheck:
      # Its first run also makes the replica set.
      test:
        - CMD
        - mongosh
        - --quiet
        - --eval
        - >-
          if (!db.hello().setName) rs.initiate({_id: "rs0", members: [{_id: 0, host: "mongodb:27017"}]});
          quit(db.hello().isWritablePrimary ? 0 : 1)
      interval: 10s
      timeout: 10s
      start_period: 1m

  mongoroll:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    environment:
      MONGOROLL_UPSTREAM: mongodb://mongodb:27017/?replicaSet=rs0
    volumes:
      - ./proxy.toml:/etc/mongoroll/proxy.toml:ro
    ports:
      - 127.0.0.1:27018:27018
      - 127.0.0.1:9218:9218
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s
    restart: unless-stopped
    depends_on: [mongodb]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
    ports:
      - 127.0.0.1:9090:9090

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/mongoroll.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/mongoroll.yaml:ro
      - ../monitoring/dashboard.json:/etc/grafana/dashboards/mongoroll.json:ro
    ports:
      - 127.0.0.1:3000:3000

volumes:
  data:
