//! `hangup load`.

mod output;
mod simulate;
mod target;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser};

use crate::blocking::executor;
use crate::load::agenda::RunOptions;
use crate::load::client::ClientStyle;
use crate::load::interrupt::Interrupt;
use crate::load::progress::LoadProgress;
use crate::load::results::LoadRun;
use crate::load::run::{Noise, Runner};
use crate::load::scenario::{Scenario, Sizes, span};
use crate::load::stream::Protocol;
use crate::load::{own_pod, sim};
use target::LoadTarget;

const FAULTS: &str = "faults";
/// Nothing in the simulated kubelet takes longer to let go.
const SIMULATED_SETTLE: Duration = Duration::from_secs(12);

#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    disable_help_subcommand = true
)]
#[command(
    after_help = "Without --pod or --simulated it makes a pod in the kubeconfig's cluster, and deletes it afterwards.\n\
    Exits 1 on a broken promise or a failed session.\n\n\
    Examples:\n  hangup load faults --json before.json\n  hangup load faults --simulated\n  \
    hangup load churn --pod box --rate 10 --duration 1m\n  hangup load report before.json after.json --html report.html"
)]
pub struct LoadArgs {
    #[command(subcommand)]
    command: Option<LoadCommand>,
    /// What to run, in this order
    #[arg(value_name = "SCENARIO", required = true, value_parser = scenario_names())]
    scenarios: Vec<String>,
    /// What the clients speak [default: what kubectl would on that cluster; spdy to a kubelet]
    #[arg(long, value_enum)]
    protocol: Option<Protocol>,
    /// Offer WebSocket v5 to a kubelet too, so that hangup translates it
    #[arg(long)]
    always_v5: bool,
    /// Say what would be done, and stop
    #[arg(long)]
    dry_run: bool,
    /// Leave the kubelet's /metrics unread, and so look for no leaks
    #[arg(long)]
    no_metrics: bool,
    #[command(flatten)]
    target: target::LoadTargetArgs,
    #[command(flatten)]
    sizes: Sizes,
    /// How often the clients ping; the default is kubectl's
    #[arg(long, value_name = "D", value_parser = span, default_value = "5s")]
    ping_interval: Duration,
    #[command(flatten)]
    output: output::LoadOutputArgs,
}

#[derive(clap::Subcommand)]
enum LoadCommand {
    /// Show one saved run, or two side by side
    Report(output::ReportArgs),
    /// Run the simulated kubelet by itself, for a proxy to stand in front of
    Simulate(simulate::SimulateArgs),
}

pub fn run(args: LoadArgs) -> Result<ExitCode> {
    crate::daemon::raise_descriptor_limit();
    // One thread drives more than a kubelet can take, and adds no hand-offs to the latencies.
    let passed = match args.command {
        Some(LoadCommand::Report(args)) => output::report(args).map(|()| true)?,
        Some(LoadCommand::Simulate(args)) => executor()?.block_on(simulate::run(args)).map(|()| true)?,
        None => executor()?.block_on(run_scenarios(args))?,
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn run_scenarios(args: LoadArgs) -> Result<bool> {
    let mut sizes = args.sizes;
    args.output.check()?;
    let target = args.target.connect().await?;
    let expand = |name: &String| Scenario::named(name).map_or(Scenario::FAULTS.into(), |one| vec![one]);
    let scenarios: Vec<_> = args.scenarios.iter().flat_map(expand).collect();
    match target {
        LoadTarget::OwnPod(_) => {
            let forwards = scenarios.contains(&Scenario::BlockedForward);
            sizes.deaf_port = forwards.then(|| sizes.deaf_port.unwrap_or(own_pod::DEAF_PORT));
        }
        LoadTarget::Simulated(..) => {
            sizes.settle = sizes.settle.or((!args.target.with_hangup).then_some(SIMULATED_SETTLE));
            sizes.deaf_port.get_or_insert(sim::DEAF_PORT);
        }
        LoadTarget::UsersPod(_) => {}
    }
    let request = &RunOptions {
        scenarios,
        sizes,
        style: ClientStyle {
            protocol: args.protocol.unwrap_or(Protocol::Spdy),
            ping_interval: args.ping_interval,
            always_v5: args.always_v5,
        },
        follows_kubectl: args.protocol.is_none(),
        metrics: !args.no_metrics,
        own_pod: matches!(target, LoadTarget::OwnPod(_)),
        label: args.output.label.clone().or_else(|| args.target.label()),
    };
    let Some(run) = perform(target, request, args.dry_run).await? else { return Ok(true) };
    let passed = run.passed();
    args.output.write(run)?;
    Ok(passed)
}

/// `None` after a dry run.
async fn perform(target: LoadTarget, request: &RunOptions, dry_run: bool) -> Result<Option<LoadRun>> {
    let progress = &LoadProgress::on_stderr();
    let (pod, noise, _node) = match target {
        LoadTarget::OwnPod(site) => {
            let checked = site.check(request, progress).await?;
            if dry_run {
                checked.dry_run();
                return Ok(None);
            }
            return checked.run(&mut Interrupt::listen()?).await.map(Some);
        }
        LoadTarget::UsersPod(pod) => (pod, Noise::REAL, None),
        LoadTarget::Simulated(pod, node) => (pod, Noise::SIMULATED, Some(node)),
    };
    let runner = Runner { pod, request, noise, progress };
    if dry_run {
        runner.dry_run().await;
        return Ok(None);
    }
    runner.run(&mut Interrupt::listen()?).await.map(Some)
}

fn scenario_names() -> PossibleValuesParser {
    let all = PossibleValue::new(FAULTS).help("The next nine, which each look for one fault");
    PossibleValuesParser::new(
        [all].into_iter().chain(Scenario::value_variants().iter().filter_map(Scenario::to_possible_value)),
    )
}
