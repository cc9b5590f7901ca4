//! The harness: clients, scenarios, the simulated kubelet and reports.

pub mod agenda;
pub mod client;
pub mod demo;
mod gauges;
pub mod interrupt;
pub mod netns;
pub mod own_pod;
mod program;
pub mod progress;
pub mod report;
pub mod results;
pub mod run;
pub mod scenario;
pub mod sim;
pub mod size;
pub mod stream;
mod survey;
mod verdict;
