//! What a 101 response settled on.

use crate::model::{Kind, Protocol};

pub const TUNNEL_PREFIX: &str = "SPDY/3.1+";
pub const PORT_FORWARD: &str = "portforward.k8s.io";
pub const V4: &str = "v4.channel.k8s.io";
pub const V5: &str = "v5.channel.k8s.io";

/// The first byte of a WebSocket message in exec and attach.
pub mod channel {
    pub const STDIN: u8 = 0;
    pub const STDOUT: u8 = 1;
    pub const STDERR: u8 = 2;
    pub const ERROR: u8 = 3;
    pub const RESIZE: u8 = 4;
    /// Version 5 only: the second byte names a stream that has ended.
    pub const CLOSE: u8 = 255;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dialect {
    pub protocol: Protocol,
    /// `None` for a subprotocol that we do not know, whose bytes are relayed unread.
    pub version: Option<u8>,
    pub base64: bool,
    /// This is what the client speaks, and the kubelet speaks SPDY.
    pub translated: bool,
}

impl Dialect {
    /// `subprotocol` is the server's choice, or empty.
    pub fn negotiated(kind: Kind, websocket: bool, subprotocol: &str) -> Self {
        let tunnelled = subprotocol.strip_prefix(TUNNEL_PREFIX).filter(|_| websocket);
        let protocol = match tunnelled {
            Some(_) => Protocol::Tunnel,
            None if websocket => Protocol::WebSocket,
            None => Protocol::Spdy,
        };
        let name = tunnelled.unwrap_or(subprotocol);
        let version = match (kind, protocol) {
            (Kind::Other, _) | (Kind::Exec | Kind::Attach, Protocol::Tunnel) => None,
            (Kind::PortForward, Protocol::Spdy | Protocol::Tunnel) => {
                matches!(name, PORT_FORWARD | "").then_some(1)
            }
            (_, Protocol::Spdy | Protocol::WebSocket) => match name {
                "" | "channel.k8s.io" => Some(1),
                "base64.channel.k8s.io" if websocket => Some(1),
                "v2.channel.k8s.io" => Some(2),
                "v3.channel.k8s.io" => Some(3),
                V4 => Some(4),
                "v4.base64.channel.k8s.io" if websocket => Some(4),
                V5 => Some(5),
                _ => None,
            },
        };
        Self { protocol, version, base64: name.ends_with("base64.channel.k8s.io"), translated: false }
    }

    pub fn unknown(protocol: Protocol) -> Self {
        Self { protocol, version: None, base64: false, translated: false }
    }

    /// Whether WebSocket channels are turned into SPDY streams.
    pub fn translates_channels(&self) -> bool {
        self.translated && self.protocol == Protocol::WebSocket
    }

    /// Whether the frames inside any envelope are SPDY's.
    pub fn carries_spdy(&self) -> bool {
        self.translated || self.protocol != Protocol::WebSocket
    }

    /// Earlier versions report failure as plain text, and success as silence.
    pub fn has_json_status(&self) -> bool {
        self.version >= Some(4)
    }

    /// From Kubernetes 1.36 the kubelet itself answers these, and speaks SPDY to the runtime.
    pub fn kubelet_may_end_websocket(&self) -> bool {
        self.kubelet_may_translate() || (self.protocol == Protocol::Tunnel && !self.translated)
    }

    /// From Kubernetes 1.36 the kubelet ends this WebSocket itself. Its echoes then say nothing of the
    /// runtime, and a Close frame does not make it let go.
    pub fn kubelet_may_translate(&self) -> bool {
        !self.carries_spdy() && self.version == Some(5)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn knows_the_kubernetes_subprotocols_and_no_others() {
        for (kind, websocket, name, protocol, version, base64) in [
            (Kind::Exec, false, "v4.channel.k8s.io", Protocol::Spdy, Some(4), false),
            (Kind::Attach, true, "", Protocol::WebSocket, Some(1), false),
            (Kind::Exec, true, "v4.base64.channel.k8s.io", Protocol::WebSocket, Some(4), true),
            (Kind::PortForward, true, "SPDY/3.1+portforward.k8s.io", Protocol::Tunnel, Some(1), false),
            (Kind::PortForward, true, "SPDY/3.1+other", Protocol::Tunnel, None, false),
            (Kind::Exec, true, "v6.channel.k8s.io", Protocol::WebSocket, None, false),
            (Kind::Other, false, "v4.channel.k8s.io", Protocol::Spdy, None, false),
        ] {
            assert_eq!(
                Dialect::negotiated(kind, websocket, name),
                Dialect { protocol, version, base64, translated: false },
                "{name}"
            );
        }
    }
}
