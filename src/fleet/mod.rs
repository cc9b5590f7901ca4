//! `kubectl hangup`: asks every node's hangup, through the operator's own kubeconfig.
