//! HTTP/1.1 on a connection of its own, up to and including the upgrade.

use std::pin::pin;

use anyhow::Result;
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::client::conn::http1;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

/// A busy kubelet's metrics are a few megabytes.
const MAX_BODY: usize = 32 << 20;

pub enum HttpReply {
    Upgraded(Response<()>, Upgraded),
    Plain(Response<Bytes>),
}

pub async fn exchange<S>(stream: S, request: Request<()>) -> Result<HttpReply>
where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
{
    // As Go writes them.
    let (mut sender, connection) =
        http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream)).await?;
    let mut answer = pin!(async {
        let mut response = sender.send_request(request.map(|()| Empty::<Bytes>::new())).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let upgraded = hyper::upgrade::on(&mut response).await?;
            return Ok(HttpReply::Upgraded(response.map(drop), upgraded));
        }
        let (head, body) = response.into_parts();
        let body = Limited::new(body, MAX_BODY).collect().await.map_err(anyhow::Error::from_boxed)?;
        Ok(HttpReply::Plain(Response::from_parts(head, body.to_bytes())))
    });
    tokio::select! {
        answer = &mut answer => return answer,
        // Its errors reach the answer too.
        _ = connection.with_upgrades() => {}
    }
    answer.await
}
