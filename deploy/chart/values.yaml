# Each node needs `hangup setup --apply` and a restart of its kubelet first. See docs/operations.md.

image:
  # Required. Build it from deploy/Dockerfile.
  repository: ""
  # The chart's appVersion when empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# redirect: the kubelet stays where it is, and serves alone whenever hangup does not.
# nodeAddress: the kubelet listens on 127.0.0.1 and hangup on the node's address, so there is no way round it.
layout: redirect
# hangup's own port in the redirect layout, where direct connections to it are refused.
port: 10260
# hangup's port in the nodeAddress layout.
kubeletPort: 10250

# How long an old pod keeps its sessions during an upgrade or a removal.
drainSeconds: 300
# More flags for `hangup serve`, such as --observe or --idle-timeout-tty=1h.
extraArgs: []
extraEnv: []

hostPaths:
  # The --state-dir of `hangup setup`.
  state: /var/lib/hangup
  # Holds admin.sock. Old and new pods meet here, and `hangup sessions` on the host looks here.
  run: /run/hangup
  # Mounted read-only. They must hold the kubelet's serving certificate and key. The default also
  # holds the kubelet's client key.
  # Add the folder of the cluster's CA file and the pod follows its rotation. Do not add
  # /etc/kubernetes/pki on a control plane node, where it holds the CA's key.
  certificates:
    - /var/lib/kubelet/pki

# Frees the socket of a kubelet that a session has left blocked. It needs NET_ADMIN, as the redirect does.
# Without it hangup paces input instead, which can stall a port-forward or a WebSocket upload.
backstop: true
# Adds the host's process ids and SYS_PTRACE, and lifts AppArmor. The backstop needs it on cgroup v1 and k3s.
hostPID: false

# Looks for the node's other leaks and reports them as metrics. It changes nothing.
nodeAudit:
  enabled: false
  interval: 5m
  # Of network, sockets (turns hostPID on) and pods (lets the pod list every pod and get nodes).
  checks: [network]
  # Its folder is mounted. Whoever can use this socket is root on the node.
  runtimeSocket: /run/containerd/containerd.sock
  cniDir: /var/lib/cni
  kubeletDir: /var/lib/kubelet

metrics:
  port: 10261
  # Serve them on the node's address instead of 127.0.0.1, with no authentication. podMonitor implies it.
  onNodeAddress: false

# These two need the Prometheus operator. kube-prometheus-stack selects on the label `release: NAME`.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# There is no CPU limit: throttling would stall every terminal on the node.
resources:
  requests:
    cpu: 20m
    memory: 32Mi
  limits:
    memory: 1Gi

# How many nodes run an old and a new pod at once during an upgrade.
maxSurge: 10%
priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}
podAnnotations: {}
podLabels: {}
# Where SELinux enforces, host paths need `type: spc_t`.
seLinuxOptions: {}
