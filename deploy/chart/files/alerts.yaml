groups:
  - name: probe
    rules:
      # A finding stays active for six minutes, so these need a failure that comes again.
      - alert: ProbeRequestsFail
        expr: >-
          max by (instance, cause, target, client_namespace, client_pod) (probe_finding_active{target!~"cluster|inbound",
          cause!~"slow|imds-hop-limit|imds-refused|firewall-drop|tc-drop"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Requests from {{ with $labels.client_pod }}{{ $labels.client_namespace }}/{{ . }} on {{ end }}{{ $labels.instance }} to {{ $labels.target }} keep failing: {{ $labels.cause }}"
          description: "Run `kubectl probe findings --node {{ $labels.instance }}`."
          runbook_url: docs/causes.md#{{ $labels.cause }}
      - alert: ProbeRequestsBlocked
        expr: >-
          max by (instance, cause, target, client_namespace, client_pod)
          (probe_finding_active{target!="inbound",cause=~"imds-hop-limit|imds-refused|firewall-drop|tc-drop"})
        for: 10m
        labels:
          severity: info
        annotations:
          summary: "Requests from {{ with $labels.client_pod }}{{ $labels.client_namespace }}/{{ . }} on {{ end }}{{ $labels.instance }} to {{ $labels.target }} are blocked: {{ $labels.cause }}"
          description: "If it is on purpose, add it to `expect`."
          runbook_url: docs/causes.md#{{ $labels.cause }}
      # Whatever the cause, even a policy.
      - alert: ProbeNodeCutOff
        expr: max by (instance, target) (probe_pods_cut_off) == 1
        for: 7m
        labels:
          severity: critical
        annotations:
          summary: "No pod on {{ $labels.instance }} gets through to {{ $labels.target }}"
          description: "Run `kubectl probe findings --node {{ $labels.instance }}`."
          runbook_url: docs/kubernetes.md#a-node-that-is-cut-off
      # This needs no diagnosis, so it also fires where the cause stays unknown.
      - alert: ProbeDnsFails
        expr: >-
          sum by (instance, target, resolver) (rate(probe_dns_queries_total{outcome=~"silent|dropped|servfail|refused"}[5m]))
          / sum by (instance, target, resolver) (rate(probe_dns_queries_total{outcome!="untracked"}[5m])) > 0.25
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the queries from {{ $labels.instance }} to {{ $labels.resolver }} fail"
          runbook_url: docs/reference.md#dns
      - alert: ProbeNodeMisregistered
        expr: max by (instance, cause) (probe_finding_active{target="cluster"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has a fault that only looks like the network: {{ $labels.cause }}"
          runbook_url: docs/causes.md#{{ $labels.cause }}
      - alert: ProbeConntrackNearlyFull
        expr: max by (instance) (probe_conntrack_entries / (probe_conntrack_limit > 0)) > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The conntrack table of {{ $labels.instance }} is {{ $value | humanizePercentage }} full"
          runbook_url: docs/causes.md#conntrack-full
      - alert: ProbeBlind
        expr: >-
          max by (instance) (probe_hook_available{hook=~"ebpf|kfree_skb"} == 0
          or probe_target_known{target="api"} == 0 or probe_blind == 1
          or (up == 0 and on (job) last_over_time(probe_node_info[1d])))
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "probe on {{ $labels.instance }} cannot see, so its silence proves nothing"
          runbook_url: docs/kubernetes.md#when-probe-is-blind
      - alert: ProbeLosesEvents
        expr: sum by (instance) (increase(probe_events_lost_total[10m])) > 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "probe on {{ $labels.instance }} loses events, so some failures go unexplained"
          runbook_url: docs/kubernetes.md#when-probe-is-blind
