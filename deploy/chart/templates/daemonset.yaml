{{- $audit := .Values.nodeAudit }}
{{- $checks := ternary $audit.checks list $audit.enabled }}
{{- $hostPID := or .Values.hostPID (has "sockets" $checks) }}
{{- $redirect := eq .Values.layout "redirect" }}
{{- $exposed := or .Values.metrics.onNodeAddress .Values.podMonitor.enabled }}

{{- /* Each is mounted at the host's own path, since `hangup setup` recorded those. */}}
{{- $mounts := list (dict "path" .Values.hostPaths.state "type" "Directory" "writable" true) }}
{{- $mounts = append $mounts (dict "path" .Values.hostPaths.run "type" "DirectoryOrCreate" "writable" true) }}
{{- range .Values.hostPaths.certificates }}
{{- $mounts = append $mounts (dict "path" . "type" "Directory") }}
{{- end }}
{{- if $checks }}
{{- $mounts = append $mounts (dict "path" (dir $audit.runtimeSocket) "type" "Directory") }}
{{- end }}
{{- if has "network" $checks }}
{{- $mounts = append $mounts (dict "path" $audit.cniDir "type" "DirectoryOrCreate") }}
{{- end }}
{{- if has "pods" $checks }}
{{- $mounts = append $mounts (dict "path" $audit.kubeletDir "type" "Directory" "follows" true) }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "hangup.metadata" (list . dict) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "hangup.selector" . | nindent 6 }}
  minReadySeconds: 3
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ .Values.maxSurge }}
      maxUnavailable: 0
  template:
    metadata:
      labels:
        {{- include "hangup.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        {{- if $hostPID }}
        container.apparmor.security.beta.kubernetes.io/hangup: unconfined
        {{- end }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      hostNetwork: true
      hostPID: {{ $hostPID }}
      automountServiceAccountToken: {{ has "pods" $checks }}
      {{- if has "pods" $checks }}
      serviceAccountName: {{ include "hangup.name" . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 10 }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        # It declares no ports. On the host's network they would be host ports, and the scheduler
        # would never put the new pod beside the old one.
        - name: hangup
          image: "{{ required "image.repository is required; build one from deploy/Dockerfile" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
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
            - name: HANGUP_STATE_DIR
              value: {{ quote .Values.hostPaths.state }}
            - name: HANGUP_ADMIN_SOCKET
              value: "{{ .Values.hostPaths.run }}/admin.sock"
            - name: HANGUP_DRAIN_TIMEOUT
              value: "{{ int .Values.drainSeconds }}s"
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
            - name: HANGUP_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- $probe := dict "port" (int .Values.metrics.port) }}
          {{- if not $exposed }}
          {{- $_ := set $probe "host" "127.0.0.1" }}
          {{- end }}
          readinessProbe:
            httpGet: {{ merge (dict "path" "/readyz") $probe | toJson }}
            # Until the new process has taken the port over, the old one answers on it.
            initialDelaySeconds: 2
            periodSeconds: 3
            timeoutSeconds: 8
          livenessProbe:
            httpGet: {{ merge (dict "path" "/healthz") $probe | toJson }}
            initialDelaySeconds: 10
            periodSeconds: 10
            timeoutSeconds: 8
            # A hung process cannot drain.
            terminationGracePeriodSeconds: 5
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # The kubelet's key is root's alone.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            {{- with .Values.seLinuxOptions }}
            seLinuxOptions: {{ toJson . }}
            {{- end }}
            capabilities:
              drop: [ALL]
              add: {{ list (ternary "NET_ADMIN" "" (or $redirect .Values.backstop)) (ternary "SYS_PTRACE" "" $hostPID) | compact | toJson }}
          volumeMounts:
            {{- range $index, $mount := $mounts }}
            - name: host-{{ $index }}
              mountPath: {{ quote $mount.path }}
              readOnly: {{ not $mount.writable }}
              {{- if $mount.follows }}
              mountPropagation: HostToContainer
              {{- end }}
            {{- end }}
      volumes:
        {{- range $index, $mount := $mounts }}
        - name: host-{{ $index }}
          hostPath: {path: {{ quote $mount.path }}, type: {{ $mount.type }}}
        {{- end }}
