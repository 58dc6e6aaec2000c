{{- if .Values.kubernetes.enabled }}
{{- $wide := printf "%s-%s" (include "probe.name" .) .Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "probe.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $wide }}
  labels:
    {{- include "probe.labels" . | nindent 4 }}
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
  {{- if .Values.kubernetes.events }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- end }}
  {{- if .Values.kubernetes.nodeCondition }}
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $wide }}
  labels:
    {{- include "probe.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $wide }}
subjects:
  {{- include "probe.subjects" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $wide }}
  namespace: kube-system
  labels:
    {{- include "probe.labels" . | nindent 4 }}
rules:
  # To quote the cloud controller's state, and only when a Node is not initialised.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $wide }}
  namespace: kube-system
  labels:
    {{- include "probe.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $wide }}
subjects:
  {{- include "probe.subjects" . | nindent 2 }}
{{- end }}
