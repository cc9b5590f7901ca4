{{/*
The host's folders that a pod mounts, as a map from each path to how. Takes the root context, whether the pod
uses auto, and the node audit's checks. Each is mounted at the host's own path, which is the one that the
kubelet's configuration and `hangup setup` name. A folder that is not `required` is made if it is missing, so
that the pod starts on any node and can say why it leaves that node alone. A `hidden` one is covered by an
empty folder.
*/}}
{{- define "hangup.mounts" -}}
{{- $values := (first .).Values }}
{{- $auto := index . 1 }}
{{- $checks := last . }}
{{- $options := $values.autoTrust }}
{{- $mounts := dict }}

{{- /* The kubelet's serving certificate and key, which hangup presents in its place. */}}
{{- range $values.hostPaths.certificates }}
{{- $_ := set $mounts (clean .) (dict "required" (not $auto)) }}
{{- end }}

{{- if $checks }}
{{- $_ := set $mounts (dir $values.nodeAudit.runtimeSocket) (dict "required" true) }}
{{- end }}
{{- if has "network" $checks }}
{{- $_ := set $mounts (clean $values.nodeAudit.cniDir) dict }}
{{- end }}
{{- if has "pods" $checks }}
{{- $_ := set $mounts (clean $values.nodeAudit.kubeletDir) (dict "required" true "follows" true) }}
{{- end }}

{{- if $auto }}
{{- /* The kubelet's configuration, and the manifests that would show a control plane. */}}
{{- $more := dict "aks" (list "/etc/default") "gke" (list "/home/kubernetes") }}
{{- range concat (list "/etc/kubernetes" "/var/lib/kubelet") (get $more $options.distribution | default list) }}
{{- /* Unless it follows the host's mounts, the pod keeps other pods' volumes from being released. */}}
{{- $_ := set $mounts . (dict "follows" (has . (list "/var/lib/kubelet" "/home/kubernetes"))) }}
{{- end }}
{{- /* A read-only mount leaves the mounts below it writable, and other pods' volumes are mounted in these. */}}
{{- $hidden := ternary list (list "/var/lib/kubelet/pods" "/var/lib/kubelet/plugins") (has "pods" $checks) }}
{{- range concat $hidden (ternary (list "/home/kubernetes/containerized_mounter") list (eq (toString $options.distribution) "gke")) }}
{{- $_ := set $mounts . (dict "hidden" true) }}
{{- end }}
{{- /* The folder of the client CA file. A mount of the file alone would miss its being replaced. */}}
{{- $folders := dict "aks" "/etc/kubernetes/certs" "gke" "/etc/srv/kubernetes/pki" }}
{{- $folder := get $folders $options.distribution | default "/etc/kubernetes/pki" }}
{{- with $options.file }}
{{- $folder = dir . }}
{{- end }}
{{- $_ := set $mounts $folder (merge (dict "writable" true) (get $mounts $folder | default dict)) }}
{{- end }}

{{- /* The node's CA, and the bundle that `serve` keeps up to date. */}}
{{- if or (not $auto) $options.keepSetup }}
{{- $_ := set $mounts (clean $values.hostPaths.state) (dict "writable" true) }}
{{- end }}
{{- /* The admin socket. */}}
{{- $_ := set $mounts (clean $values.hostPaths.run) (dict "writable" true) }}
{{- $_ := set $mounts (include "hangup.history" (first .)) (dict "writable" true) }}
{{- toJson $mounts }}
{{- end }}

{{/*
The operator's affinity, narrowed to the nodes that can run the image, and to a group of them: all, workers or
control-plane. Takes the values and that group. A node must match one term, so the narrowing goes into every term.
The apiserver warns about the `master` label, but some control planes have no other.
*/}}
{{- define "hangup.affinity" -}}
{{- $values := first . }}
{{- $affinity := $values.affinity | default dict | deepCopy }}
{{- $always := list (dict "key" "kubernetes.io/os" "operator" "In" "values" (list "linux")) }}
{{- with $values.image.architectures }}
{{- $always = append $always (dict "key" "kubernetes.io/arch" "operator" "In" "values" .) }}
{{- end }}
{{- range $label, $value := dict "hangup/disabled" "true" "eks.amazonaws.com/compute-type" "fargate" "type" "virtual-kubelet" }}
{{- $always = append $always (dict "key" $label "operator" "NotIn" "values" (list $value)) }}
{{- end }}
{{- $absent := list }}
{{- $present := list }}
{{- range list "node-role.kubernetes.io/control-plane" "node-role.kubernetes.io/master" "node-role.kubernetes.io/controlplane" "node-role.kubernetes.io/etcd" "node.kubernetes.io/microk8s-controlplane" }}
{{- $absent = append $absent (dict "key" . "operator" "DoesNotExist") }}
{{- $present = append $present (list (dict "key" . "operator" "Exists")) }}
{{- end }}
{{- $choices := get (dict "all" (list list) "workers" (list $absent) "control-plane" $present) (last .) }}
{{- $nodes := $affinity.nodeAffinity | default dict }}
{{- $required := $nodes.requiredDuringSchedulingIgnoredDuringExecution | default dict }}
{{- $terms := list }}
{{- range $term := $required.nodeSelectorTerms | default (list dict) }}
{{- range $choices }}
{{- $terms = append $terms (set (deepCopy $term) "matchExpressions" (concat ($term.matchExpressions | default list) $always .)) }}
{{- end }}
{{- end }}
{{- $_ := set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) }}
{{- toJson (set $affinity "nodeAffinity" $nodes) }}
{{- end }}
