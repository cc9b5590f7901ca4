{{- /* Made even with no rule, and never hashed into the pod's template, so that no change of it restarts a pod. */}}
{{- $policy := .Values.policy }}
{{- /* What `hangup policy check` refuses, and the schema cannot. */}}
{{- $names := list }}
{{- range $index, $rule := $policy.rules }}
{{- if has $rule.name $names }}
{{- fail (printf "policy.rules[%d]: an earlier rule is also named %s" $index $rule.name) }}
{{- end }}
{{- $names = compact (append $names $rule.name) }}
{{- if has (omit $rule "name" | toJson) (list "{}" `{"idleCounts":"any"}`) }}
{{- fail (printf "policy.rules[%d]: the rule is empty, and would hide every rule after it" $index) }}
{{- end }}
{{- if contains "**" (toJson $rule) }}
{{- fail (printf "policy.rules[%d]: write * in place of **" $index) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $metadata := include "hangup.metadata" (list . dict) | fromYaml }}
  {{- set $metadata "name" (printf "%s-policy" $metadata.name) | toYaml | nindent 2 }}
data:
  policy.yaml: |
    {{- toYaml $policy | nindent 4 }}
