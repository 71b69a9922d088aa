# Prometheus alert rules for srpinit. They expect the job name "srpinit". See docs/monitoring.md.
groups:
  - name: srpinit
    rules:
      - alert: SRPStorageFailed
        expr: srpinit_health_cause == 2
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "SRP storage on {{ $labels.instance }} has failed: {{ $labels.cause }}"
          description: Run `srpinit status` on the host for the cause and the next step.

      # A drain also leaves fewer paths than `paths:` asks for. A path that fails meanwhile has a cause of its own.
      - alert: SRPStorageDegraded
        expr: >-
          srpinit_health_cause{cause!~"drained|config_broken"} == 1
          unless (srpinit_health_cause{cause="too_few_paths"} and ignoring (cause) srpinit_health_cause{cause="drained"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "SRP storage on {{ $labels.instance }} is degraded: {{ $labels.cause }}"
          description: Run `srpinit status` on the host for the cause and the next step.

      - alert: SRPPathDown
        expr: srpinit_path_up == 0 unless srpinit_path_drained == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The path from {{ $labels.local_port }} on {{ $labels.instance }} to {{ $labels.target_port }} is down"
          description: Run `srpinit doctor` on the host.

      - alert: SRPPathFlapping
        expr: increase(srpinit_path_reconnects_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "The path from {{ $labels.local_port }} on {{ $labels.instance }} to {{ $labels.target_port }} keeps reconnecting"
          description: Run `srpinit doctor` on the host, and check the cables and the MTU.

      - alert: SRPPathLeftDrained
        expr: srpinit_path_drained == 1
        for: 4h
        labels: {severity: warning}
        annotations:
          summary: "The path from {{ $labels.local_port }} on {{ $labels.instance }} to {{ $labels.target_port }} has been drained for 4 hours"
          description: If the maintenance is over, run `srpinit login` with the drained port.

      # One error is normal: the kernel also counts the notice that a LUN has been added or resized.
      - alert: SRPIOErrors
        expr: rate(srpinit_io_errors_total[5m]) > 0 and srpinit_disk_path_up == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Commands to {{ $labels.target }}/{{ $labels.lun }} on {{ $labels.instance }} keep failing"
          description: Run `srpinit stats` on the host, and read the kernel's log and the target's.

      - alert: SRPSlowIO
        expr: >-
          sum without (direction) (rate(srpinit_io_latency_seconds_total[5m]))
          / sum without (direction) (rate(srpinit_io_requests_total[5m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.target }}/{{ $labels.lun }} on {{ $labels.instance }} take over 500 ms"
          description: Compare the paths with `srpinit stats --watch`. If all are slow, look at the target.

      - alert: SRPConfigBroken
        expr: srpinit_config_ok == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "srpinit on {{ $labels.instance }} cannot use its config file"
          description: Run `srpinit up --dry-run` on the host for the error. The next boot would attach nothing.

      - alert: SRPMetricsMissing
        expr: up{job="srpinit"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "srpinit on {{ $labels.instance }} does not answer Prometheus"
          description: No other alert can fire for this host. Run `systemctl status srpinit` there.
