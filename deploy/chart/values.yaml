# How each kubelet comes to trust hangup. With `auto`, the pod adds a CA to the kubelet's client CA file
# while it runs, and a worker needs nothing else. With `setup`, a node stays stock until you run
# `hangup setup --apply` there and restart its kubelet. That is the default, so that no upgrade gains a
# privilege unasked.
trust: setup

# These apply with `trust: auto`.
autoTrust:
  # Decides which of the node's folders the pod mounts: `kubeadm` (also for kind), `eks`, `aks` or `gke`.
  distribution: kubeadm
  # For any other distribution, the kubelet's client CA file. You vouch that no apiserver takes it as its
  # client CA. Add the folders of the kubelet's configuration and certificate to `hostPaths.certificates`.
  file: ""
  # Control plane nodes never get `auto`. `skip` leaves them stock, and `setup` gives them a second
  # DaemonSet that works as with `trust: setup`.
  controlPlane: skip
  # Also mount `hostPaths.state`, so that workers which `hangup setup` has prepared go on using that.
  keepSetup: false

# The image that `deploy/release` builds.
image:
  # Required. A chart that `deploy/release` has packaged has it filled in.
  repository: ""
  # The chart's `appVersion` when empty.
  tag: ""
  # Pins the image, whatever its tag names, as in `sha256:0123...`.
  digest: ""
  # Only nodes of these architectures get a pod, or any node when empty. `deploy/release` fills it in.
  architectures: []
  # When the kubelet pulls it.
  pullPolicy: IfNotPresent
# Secrets for pulling the image, as in a pod's spec.
imagePullSecrets: []

# With `redirect`, the kubelet stays where it is, and serves alone whenever hangup does not. With
# `nodeAddress`, the kubelet listens on 127.0.0.1 and hangup on the node's address, so there is no way round.
layout: redirect
# hangup's own port in the `redirect` layout. Change it if the webhook of cloud-controller-manager or
# cert-manager has it.
port: 10260
# hangup's port in the `nodeAddress` layout.
kubeletPort: 10250

# How long an old pod keeps its sessions during an upgrade or a removal. 0 is no limit.
drainSeconds: 86400
# More flags for `hangup serve`, such as `--observe` or `--idle-timeout-tty=1h`.
extraArgs: []
# More environment variables, as in a container's spec.
extraEnv: []
# More volumes, as in a pod's spec.
extraVolumes: []
# Where the container mounts them.
extraVolumeMounts: []

# The policy file, which sets deadlines by namespace. A change restarts nothing, and reaches each node when
# its kubelet next refreshes the pod's ConfigMap, within about 90 seconds.
policy:
  # The version of the file's format.
  version: 1
  # The first rule that matches a session applies to it.
  rules: []

# Lets `abandoned: hangUp` and `kill --hang-up` signal a command, and ends the session of a command that exits
# with input unread. It adds the host's process ids, `SYS_PTRACE`, `KILL` and `DAC_READ_SEARCH`, and lifts
# AppArmor.
hangUp: false

# Reports each abnormal end as an Event on its pod. It adds a service account that may create Events, and
# nothing else.
events: true

# The node's folders that the pod mounts.
hostPaths:
  # The `--state-dir` of `hangup setup`.
  state: /var/lib/hangup
  # Holds the admin socket. Old and new pods meet here, and `hangup sessions` on the host looks here.
  run: /run/hangup
  # Holds the history of sessions, which is 128 MiB at most.
  history: /var/log/hangup/history
  # Read-only folders, which must hold the kubelet's serving certificate and key. With `trust: setup`, add
  # the folder of the cluster's CA file and the pod follows its rotation; but not on a control plane node,
  # where that folder holds the CA's key.
  certificates:
    - /var/lib/kubelet/pki

# Once the kubelet has authorized a session, hangup carries it to the runtime itself. It needs `NET_ADMIN`, as
# the redirect does. Without it hangup paces input instead, which can stall a port-forward or a WebSocket upload.
takeover: true
# Once a minute, frees the kubelet's sockets that are certainly stranded, such as those of sessions that went
# round hangup. It needs `NET_ADMIN`.
backstop: true
# Adds the host's process ids and `SYS_PTRACE`, and lifts AppArmor. The backstop needs that on cgroup v1 and
# k3s; the takeover never does. `trust: auto` takes the process ids in any case, but not the other two.
hostPID: false

# Looks for the node's other leaks and reports them as metrics. It changes nothing.
nodeAudit:
  # Whether it runs.
  enabled: false
  # How often it runs.
  interval: 5m
  # Any of `network`, `sockets` (turns `hostPID` on) and `pods` (lets the pod list every pod and get nodes).
  checks: [network]
  # The runtime's socket, whose folder is mounted. Whoever can use it is root on the node.
  runtimeSocket: /run/containerd/containerd.sock
  # Where the network plugin records addresses. Mounted for the `network` check.
  cniDir: /var/lib/cni
  # The kubelet's `--root-dir`. Mounted for the `pods` check.
  kubeletDir: /var/lib/kubelet

# Where the metrics are served.
metrics:
  # Change it on OpenYurt, whose nodes use this one.
  port: 10261
  # Serve on the node's address instead of 127.0.0.1, with no authentication. `podMonitor` implies it.
  onNodeAddress: false

# Has the Prometheus operator scrape the pods.
podMonitor:
  # Whether to make the PodMonitor.
  enabled: false
  # The time between scrapes.
  interval: 30s
  # Its labels. kube-prometheus-stack selects on `release: NAME`.
  labels: {}
# Gives the Prometheus operator the alerts.
prometheusRule:
  # Whether to make the PrometheusRule.
  enabled: false
  # Where you keep a copy of `docs/alerts.md`. Each alert then gets a `runbook_url` that points there.
  runbookUrl: ""
  # Its labels. kube-prometheus-stack selects on `release: NAME`.
  labels: {}
# Gives Grafana's sidecar the dashboard, which needs the rules of `prometheusRule`.
dashboard:
  # Whether to make the ConfigMap.
  enabled: false
  # The labels that the sidecar selects on.
  labels: {grafana_dashboard: "1"}

# The container's resources. There is no CPU limit, since throttling would stall every terminal on the node.
# Sessions may buffer half of the memory limit.
resources: {requests: {cpu: 20m, memory: 32Mi}, limits: {memory: 2Gi}}
# How many nodes start a new pod beside their old one at once, during an upgrade.
maxSurge: 10%
# When empty, the chart makes a class of high priority that evicts no pod. On a full node, a pod of
# `system-node-critical` would evict one at each upgrade.
priorityClassName: ""
# Which nodes get a pod.
nodeSelector: {kubernetes.io/os: linux}
# The default tolerates every taint.
tolerations: [{operator: Exists}]
# The pod's affinity. The chart adds to each term that the node can run the image and lacks the label
# `hangup/disabled=true`, and with `trust: auto` that it is no control plane.
affinity: {}
# More annotations for the pods.
podAnnotations: {}
# More labels for the pods.
podLabels: {}
# More labels for every object, the pods included.
commonLabels: {}
# Takes the place of `hangup` in the objects' names. The label `app.kubernetes.io/name` stays, for the plugin.
nameOverride: ""
# The objects' whole name.
fullnameOverride: ""
# The container's SELinux options. Where SELinux enforces, the mounts need `type: spc_t`.
seLinuxOptions: {}
