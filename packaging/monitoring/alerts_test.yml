# Run with `promtool test rules alerts_test.yml`. In each case, only the host "bad" may alert.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a failure alerts after a minute, until it ends
    interval: 1m
    input_series:
      - series: srpinit_health_cause{instance="bad",cause="lun_gone",target="a"}
        values: 2x9 stale
      - series: srpinit_health_cause{instance="brief",cause="lun_gone",target="a"}
        values: 2 stale
      - series: srpinit_health_cause{instance="degraded",cause="path_down",target="a"}
        values: 1x15
    alert_rule_test:
      - {eval_time: 0m, alertname: SRPStorageFailed, exp_alerts: []}
      - eval_time: 2m
        alertname: SRPStorageFailed
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, cause: lun_gone, target: a}
            exp_annotations:
              summary: "SRP storage on bad has failed: lun_gone"
              description: Run `srpinit status` on the host for the cause and the next step.
      - {eval_time: 11m, alertname: SRPStorageFailed, exp_alerts: []}

  - name: a lasting loss of redundancy alerts, but a drain does not
    interval: 1m
    input_series:
      - series: srpinit_health_cause{instance="bad",cause="too_few_paths",target="a"}
        values: 1x9 stale
      - series: srpinit_health_cause{instance="brief",cause="path_down",target="a"}
        values: 1x3 stale
      - series: srpinit_health_cause{instance="drained",cause="drained",target="a"}
        values: 1x15
      - series: srpinit_health_cause{instance="drained",cause="too_few_paths",target="a"}
        values: 1x15
      - series: srpinit_health_cause{instance="has_its_own_alert",cause="config_broken"}
        values: 1x15
      - series: srpinit_health_cause{instance="failed",cause="lun_gone",target="a"}
        values: 2x15
    alert_rule_test:
      - {eval_time: 4m, alertname: SRPStorageDegraded, exp_alerts: []}
      - eval_time: 6m
        alertname: SRPStorageDegraded
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, cause: too_few_paths, target: a}
            exp_annotations:
              summary: "SRP storage on bad is degraded: too_few_paths"
              description: Run `srpinit status` on the host for the cause and the next step.
      - {eval_time: 11m, alertname: SRPStorageDegraded, exp_alerts: []}

  - name: a path that stays down alerts, unless it is drained
    interval: 1m
    input_series:
      - series: srpinit_path_up{instance="bad",target="a",local_port="ib0",target_port="t1"}
        values: 0x9 1x5
      - series: srpinit_path_drained{instance="bad",target="a",local_port="ib0",target_port="t1"}
        values: 0x15
      - series: srpinit_path_up{instance="brief",target="a",local_port="ib0",target_port="t1"}
        values: 0x3 1x11
      - series: srpinit_path_drained{instance="brief",target="a",local_port="ib0",target_port="t1"}
        values: 0x15
      - series: srpinit_path_up{instance="drained",target="a",local_port="ib0",target_port="t1"}
        values: 0x15
      - series: srpinit_path_drained{instance="drained",target="a",local_port="ib0",target_port="t1"}
        values: 1x15
    alert_rule_test:
      - {eval_time: 4m, alertname: SRPPathDown, exp_alerts: []}
      - eval_time: 6m
        alertname: SRPPathDown
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, target: a, local_port: ib0, target_port: t1}
            exp_annotations:
              summary: "The path from ib0 on bad to t1 is down"
              description: Run `srpinit doctor` on the host.
      - {eval_time: 11m, alertname: SRPPathDown, exp_alerts: []}

  - name: repeated reconnects alert, but one does not, and nor does a restart
    interval: 1m
    input_series:
      - series: srpinit_path_reconnects_total{instance="bad",target="a",local_port="ib0",target_port="t1"}
        values: 0+2x10 20x30
      - series: srpinit_path_reconnects_total{instance="once",target="a",local_port="ib0",target_port="t1"}
        values: 7x4 8x35
      - series: srpinit_path_reconnects_total{instance="restarted",target="a",local_port="ib0",target_port="t1"}
        values: 50x4 0x35
    alert_rule_test:
      - {eval_time: 1m, alertname: SRPPathFlapping, exp_alerts: []}
      - eval_time: 10m
        alertname: SRPPathFlapping
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, target: a, local_port: ib0, target_port: t1}
            exp_annotations:
              summary: "The path from ib0 on bad to t1 keeps reconnecting"
              description: Run `srpinit doctor` on the host, and check the cables and the MTU.
      - {eval_time: 30m, alertname: SRPPathFlapping, exp_alerts: []}

  - name: only a long drain alerts
    interval: 1m
    input_series:
      - series: srpinit_path_drained{instance="bad",target="a",local_port="ib0",target_port="t1"}
        values: 1x250 0x20
      - series: srpinit_path_drained{instance="maintained",target="a",local_port="ib0",target_port="t1"}
        values: 1x120 0x150
      - series: srpinit_path_drained{instance="idle",target="a",local_port="ib0",target_port="t1"}
        values: 0x270
    alert_rule_test:
      - {eval_time: 2h, alertname: SRPPathLeftDrained, exp_alerts: []}
      - {eval_time: 3h59m, alertname: SRPPathLeftDrained, exp_alerts: []}
      - eval_time: 4h1m
        alertname: SRPPathLeftDrained
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, target: a, local_port: ib0, target_port: t1}
            exp_annotations:
              summary: "The path from ib0 on bad to t1 has been drained for 4 hours"
              description: If the maintenance is over, run `srpinit login` with the drained port.
      - {eval_time: 4h15m, alertname: SRPPathLeftDrained, exp_alerts: []}

  - name: lasting errors alert, but not one burst, or those of a path that is down
    interval: 1m
    input_series:
      - series: srpinit_io_errors_total{instance="bad",target="a",local_port="ib0",target_port="t1",lun="0",wwid="w"}
        values: 0+1x20 20x20
      - series: srpinit_disk_path_up{instance="bad",target="a",local_port="ib0",target_port="t1",lun="0",wwid="w"}
        values: 1x40
      - series: srpinit_io_errors_total{instance="once",target="a",local_port="ib0",target_port="t1",lun="0",wwid="w"}
        values: 0 0 9x38
      - series: srpinit_disk_path_up{instance="once",target="a",local_port="ib0",target_port="t1",lun="0",wwid="w"}
        values: 1x40
      - series: srpinit_io_errors_total{instance="down",target="a",local_port="ib0",target_port="t1",lun="0",wwid="w"}
        values: 0+1x40
      - series: srpinit_disk_path_up{instance="down",target="a",local_port="ib0",target_port="t1",lun="0",wwid="w"}
        values: 0x40
    alert_rule_test:
      - {eval_time: 9m, alertname: SRPIOErrors, exp_alerts: []}
      - eval_time: 15m
        alertname: SRPIOErrors
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, target: a, local_port: ib0, target_port: t1, lun: "0", wwid: w}
            exp_annotations:
              summary: "Commands to a/0 on bad keep failing"
              description: Run `srpinit stats` on the host, and read the kernel's log and the target's.
      - {eval_time: 30m, alertname: SRPIOErrors, exp_alerts: []}

  - name: slow requests alert, but not many quick ones, or an idle disk
    interval: 1m
    input_series:
      - series: srpinit_io_latency_seconds_total{instance="bad",target="a",local_port="ib0",target_port="t1",lun="0",wwid="w",direction="read"}
        values: 0+100x25 2500+1x20
      - series: srpinit_io_requests_total{instance="bad",target="a",local_port="ib0",target_port="t1",lun="0",wwid="w",direction="read"}
        values: 0+100x45
      - series: srpinit_io_latency_seconds_total{instance="busy",target="a",local_port="ib0",target_port="t1",lun="0",wwid="w",direction="read"}
        values: 0+6000x45
      - series: srpinit_io_requests_total{instance="busy",target="a",local_port="ib0",target_port="t1",lun="0",wwid="w",direction="read"}
        values: 0+6000000x45
      - series: srpinit_io_latency_seconds_total{instance="idle",target="a",local_port="ib0",target_port="t1",lun="0",wwid="w",direction="read"}
        values: 5x45
      - series: srpinit_io_requests_total{instance="idle",target="a",local_port="ib0",target_port="t1",lun="0",wwid="w",direction="read"}
        values: 1x45
    alert_rule_test:
      - {eval_time: 14m, alertname: SRPSlowIO, exp_alerts: []}
      - eval_time: 20m
        alertname: SRPSlowIO
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, target: a, local_port: ib0, target_port: t1, lun: "0", wwid: w}
            exp_annotations:
              summary: "Requests to a/0 on bad take over 500 ms"
              description: Compare the paths with `srpinit stats --watch`. If all are slow, look at the target.
      - {eval_time: 35m, alertname: SRPSlowIO, exp_alerts: []}

  - name: a config file that stays broken alerts
    interval: 1m
    input_series:
      - series: srpinit_config_ok{instance="bad"}
        values: 0x9 1x5
      - series: srpinit_config_ok{instance="corrected"}
        values: 0x2 1x12
    alert_rule_test:
      - {eval_time: 4m, alertname: SRPConfigBroken, exp_alerts: []}
      - eval_time: 6m
        alertname: SRPConfigBroken
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "srpinit on bad cannot use its config file"
              description: Run `srpinit up --dry-run` on the host for the error. The next boot would attach nothing.
      - {eval_time: 11m, alertname: SRPConfigBroken, exp_alerts: []}

  - name: a daemon that stays silent alerts, but not a restart, or another job
    interval: 1m
    input_series:
      - series: up{instance="bad",job="srpinit"}
        values: 0x9 1x5
      - series: up{instance="restarted",job="srpinit"}
        values: 0 1x14
      - series: up{instance="other",job="node"}
        values: 0x15
    alert_rule_test:
      - {eval_time: 4m, alertname: SRPMetricsMissing, exp_alerts: []}
      - eval_time: 6m
        alertname: SRPMetricsMissing
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, job: srpinit}
            exp_annotations:
              summary: "srpinit on bad does not answer Prometheus"
              description: No other alert can fire for this host. Run `systemctl status srpinit` there.
      - {eval_time: 11m, alertname: SRPMetricsMissing, exp_alerts: []}
