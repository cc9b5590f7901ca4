{{- $listsPods := and .Values.nodeAudit.enabled (has "pods" .Values.nodeAudit.checks) }}
{{- if or .Values.events $listsPods }}
{{- $name := printf "%s-%s" (include "hangup.name" .) .Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "hangup.metadata" (list . dict) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "hangup.clusterMetadata" . | nindent 2 }}
rules:
  {{- if .Values.events }}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- end }}
  {{- if $listsPods }}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "hangup.clusterMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "hangup.name" . }}, namespace: {{ .Release.Namespace }}}
{{- end }}
