//! `kube_exec POD COMMAND...` runs a command with kube-rs, for the cluster tests.
//!
//! Exits with the code that the library reports, or 200 when it reports none.

use std::process::ExitCode;

use anyhow::Context;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::api::{Api, AttachParams};
use tokio::io::{AsyncRead, AsyncReadExt};

const NO_EXIT_CODE: u8 = 200;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<ExitCode> {
    let mut arguments = std::env::args().skip(1);
    let pod = arguments.next().context("usage: kube_exec POD COMMAND...")?;
    let pods = Api::<Pod>::default_namespaced(kube::Client::try_default().await?);
    let params = AttachParams::default().max_stdout_buf_size(64 * 1024);
    let mut process = pods.exec(&pod, arguments.collect::<Vec<_>>(), &params).await?;

    let status = process.take_status().context("no status channel")?;
    tokio::try_join!(
        copy(process.stdout().context("no stdout")?, std::io::stdout()),
        copy(process.stderr().context("no stderr")?, std::io::stderr()),
    )?;
    Ok(status.await.and_then(exit_code).unwrap_or(NO_EXIT_CODE).into())
}

/// Writes block on purpose: a slow reader of our output must slow the session down.
async fn copy(mut from: impl AsyncRead + Unpin, mut to: impl std::io::Write) -> std::io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    loop {
        let count = from.read(&mut buffer).await?;
        if count == 0 {
            return Ok(());
        }
        to.write_all(&buffer[..count])?;
        to.flush()?;
    }
}

fn exit_code(status: Status) -> Option<u8> {
    if status.status.as_deref() == Some("Success") {
        return Some(0);
    }
    let mut causes = status.details?.causes?.into_iter();
    causes.find(|cause| cause.reason.as_deref() == Some("ExitCode"))?.message?.parse().ok()
}
