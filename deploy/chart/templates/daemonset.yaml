{{- $auto := eq .Values.trust "auto" }}
{{- $options := .Values.autoTrust }}
{{- $repository := required "image.repository is required; deploy/release builds the image" .Values.image.repository }}
{{- $image := list (printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion)) .Values.image.digest | compact | join "@" }}
{{- $audit := .Values.nodeAudit }}
{{- $checks := ternary $audit.checks list $audit.enabled }}
{{- $ptrace := or .Values.hostPID .Values.hangUp (has "sockets" $checks) }}
{{- $appArmorField := semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- $redirect := eq .Values.layout "redirect" }}
{{- $takeover := include "hangup.takeover" . }}
{{- $exposed := or .Values.metrics.onNodeAddress .Values.podMonitor.enabled }}
{{- /* Kubernetes has no endless grace period, so ten years stand for one. They also fit a drain that the extras set. */}}
{{- $drainInEnv := contains `"HANGUP_DRAIN_TIMEOUT"` (toJson .Values.extraEnv) }}
{{- $endless := or (eq (int .Values.drainSeconds) 0) $drainInEnv (contains "--drain-timeout" (toJson .Values.extraArgs)) }}
{{- $grace := ternary 315360000 (add .Values.drainSeconds 30) $endless }}

{{- $capabilities := list }}
{{- if or $redirect (eq $takeover "on") .Values.backstop }}
{{- /* Sets the rules of the redirect and the takeover, and frees stranded sockets. */}}
{{- $capabilities = append $capabilities "NET_ADMIN" }}
{{- end }}
{{- if $ptrace }}
{{- /* Reads other processes' descriptors: the kubelet's sockets, and a command's terminal. */}}
{{- $capabilities = append $capabilities "SYS_PTRACE" }}
{{- end }}
{{- if .Values.hangUp }}
{{- /* Signals a command that runs as another user, and opens its terminal. */}}
{{- $capabilities = concat $capabilities (list "KILL" "DAC_READ_SEARCH") }}
{{- end }}

{{- if and $auto (not $redirect) }}
{{- fail "trust=auto needs layout=redirect: in the nodeAddress layout a node that hangup refuses would serve nobody" }}
{{- end }}

{{- /* One DaemonSet for each group of nodes. */}}
{{- $groups := list (ternary "workers" "all" $auto) }}
{{- if and $auto (eq $options.controlPlane "setup") }}
{{- $groups = append $groups "control-plane" }}
{{- end }}
{{- range $group := $groups }}
{{- with $ }}
{{- $auto := eq $group "workers" }}
{{- $mounts := include "hangup.mounts" (list . $auto $checks) | fromJson }}
{{- $hidden := dict }}
{{- range $index, $path := keys $mounts | sortAlpha }}
{{- if (get $mounts $path).hidden }}
{{- $_ := set $hidden (printf "host-%d" $index) $path }}
{{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- $metadata := include "hangup.metadata" (list . dict) | fromYaml }}
  {{- $selector := include "hangup.selector" . | fromYaml }}
  {{- if eq $group "control-plane" }}
  {{- /* The other DaemonSet's selector cannot change, and must not match these pods. */}}
  {{- $_ := set $selector "app.kubernetes.io/instance" (printf "%s-control-plane" (trunc 49 .Release.Name)) }}
  {{- $_ := set $metadata "name" (printf "%s-control-plane" (trunc 49 $metadata.name)) }}
  {{- end }}
  {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  minReadySeconds: 3
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ .Values.maxSurge }}
      maxUnavailable: 0
  template:
    metadata:
      labels:
        {{- include "hangup.labels" (list . (merge dict $selector (.Values.podLabels | default dict))) | nindent 8 }}
      annotations:
        {{- if $hidden }}
        kubectl.kubernetes.io/default-container: hangup
        {{- end }}
        {{- if and $ptrace (not $appArmorField) }}
        container.apparmor.security.beta.kubernetes.io/hangup: unconfined
        {{- end }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      # The kubelet's port and its sockets to the runtime are in the host's network.
      hostNetwork: true
      # auto reads the kubelet's command line, and looks for an apiserver's.
      hostPID: {{ or $auto $ptrace }}
      automountServiceAccountToken: {{ has "pods" $checks }}
      {{- if or .Values.events (has "pods" $checks) }}
      serviceAccountName: {{ include "hangup.name" . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ $grace }}
      priorityClassName: {{ .Values.priorityClassName | default (include "hangup.clusterMetadata" . | fromYaml).name | quote }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ include "hangup.affinity" (list .Values $group) }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      {{- with $hidden }}
      # A folder can be hidden only if it exists, and the kubelet makes one only if some container mounts it.
      initContainers:
        - name: make-folders
          image: {{ quote $image }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: [--version]
          resources: {{ toJson $.Values.resources }}
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities: {drop: [ALL]}
          volumeMounts:
            {{- range $name, $path := . }}
            - {name: {{ $name }}, mountPath: {{ quote $path }}, readOnly: true}
            {{- end }}
      {{- end }}
      containers:
        # It declares no ports. On the host's network they would be host ports, and the scheduler
        # would never put the new pod beside the old one.
        - name: hangup
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          # Variables, not flags, so that extraArgs override them and `kubectl exec` of hangup sees them.
          env:
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            {{- if $auto }}
            - name: HANGUP_AUTO_TRUST
              value: "true"
            {{- with $options.file }}
            - name: HANGUP_AUTO_TRUST_FILE
              value: {{ quote . }}
            {{- end }}
            {{- else if $redirect }}
            - name: HANGUP_AWAIT_SETUP
              value: "true"
            {{- end }}
            - name: HANGUP_REDIRECT
              value: {{ quote $redirect }}
            - name: HANGUP_LISTEN
              {{- if $redirect }}
              value: "0.0.0.0:{{ int .Values.port }}"
              {{- else }}
              value: "[$(HOST_IP)]:{{ int .Values.kubeletPort }}"
              {{- end }}
            - name: HANGUP_METRICS_LISTEN
              value: "{{ ternary "[$(HOST_IP)]" "127.0.0.1" $exposed }}:{{ int .Values.metrics.port }}"
            - name: HANGUP_PROBE_SOCKET
              value: /probe/probe.sock
            - name: HANGUP_STATE_DIR
              value: {{ quote .Values.hostPaths.state }}
            - name: HANGUP_ADMIN_SOCKET
              value: "{{ .Values.hostPaths.run }}/admin.sock"
            {{- if not $drainInEnv }}
            - name: HANGUP_DRAIN_TIMEOUT
              value: "{{ int .Values.drainSeconds }}s"
            {{- end }}
            - name: HANGUP_POLICY
              value: /etc/hangup/policy.yaml
            - name: HANGUP_TAKEOVER
              value: {{ quote $takeover }}
            - name: HANGUP_BACKSTOP
              value: {{ ternary "on" "off" .Values.backstop | quote }}
            {{- if $checks }}
            - name: HANGUP_NODE_AUDIT_INTERVAL
              value: {{ quote $audit.interval }}
            - name: HANGUP_NODE_AUDIT_CHECKS
              value: {{ join "," $checks | quote }}
            - name: HANGUP_RUNTIME_ENDPOINT
              value: {{ quote $audit.runtimeSocket }}
            - name: HANGUP_CNI_DIR
              value: {{ quote $audit.cniDir }}
            - name: HANGUP_KUBELET_DIR
              value: {{ quote $audit.kubeletDir }}
            {{- end }}
            - name: HANGUP_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: HANGUP_HISTORY_DIR
              value: {{ include "hangup.history" . | quote }}
            - name: HANGUP_EVENTS
              value: {{ ternary "off" "on" (not .Values.events) | quote }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          # An old and a new pod share every port, so only a command in the container reaches this pod's own process.
          # The command gives up after 8 seconds. The longer timeouts keep a slow runtime from counting against hangup.
          {{- /* A pod on a node that hangup leaves stock passes /rolloutz. The nodeAddress layout can leave none so. */}}
          readinessProbe:
            exec: {command: [hangup, probe, {{ ternary "/rolloutz" "/readyz" $redirect }}]}
            periodSeconds: 5
            timeoutSeconds: 120
          livenessProbe:
            exec: {command: [hangup, probe, /healthz]}
            initialDelaySeconds: 10
            periodSeconds: 15
            timeoutSeconds: 120
            # A hung process cannot drain.
            terminationGracePeriodSeconds: 5
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # The kubelet's key and its client CA file are root's alone.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            {{- if and $ptrace $appArmorField }}
            # The runtime's profile keeps a pod from reading a host process's descriptors.
            appArmorProfile: {type: Unconfined}
            {{- end }}
            {{- with .Values.seLinuxOptions }}
            seLinuxOptions: {{ toJson . }}
            {{- end }}
            capabilities:
              drop: [ALL]
              add: {{ toJson $capabilities }}
          volumeMounts:
            - {name: policy, mountPath: /etc/hangup, readOnly: true}
            {{- if .Values.events }}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            {{- end }}
            - {name: probe, mountPath: /probe}
            {{- range $index, $path := keys $mounts | sortAlpha }}
            {{- $mount := get $mounts $path }}
            - name: {{ ternary "empty" (printf "host-%d" $index) (hasKey $mount "hidden") }}
              mountPath: {{ quote $path }}
              readOnly: {{ not $mount.writable }}
              {{- if $mount.follows }}
              mountPropagation: HostToContainer
              {{- end }}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- if $hidden }}
        - {name: empty, emptyDir: {}}
        {{- end }}
        - {name: probe, emptyDir: {medium: Memory}}
        {{- if .Values.events }}
        # An automounted token would be good for a year, and its pod would wait for the CA's ConfigMap.
        - name: token
          projected:
            defaultMode: 256
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 3600}
              - configMap: {name: kube-root-ca.crt, optional: true}
              - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
        {{- end }}
        - name: policy
          configMap: {name: {{ include "hangup.name" . }}-policy}
        {{- range $index, $path := keys $mounts | sortAlpha }}
        - name: host-{{ $index }}
          hostPath: {path: {{ quote $path }}, type: {{ ternary "DirectoryOrCreate" "Directory" (not (get $mounts $path).required) }}}
        {{- end }}
{{- end }}
{{- end }}
