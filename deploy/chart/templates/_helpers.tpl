{{- define "probe.name" -}}
{{ ternary .Release.Name (printf "%s-probe" .Release.Name) (contains "probe" .Release.Name) }}
{{- end }}

{{- define "probe.labels" -}}
app.kubernetes.io/name: probe
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "probe.metadata" -}}
name: {{ include "probe.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "probe.labels" . | nindent 2 }}
{{- end }}

{{- define "probe.subjects" -}}
- kind: ServiceAccount
  name: {{ include "probe.name" . }}
  namespace: {{ .Release.Namespace | quote }}
{{- end }}
