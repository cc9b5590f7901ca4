//! `hangup load`.

mod output;
mod simulate;
mod target;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser};
use tokio::signal::unix::{SignalKind, signal};

use crate::load::client::Style;
use crate::load::progress::Progress;
use crate::load::run::{Noise, Runner};
use crate::load::scenario::{Choices, Scenario};
use crate::load::stream::Protocol;
use crate::load::{sim, size};
use crate::model::duration;

const FAULTS: &str = "faults";
const MAX_DURATION: Duration = Duration::from_secs(24 * 3600);
/// The simulated kubelet's proxy has deadlines of seconds.
const SIMULATED_SETTLE: Duration = Duration::from_secs(12);

#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    disable_help_subcommand = true
)]
#[command(after_help = "Exits 1 on a leak, a lost byte or a failed session.\n\n\
    Examples:\n  hangup load faults --simulated\n  hangup load faults --pod box --json before.json\n  \
    hangup load churn --pod box --rate 10 --duration 1m\n  hangup load report before.json after.json --html report.html")]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// What to run, in this order
    #[arg(value_name = "SCENARIO", required = true, value_parser = scenario_names())]
    scenarios: Vec<String>,
    /// What the clients speak
    #[arg(long, value_enum, default_value = "spdy")]
    protocol: Protocol,
    /// Say what would be done, and stop
    #[arg(long)]
    dry_run: bool,
    /// Leave the kubelet's /metrics unread, and so look for no leaks
    #[arg(long)]
    no_metrics: bool,
    #[command(flatten)]
    target: target::Args,
    #[command(flatten)]
    sizes: Sizes,
    #[command(flatten)]
    output: output::Args,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show one saved run, or two side by side
    Report(output::ReportArgs),
    /// Run the simulated kubelet by itself, for a proxy to stand in front of
    Simulate(simulate::Args),
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sizes (each scenario has its own defaults; --dry-run shows them)")]
struct Sizes {
    /// How many sessions, except in churn and soak
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=100_000))]
    sessions: Option<u64>,
    /// Sessions a second in churn and soak, keys a second in echo
    #[arg(long, value_name = "N", value_parser = rate)]
    rate: Option<f64>,
    /// How long churn, soak, hold and frozen-client last
    #[arg(long, value_name = "D", value_parser = span)]
    duration: Option<Duration>,
    /// How much each session moves, such as 20MB or 1GiB
    #[arg(long, value_name = "BYTES", value_parser = size::parse)]
    size: Option<u64>,
    /// How much slow-download reads in a second
    #[arg(long, value_name = "BYTES", value_parser = size::parse)]
    read_rate: Option<u64>,
    /// How many keys each session of echo types
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=10_000_000))]
    keystrokes: Option<u64>,
    /// How long the kubelet may keep a finished session before that is a leak
    #[arg(long, value_name = "D", value_parser = span)]
    settle: Option<Duration>,
    /// The timeout that idle-pings expects [default: the kubelet's, if at most 5m]
    #[arg(long, value_name = "D", value_parser = span)]
    idle_timeout: Option<Duration>,
    /// A port on which the pod accepts connections and never reads, for blocked-forward
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    deaf_port: Option<u16>,
    /// How often the clients ping; the default is kubectl's
    #[arg(long, value_name = "D", value_parser = span, default_value = "5s")]
    ping_interval: Duration,
}

pub fn run(args: Args) -> Result<ExitCode> {
    crate::load::raise_fd_limit();
    let passed = match args.command {
        Some(Command::Report(args)) => output::report(args).map(|()| true)?,
        Some(Command::Simulate(args)) => runtime()?.block_on(simulate::run(args)).map(|()| true)?,
        None => runtime()?.block_on(run_scenarios(args))?,
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// One thread drives more than a kubelet can take, and adds no hand-offs to the latencies.
fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

async fn run_scenarios(args: Args) -> Result<bool> {
    let Sizes {
        sessions,
        rate,
        duration,
        size,
        read_rate,
        keystrokes,
        settle,
        idle_timeout,
        deaf_port,
        ping_interval,
    } = args.sizes;
    let mut choices =
        Choices { sessions, size, rate, duration, settle, keystrokes, read_rate, idle_timeout, deaf_port };
    args.output.check()?;
    let (pod, simulated) = args.target.connect().await?;
    let noise = if simulated.is_some() {
        choices.settle.get_or_insert(SIMULATED_SETTLE);
        choices.deaf_port.get_or_insert(sim::DEAF_PORT);
        Noise::SIMULATED
    } else {
        Noise::REAL
    };
    let runner = Runner {
        pod,
        style: Style { protocol: args.protocol, ping_interval },
        noise: (!args.no_metrics).then_some(noise),
        progress: Progress::on_stderr(),
    };
    let expand =
        |name: &String| Scenario::from_str(name, false).map_or(Scenario::FAULTS.into(), |one| vec![one]);
    let agenda = runner.agenda(&args.scenarios.iter().flat_map(expand).collect::<Vec<_>>(), choices).await;
    if args.dry_run {
        return Ok(true);
    }
    let label = args.output.label.clone().unwrap_or_else(|| args.target.label());
    let run = runner.run(agenda, label, interruption()?).await?;
    let passed = run.passed();
    args.output.write(run)?;
    Ok(passed)
}

/// Ctrl-C, a pipeline's cancellation or a closed terminal.
fn interruption() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}

fn scenario_names() -> PossibleValuesParser {
    let all = PossibleValue::new(FAULTS).help("The next eight, which each look for one fault");
    PossibleValuesParser::new(
        [all].into_iter().chain(Scenario::value_variants().iter().filter_map(Scenario::to_possible_value)),
    )
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|rate| (0.01..=10_000.0).contains(rate))
        .ok_or("write a number from 0.01 to 10000")
}

fn span(text: &str) -> Result<Duration, String> {
    let span = duration::parse(text)?;
    if !(Duration::from_millis(1)..=MAX_DURATION).contains(&span) {
        return Err("it must lie between 1ms and 24h".into());
    }
    Ok(span)
}
