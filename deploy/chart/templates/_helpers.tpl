{{- define "hangup.name" -}}
{{- $name := .Values.nameOverride | default "hangup" -}}
{{- $usual := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) -}}
{{- .Values.fullnameOverride | default $usual | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{/* No value changes these, since the plugin finds the pods by them and a DaemonSet's selector cannot change. */}}
{{- define "hangup.selector" -}}
app.kubernetes.io/name: hangup
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root context, and labels that outrank `commonLabels`. */}}
{{- define "hangup.labels" -}}
{{- $labels := dict -}}
{{- range list (first .).Values.commonLabels (last .) -}}
{{- range $name, $value := . -}}
{{- $_ := set $labels $name (toString $value) -}}
{{- end -}}
{{- end -}}
{{- toYaml $labels -}}
{{- end }}

{{/* Takes the root context and extra labels. */}}
{{- define "hangup.metadata" -}}
{{- $root := first . -}}
{{- $own := dict "app.kubernetes.io/version" $root.Chart.AppVersion "app.kubernetes.io/managed-by" $root.Release.Service -}}
name: {{ include "hangup.name" $root | quote }}
namespace: {{ $root.Release.Namespace }}
labels:
  {{- include "hangup.labels" (list $root (merge (include "hangup.selector" $root | fromYaml) $own (last . | default dict))) | nindent 2 }}
{{- end }}

{{/* For an object that has no namespace. Its name holds the release's, so that two releases do not clash. */}}
{{- define "hangup.clusterMetadata" -}}
{{- $metadata := include "hangup.metadata" (list . dict) | fromYaml -}}
{{- dict "name" (printf "%s-%s" $metadata.name .Release.Namespace) "labels" $metadata.labels | toYaml -}}
{{- end }}

{{/* On where the value is absent, as it is after `helm upgrade --reuse-values` from 0.2.0. */}}
{{- define "hangup.takeover" -}}
{{- ternary "off" "on" (eq (toString .Values.takeover) "false") }}
{{- end }}

{{/* 0.2.0's values do not name the folder. */}}
{{- define "hangup.history" -}}
{{- .Values.hostPaths.history | default "/var/log/hangup/history" | clean }}
{{- end }}
