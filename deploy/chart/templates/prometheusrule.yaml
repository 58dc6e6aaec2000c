{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "probe.metadata" . | nindent 2 }}
    {{- with .Values.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- $link := printf "runbook_url: %s/" (trimSuffix "/" .Values.prometheusRule.docsUrl) }}
  {{- .Files.Get "files/alerts.yaml" | replace "runbook_url: docs/" $link | trim | nindent 2 }}
{{- end }}
