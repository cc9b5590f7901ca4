//! `hangup setup`.

use std::fmt::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::bail;

use super::print;
use crate::host::kubelet::settings::{DEFAULT_CERT_DIR, KubeletSettings};
use crate::model::text::escaped;
use crate::setup::managed::{self, Owner};
use crate::setup::{self, Change, Folder, KubeletConfig, RESTART, StateDir};

#[derive(clap::Args)]
pub struct SetupArgs {
    /// Make the change to the kubelet's configuration, instead of showing it
    #[arg(long)]
    apply: bool,
    /// Point the kubelet at its earlier CA file again
    #[arg(long, conflicts_with_all = ["apply", "renew"])]
    undo: bool,
    /// Give the node's CA ten more years; nothing needs a restart
    #[arg(long)]
    renew: bool,
    /// The kubelet's earlier client CA file, if that has moved or the state directory has been lost
    #[arg(long, value_name = "FILE", conflicts_with = "undo")]
    cluster_ca: Option<PathBuf>,
    #[command(flatten)]
    kubelet_config: KubeletConfig,
    #[command(flatten)]
    state_dir: StateDir,
}

pub fn run(args: &SetupArgs) -> anyhow::Result<ExitCode> {
    let kubelet = KubeletSettings::find(args.kubelet_config.kubelet_config.as_deref())?;
    let folder = Folder::new(&args.state_dir)?;
    let report = if args.undo { undo(&kubelet, &folder)? } else { prepare(&kubelet, &folder, args)? };
    print(&report.lines().map(|line| escaped(line) + "\n").collect::<String>())?;
    Ok(ExitCode::SUCCESS)
}

fn prepare(kubelet: &KubeletSettings, folder: &Folder, args: &SetupArgs) -> anyhow::Result<String> {
    let state = setup::prepare(kubelet, folder, args.cluster_ca.as_deref(), args.renew)?;
    let expiry = setup::expiry(&folder.node_ca_cert())?.strftime("%F");
    let unwritten = if state.tls_cert.exists() { "" } else { " (not written yet)" };
    let mut report = String::new();
    writeln!(report, "Kubelet              {}", state.upstream)?;
    writeln!(report, "Serving certificate  {}{unwritten}", state.tls_cert.display())?;
    writeln!(report, "Cluster CA           {} (only read)", state.client_ca.display())?;
    writeln!(report, "Node CA              {} (until {expiry})", folder.node_ca_cert().display())?;
    writeln!(report, "Bundle of both       {}\n", folder.bundle().display())?;
    if let Some(outside) = state.tls_cert.parent().filter(|folder| !folder.starts_with(DEFAULT_CERT_DIR)) {
        writeln!(report, "With the chart, add {} to hostPaths.certificates.\n", outside.display())?;
    }
    let Some(change) = setup::adoption(kubelet, folder)? else {
        return Ok(report
            + "The kubelet's configuration names the bundle already. `hangup doctor` checks the rest.\n");
    };
    if let Change::File(edit) = &change {
        let instead = "`hangup serve --auto-trust` edits no configuration";
        match managed::owner(&edit.path) {
            Some(Owner::Forbids(why)) => bail!("will not change {}: {why}; {instead}", edit.path.display()),
            Some(Owner::Reverts(when)) => writeln!(report, "{when}, which undoes this change. {instead}.\n")?,
            None => {}
        }
    }
    let next = match &change {
        _ if args.apply => apply(&[change])?,
        Change::File(_) => {
            describe(&change) + "\nThat file is unchanged. `hangup setup --apply` changes it.\n"
        }
        Change::Flag { .. } => describe(&change) + "\n",
    };
    Ok(report + &next)
}

fn undo(kubelet: &KubeletSettings, folder: &Folder) -> anyhow::Result<String> {
    let done = match &setup::reversal(kubelet, folder)?[..] {
        [] => "The kubelet's configuration does not name the bundle, so there is nothing to undo.\n".into(),
        changes => apply(changes)?,
    };
    Ok(format!("{done}Once the kubelet has restarted, {} can be removed.\n", folder.path().display()))
}

/// Fails at a change that is not ours to make, having made those before it.
fn apply(changes: &[Change]) -> anyhow::Result<String> {
    for change in changes {
        let Change::File(edit) = change else { bail!(describe(change)) };
        edit.apply()?;
    }
    let made: String = changes.iter().map(describe).collect();
    Ok(format!("{made}\nChanged. Now run `{RESTART}`: pods keep running, and open sessions end.\n"))
}

fn describe(change: &Change) -> String {
    match change {
        Change::File(edit) => {
            let path = edit.path.display();
            edit.lines()
                .map(|(number, old, new)| format!("{path}, line {number}\n-{old}\n+{new}\n"))
                .collect()
        }
        Change::Flag { from, to } => format!(
            "the kubelet is started with --client-ca-file={from}, which hangup does not edit; \
             make it --client-ca-file={to} and restart the kubelet"
        ),
    }
}
