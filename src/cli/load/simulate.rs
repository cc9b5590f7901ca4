//! `hangup load simulate`.

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::load::interrupt::Interrupt;
use crate::load::sim::{Pki, Relay, SimNode};

#[derive(clap::Args)]
#[command(
    after_help = "Prints its address, then serves pod default/simulated until interrupted. It runs no real command."
)]
pub struct SimulateArgs {
    /// A loopback address; port 0 picks a free one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:0", value_parser = loopback)]
    listen: SocketAddr,
    /// A new or empty folder for ca.crt and the certificates and keys named kubelet, client and node-ca
    #[arg(long, value_name = "DIR")]
    pki_dir: PathBuf,
    /// How streams reach the simulated runtime
    #[arg(long, value_enum, default_value = "current")]
    relay: Relay,
    /// SO_RCVBUF and SO_SNDBUF for its connections, so that thousands of stalled ones fit in the kernel's memory
    #[arg(long, value_name = "BYTES")]
    socket_buffer: Option<u32>,
}

pub async fn run(args: SimulateArgs) -> Result<()> {
    let (pki, mut interrupt) = (Arc::new(Pki::generate()?), Interrupt::listen()?);
    let node =
        SimNode::start(args.listen, args.relay, pki.clone(), args.socket_buffer).context("--listen")?;
    pki.save(&args.pki_dir).with_context(|| format!("--pki-dir {}", args.pki_dir.display()))?;
    writeln!(std::io::stdout(), "{}", node.address)?;
    interrupt.next().await;
    Ok(())
}

fn loopback(text: &str) -> Result<SocketAddr, &'static str> {
    let address = text.parse().ok().filter(|address: &SocketAddr| address.ip().is_loopback());
    address.ok_or("write a loopback address and a port, such as 127.0.0.1:20250")
}
