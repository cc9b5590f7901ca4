{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "hangup.metadata" (list . .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hangup
    matchExpressions:
      - key: app.kubernetes.io/instance
        operator: In
        values: [{{ quote .Release.Name }}, {{ printf "%s-control-plane" (trunc 49 .Release.Name) | quote }}]
  podMetricsEndpoints:
    - path: /metrics
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        # The pods declare no port, so the address is put together here.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", targetLabel: __address__, replacement: "$1:{{ int .Values.metrics.port }}"}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", targetLabel: __address__, replacement: "[$1]:{{ int .Values.metrics.port }}"}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {action: replace, targetLabel: job, replacement: hangup}
        # During an upgrade two pods share the address, and must stay one target.
        - {action: labeldrop, regex: pod}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "hangup.metadata" (list . .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- $rules := .Files.Get "files/rules.yaml" | required "files/rules.yaml is missing" | fromYaml }}
  {{- range $rules.groups }}
  {{- range .rules }}
  {{- if and .alert $.Values.prometheusRule.runbookUrl }}
  {{- $_ := set .annotations "runbook_url" (printf "%s#%s" $.Values.prometheusRule.runbookUrl (lower .alert)) }}
  {{- end }}
  {{- end }}
  {{- end }}
  {{- toYaml $rules | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "hangup.metadata" (list . .Values.dashboard.labels) | nindent 2 }}
data:
  hangup.json: |
    {{- .Files.Get "files/hangup.json" | required "files/hangup.json is missing" | nindent 4 }}
{{- end }}
