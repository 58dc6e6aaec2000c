# For `promtool test rules`.
rule_files: [chart/files/alerts.yaml]
tests:
  - name: a lasting fault warns, a policy informs, and a single, slow or inbound failure is silent
    interval: 1m
    input_series:
      - series: probe_finding_active{instance="a",cause="veth-mac-stale",target="api",client_namespace="shop",client_pod="web-0"}
        values: 1x20
      - series: probe_finding_active{instance="b",cause="veth-mac-stale",target="api"}
        values: 1x20
      - series: probe_finding_active{instance="a",cause="imds-hop-limit",target="imds",client_namespace="shop",client_pod="web-0"}
        values: 1x20
      - series: probe_finding_active{instance="a",cause="no-reply",target="api",client_namespace="shop",client_pod="web-0"}
        values: 1x6 stale
      - series: probe_finding_active{instance="b",cause="provider-id-invalid",target="cluster"}
        values: 1x20
      - {series: 'probe_finding_active{instance="a",cause="slow",target="api"}', values: 1x20}
      - {series: 'probe_finding_active{instance="a",cause="misrouted",target="inbound"}', values: 1x20}
      - {series: 'probe_finding_active{instance="a",cause="firewall-drop",target="inbound"}', values: 1x20}
      - {series: 'probe_pods_cut_off{instance="a",target="api"}', values: 1x20}
      - {series: 'probe_pods_cut_off{instance="b",target="api"}', values: 1x5 0x15}
    alert_rule_test:
      - eval_time: 11m
        alertname: ProbeRequestsFail
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, cause: veth-mac-stale, target: api, client_namespace: shop, client_pod: web-0}
            exp_annotations:
              summary: "Requests from shop/web-0 on a to api keep failing: veth-mac-stale"
              description: Run `kubectl probe findings --node a`.
              runbook_url: docs/causes.md#veth-mac-stale
          - exp_labels: {severity: warning, instance: b, cause: veth-mac-stale, target: api}
            exp_annotations:
              summary: "Requests from b to api keep failing: veth-mac-stale"
              description: Run `kubectl probe findings --node b`.
              runbook_url: docs/causes.md#veth-mac-stale
      - eval_time: 11m
        alertname: ProbeRequestsBlocked
        exp_alerts:
          - exp_labels: {severity: info, instance: a, cause: imds-hop-limit, target: imds, client_namespace: shop, client_pod: web-0}
            exp_annotations:
              summary: "Requests from shop/web-0 on a to imds are blocked: imds-hop-limit"
              description: If it is on purpose, add it to `expect`.
              runbook_url: docs/causes.md#imds-hop-limit
      - eval_time: 11m
        alertname: ProbeNodeCutOff
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, target: api}
            exp_annotations:
              summary: No pod on a gets through to api
              description: Run `kubectl probe findings --node a`.
              runbook_url: docs/kubernetes.md#a-node-that-is-cut-off
      - eval_time: 11m
        alertname: ProbeNodeMisregistered
        exp_alerts:
          - exp_labels: {severity: warning, instance: b, cause: provider-id-invalid}
            exp_annotations:
              summary: "b has a fault that only looks like the network: provider-id-invalid"
              runbook_url: docs/causes.md#provider-id-invalid

  - name: a silent resolver warns, and unknown names and a rare loss do not
    interval: 1m
    input_series:
      - {series: 'probe_dns_queries_total{instance="a",target="dns",resolver="dead:53",outcome="silent"}', values: 0+60x20}
      - {series: 'probe_dns_queries_total{instance="a",target="dns",resolver="dead:53",outcome="untracked"}', values: 0+9000x20}
      - {series: 'probe_dns_queries_total{instance="a",target="dns",resolver="well:53",outcome="nxdomain"}', values: 0+600x20}
      - {series: 'probe_dns_queries_total{instance="a",target="dns",resolver="well:53",outcome="silent"}', values: 0+6x20}
    alert_rule_test:
      - eval_time: 7m
        alertname: ProbeDnsFails
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, target: dns, resolver: "dead:53"}
            exp_annotations:
              summary: 100% of the queries from a to dead:53 fail
              runbook_url: docs/reference.md#dns

  - name: only a table that has a limit can be nearly full
    interval: 1m
    input_series:
      - {series: 'probe_conntrack_entries{instance="full"}', values: 950x20}
      - {series: 'probe_conntrack_limit{instance="full"}', values: 1000x20}
      - {series: 'probe_conntrack_entries{instance="roomy"}', values: 500x20}
      - {series: 'probe_conntrack_limit{instance="roomy"}', values: 1000x20}
      - {series: 'probe_conntrack_entries{instance="unlimited"}', values: 950x20}
      - {series: 'probe_conntrack_limit{instance="unlimited"}', values: 0x20}
    alert_rule_test:
      - eval_time: 11m
        alertname: ProbeConntrackNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning, instance: full}
            exp_annotations:
              summary: The conntrack table of full is 95% full
              runbook_url: docs/causes.md#conntrack-full

  - name: a probe that is down, confined or without eBPF is blind, but not an old kernel or another job
    interval: 1m
    input_series:
      - {series: 'probe_node_info{job="probe",instance="old"}', values: 1x30}
      - {series: 'probe_hook_available{job="probe",instance="old",hook="drop_reasons"}', values: 0x30}
      - {series: 'probe_hook_available{job="probe",instance="locked",hook="ebpf"}', values: 0x30}
      - {series: 'probe_blind{job="probe",instance="old"}', values: 0x30}
      - {series: 'probe_blind{job="probe",instance="confined"}', values: 1x30}
      - {series: 'up{job="probe",instance="down"}', values: 0x30}
      - {series: 'up{job="other",instance="stranger"}', values: 0x30}
      - {series: 'probe_events_lost_total{job="probe",instance="old"}', values: 7x30}
      - {series: 'probe_events_lost_total{job="probe",instance="busy"}', values: 0+9x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: ProbeBlind
        exp_alerts:
          - exp_labels: {severity: warning, instance: confined}
            exp_annotations:
              summary: probe on confined cannot see, so its silence proves nothing
              runbook_url: docs/kubernetes.md#when-probe-is-blind
          - exp_labels: {severity: warning, instance: down}
            exp_annotations:
              summary: probe on down cannot see, so its silence proves nothing
              runbook_url: docs/kubernetes.md#when-probe-is-blind
          - exp_labels: {severity: warning, instance: locked}
            exp_annotations:
              summary: probe on locked cannot see, so its silence proves nothing
              runbook_url: docs/kubernetes.md#when-probe-is-blind
      - eval_time: 20m
        alertname: ProbeLosesEvents
        exp_alerts:
          - exp_labels: {severity: info, instance: busy}
            exp_annotations:
              summary: probe on busy loses events, so some failures go unexplained
              runbook_url: docs/kubernetes.md#when-probe-is-blind
