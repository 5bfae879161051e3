# Alert rules for Prometheus: name this file under `rule_files`. docs/monitoring.md has the metrics.
groups:
  - name: kvbaton
    rules:
      - alert: KvbatonUnreachable
        expr: up{job="kvbaton"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer."}
      - alert: KvbatonDown
        expr: kvbaton_state{state="down"} == 1
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "No worker of {{ $labels.instance }} can serve."}
      - alert: KvbatonDegraded
        expr: kvbaton_state{state="degraded"} == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has lacked a worker for longer than a restart takes."}
      - alert: KvbatonLosingWorkers
        expr: increase(kvbaton_lost_workers_total[15m]) > 2
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} keeps losing workers. `kvbaton status` says why."}
      - alert: KvbatonMissingSlo
        expr: >-
          sum by (instance) (rate(kvbaton_slo_requests_total{verdict="late"}[5m]))
          / sum by (instance) (rate(kvbaton_slo_requests_total[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.instance }} break `slo`."}
      - alert: KvbatonStreamsWaiting
        expr: kvbaton_longest_stream_wait_seconds > 30
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "Streams on {{ $labels.instance }} stand still. It may need more decode workers or KV memory."}
      - alert: KvbatonTurningAway
        expr: sum by (instance, reason) (rate(kvbaton_refused_requests_total{reason=~"overloaded|disk_full"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} refuses requests: {{ $labels.reason }}."}
      - alert: KvbatonRequestsFailing
        expr: sum by (instance, reason) (increase(kvbaton_failed_requests_total{reason!="rules"}[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: "Requests to {{ $labels.instance }} fail: {{ $labels.reason }}."}
      - alert: KvbatonTransfersFailing
        expr: increase(kvbaton_failed_transfers_total[10m]) > 10
        labels: {severity: warning}
        annotations: {summary: "KV transfers on {{ $labels.instance }} fail, so prompts are computed twice."}
