//! Two sentences for each scenario: what happens in it, and what should come of that.

use crate::load::scenario::Scenario;

/// Empty for a scenario that this release does not know.
pub fn description(name: &str) -> &'static str {
    let Some(scenario) = Scenario::named(name) else { return "" };
    match scenario {
        Scenario::ExecLoop => {
            "Many short commands run, and their clients wait for the server to close. \
             The kubelet should close each connection."
        }
        Scenario::BlockedStdin => {
            "Clients are killed while they send input to a command that is not reading. \
             The kubelet should be left with no socket of theirs."
        }
        Scenario::BlockedForward => {
            "Port-forwards are killed while they upload to a server that is not reading. \
             The kubelet should be left with no socket of theirs."
        }
        Scenario::HalfClose => {
            "Clients close their half of the connection and keep the other open. \
             The kubelet should not hold those sessions for ever."
        }
        Scenario::FrozenClient => {
            "Clients stop reading in mid-download, as on a laptop that sleeps. \
             Those that wake should get every byte, and the rest should leave nothing behind."
        }
        Scenario::SilentUpgrade => {
            "Clients begin an exec and then say nothing more. The kubelet should not wait for them for ever."
        }
        Scenario::SlowDownload => {
            "Clients read a command's output slowly, as over a poor link. Each should get every byte."
        }
        Scenario::SlowerDownload => {
            "Clients read five times more slowly still, as into a busy disk or a slow pipe. \
             Each should get every byte."
        }
        Scenario::IdlePings => {
            "Terminals are left open with nothing but kubectl's pings. \
             The idle timeout should close them, though stock Kubernetes takes pings for activity."
        }
        Scenario::Churn => {
            "Short commands start at a steady rate, as from a busy CI system. Each should finish promptly."
        }
        Scenario::Download => "Clients read a large output as fast as they can. Every byte should arrive.",
        Scenario::Upload => {
            "Clients send a large input as fast as they can. The command should get every byte."
        }
        Scenario::Echo => "Clients type single keys, as in a shell. Each should come back without delay.",
        Scenario::Hold => {
            "Many sessions move some data and then stay open. All should still work at the end."
        }
        Scenario::Soak => {
            "Short commands, transfers and a few faulty clients run together for a long time. \
             The kubelet should end with no more open sockets than it began with."
        }
    }
}
