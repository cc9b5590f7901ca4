apiVersion: v2
name: hangup
description: A sidecar for the kubelet that ends exec, attach and port-forward streams truthfully and without leaks
type: application
version: 0.3.0
appVersion: "0.3.0"
kubeVersion: ">=1.25.0-0"
keywords: [kubelet, exec, proxy]
