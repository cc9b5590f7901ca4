# What prometheus.yaml needs. Bind it to Prometheus's service account.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hangup-scraper
rules:
  - apiGroups: [""]
    resources: [nodes, endpoints, services, pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes/metrics]
    verbs: [get]
  - nonResourceURLs: [/metrics]
    verbs: [get]
