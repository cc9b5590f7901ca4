# A scrape configuration for a Prometheus inside the cluster. rbac.yaml has the rights that it needs.
global:
  scrape_interval: 30s
  evaluation_interval: 1m

rule_files:
  - rules.yaml

scrape_configs:
  # Any job name will do: kubelets are recognised by kubelet_node_name.
  - job_name: kubelet
    scheme: https
    authorization:
      credentials_file: /var/run/secrets/kubernetes.io/serviceaccount/token
    tls_config:
      # Kubelets that sign their own certificates, as kubeadm's do by default, need insecure_skip_verify.
      ca_file: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
    kubernetes_sd_configs:
      - role: node
    relabel_configs:
      - source_labels: [__meta_kubernetes_node_name]
        target_label: node

  - job_name: apiserver
    scheme: https
    authorization:
      credentials_file: /var/run/secrets/kubernetes.io/serviceaccount/token
    tls_config:
      ca_file: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
    kubernetes_sd_configs:
      - role: endpoints
        namespaces:
          names: [default]
    relabel_configs:
      - action: keep
        source_labels: [__meta_kubernetes_service_name, __meta_kubernetes_endpoint_port_name]
        regex: kubernetes;https

  # The job name and the node label are required. HangupDown fires for every target that does not answer, so
  # leave this job out until hangup is installed, with --metrics-listen on the node's address.
  - job_name: hangup
    kubernetes_sd_configs:
      - role: node
    relabel_configs:
      - source_labels: [__meta_kubernetes_node_name]
        target_label: node
      - source_labels: [__address__]
        regex: (.+):\d+
        replacement: $1:10261
        target_label: __address__

  # Optional; the job name and the node label are required. containerd serves metrics only once its
  # configuration has a [metrics] address.
  - job_name: containerd
    metrics_path: /v1/metrics
    kubernetes_sd_configs:
      - role: node
    relabel_configs:
      - source_labels: [__meta_kubernetes_node_name]
        target_label: node
      - source_labels: [__address__]
        regex: (.+):\d+
        replacement: $1:1338
        target_label: __address__
    metric_relabel_configs:
      - action: keep
        source_labels: [__name__]
        regex: process_.+
