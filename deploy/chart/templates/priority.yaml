{{- if not .Values.priorityClassName }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  {{- include "hangup.clusterMetadata" . | nindent 2 }}
description: hangup's pods are among the last to be evicted, and evict no other pod to make room.
# The highest that a class may have, unless it is one of the system's.
value: 1000000000
preemptionPolicy: Never
{{- end }}
