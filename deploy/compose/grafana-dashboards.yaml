apiVersion: 1
providers:
  - name: mongoroll
    type: file
    options:
      path: /etc/grafana/dashboards
