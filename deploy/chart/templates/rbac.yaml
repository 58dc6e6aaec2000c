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
{{- end }}
