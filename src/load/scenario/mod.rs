//! Runs the scenarios.

mod faults;
mod plan;
mod sizes;
mod soak;
mod trial;
mod workloads;

pub use plan::{Scenario, ScenarioPlan, UNREACHABLE_FAULTS};
pub use sizes::{Sizes, span};
pub use trial::Trial;

/// Runs the scenario's clients. Those that keep their socket stay in `trial`.
pub async fn run_clients(trial: &Trial<'_>) {
    match trial.plan.scenario {
        Scenario::ExecLoop => trial.together(|_| faults::exec_and_linger(trial)).await,
        Scenario::BlockedStdin => trial.together(|_| faults::block_stdin(trial)).await,
        Scenario::BlockedForward => trial.together(|_| faults::block_forward(trial)).await,
        Scenario::HalfClose => trial.together(|_| faults::half_close(trial)).await,
        Scenario::FrozenClient => trial.together(|index| faults::freeze(trial, index % 2 == 1)).await,
        Scenario::SilentUpgrade => trial.together(|_| faults::upgrade_silently(trial)).await,
        Scenario::SlowDownload | Scenario::SlowerDownload => faults::slow_downloads(trial).await,
        Scenario::IdlePings => trial.together(|_| faults::idle(trial)).await,
        Scenario::Churn => trial.open_loop(|_, due| workloads::timed_exec(trial, due)).await,
        Scenario::Download => trial.together(|_| workloads::download(trial)).await,
        Scenario::Upload => trial.together(|_| workloads::upload(trial)).await,
        Scenario::Echo => trial.together(|_| workloads::keystrokes(trial)).await,
        Scenario::Hold => workloads::hold(trial).await,
        Scenario::Soak => trial.open_loop(|index, due| soak::session(trial, index, due)).await,
    }
}
