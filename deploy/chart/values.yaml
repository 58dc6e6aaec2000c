image:
  # No registry has this image. Build and push it as docs/kubernetes.md says, and put its name here.
  repository: localhost/probe
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# To run only on suspect nodes, label them and select that label, such as `probe: suspect`.
nodeSelector: {}
affinity: {}
# The suspect node is often NotReady or not yet initialised.
tolerations:
  - operator: Exists
priorityClassName: ""
podAnnotations: {}

# The pod is on the host's network, so this port must be free on every node.
port: 9654
# Metrics name pods and the kernel, so they are served only on loopback until podMonitor.enabled is set. For another
# way of scraping, set this to false: they are then served on every address of the node.
loopbackOnly: null
# More destinations to watch, each as [NAME=][SCHEME://]WHERE, such as `orders=db.example.com:5432`,
# `svc/shop/cart` or `any`.
targets: []
# Explain each request that works, but takes at least this long, such as 500ms.
slow: ""
# Also watch the TCP connections to the node's pods and node ports.
inbound: false
# What is blocked on purpose, each as CAUSE[:TARGET[:POD]].
expect: []
# A folder on the node, such as /var/log/probe, for a recording of each new finding: 64 MiB at most.
recordDir: ""
# More settings, such as `PROBE_IMDS: none`. `kubectl exec ... probe check` gets them too.
env: {}

kubernetes:
  # Without this, the pod has no token and no RBAC: no Events, and no causes from Nodes and NodeClaims.
  enabled: true
  # Post findings as Events on the Pod and the Node.
  events: true
  # Set the Node's condition ProbeNetworkFault. This lets every daemon patch the status of every Node.
  nodeCondition: false
  # The API server's own URL, so that both work while the ClusterIP is broken.
  apiServer: ""

# Leaves room for a `probe check` beside the daemon; docs/performance.md has the measurements.
resources:
  requests:
    cpu: 10m
    memory: 48Mi
  limits:
    cpu: "1"
    memory: 256Mi

# A runtime's default AppArmor profile, as on Ubuntu, hides privileged pods' processes from probe.
appArmorUnconfined: true
# Where SELinux is enforcing, a type that may use eBPF and read the host: spc_t, or super_t on Bottlerocket.
seLinuxType: ""

# These two need the Prometheus operator. Give them the labels that your Prometheus selects.
podMonitor:
  enabled: false
  labels: {}
  interval: 30s
prometheusRule:
  enabled: false
  labels: {}
  # Where your copy of this project's docs folder can be read. Alerts link into it.
  docsUrl: docs

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
