{{- define "hangup.name" -}}
{{- ternary .Release.Name (printf "%s-hangup" .Release.Name) (contains "hangup" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "hangup.selector" -}}
app.kubernetes.io/name: hangup
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root context and extra labels. */}}
{{- define "hangup.metadata" -}}
{{- $root := first . -}}
name: {{ include "hangup.name" $root }}
namespace: {{ $root.Release.Namespace }}
labels:
  {{- include "hangup.selector" $root | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  {{- range $name, $value := last . }}
  {{ $name }}: {{ $value | quote }}
  {{- end }}
{{- end }}

{{/* On where the value is absent, as it is after `helm upgrade --reuse-values` from 0.2.0. */}}
{{- define "hangup.takeover" -}}
{{- ternary "off" "on" (eq (toString .Values.takeover) "false") }}
{{- end }}
