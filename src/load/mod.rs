//! The harness: clients, scenarios, the simulated kubelet and reports.
