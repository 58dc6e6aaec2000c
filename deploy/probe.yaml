# Made from the chart by `cargo xtask manifest`.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: probe
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: probe
    app.kubernetes.io/instance: "probe"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: probe-kube-system
  labels:
    app.kubernetes.io/name: probe
    app.kubernetes.io/instance: "probe"
rules:
  # The daemon gets its own Node and NodeClaim. It lists them only if one is missing.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list]
  - apiGroups: [karpenter.sh]
    resources: [nodeclaims]
    verbs: [get, list]
  # Those of a target, when an endpoint has failed or the node's rules name none.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
  # A target's Service, where the node's rules do not name it.
  - apiGroups: [""]
    resources: [services]
    verbs: [get]
  # The two pods of a dropped request, their namespaces, and the policies there. A pod on another
  # node is found by its address, which takes a list. So does quoting the cloud controller's state.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: probe-kube-system
  labels:
    app.kubernetes.io/name: probe
    app.kubernetes.io/instance: "probe"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: probe-kube-system
subjects:
  - kind: ServiceAccount
    name: probe
    namespace: "kube-system"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: probe
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: probe
    app.kubernetes.io/instance: "probe"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: probe
      app.kubernetes.io/instance: "probe"
  updateStrategy:
    rollingUpdate:
      # Pods on sick nodes are never ready, and must not hold up the rest.
      maxUnavailable: 25%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: probe
        app.kubernetes.io/instance: "probe"
    spec:
      hostNetwork: true
      hostPID: true
      # The node's own resolver, since cluster DNS may be what is broken.
      dnsPolicy: Default
      enableServiceLinks: false
      serviceAccountName: probe
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
      tolerations:
      - operator: Exists
      containers:
        - name: probe
          image: "localhost/probe:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - daemon
            - --output=json
            - --listen=127.0.0.1:9654
          env:
            - name: PROBE_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: PROBE_HOST_ROOT
              value: "/host"
          ports:
            - name: metrics
              containerPort: 9654
          livenessProbe:
            httpGet:
              host: 127.0.0.1
              path: /healthz
              port: metrics
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet:
              host: 127.0.0.1
              path: /readyz
              port: metrics
            timeoutSeconds: 10
          resources:
            limits:
              cpu: "1"
              memory: 256Mi
            requests:
              cpu: 10m
              memory: 48Mi
          securityContext:
            runAsUser: 0
            privileged: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            appArmorProfile:
              type: Unconfined
            capabilities:
              drop: [ALL]
              add:
                - SYS_ADMIN # to enter pods' network namespaces; it includes BPF and PERFMON
                - NET_ADMIN # to read rulesets and conntrack
                - NET_RAW # for the sockets that carry the uplinks' filter
                - NET_BROADCAST # to hear of changes inside pods
                - SYS_PTRACE # to find pods' namespaces in /proc
                - DAC_READ_SEARCH # to read the environments of pods that do not run as root
                - SYSLOG # for kernel symbols, which say where a packet was dropped
                - SYS_RESOURCE # to raise the locked-memory limit before Linux 5.11
          volumeMounts:
            - name: host
              mountPath: /host
              readOnly: true
              # A private copy of the mounts would keep dead pods' volumes and namespaces alive.
              mountPropagation: HostToContainer
      volumes:
        - name: host
          hostPath:
            path: /
            type: Directory
