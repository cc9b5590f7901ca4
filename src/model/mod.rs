//! The plain types that every other module shares.

pub mod cause;
pub mod deadlines;
pub mod duration;
mod fate;
pub mod flag_values;
mod obstacle;
mod reason;
mod refusal;
mod resume;
mod target;
mod tcp;
pub mod text;

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use fate::{Fate, Verdict};
pub use obstacle::{Obstacle, StandDownCause, StockCause};
pub use reason::Reason;
pub use refusal::Refusal;
pub use resume::ResumeOutcome;
pub use target::{Kind, Target};
pub use tcp::TcpHealth;

/// Declares a closed set of names, which bounds every metric label made from it.
macro_rules! labels {
    ($(#[$doc:meta])* $name:ident { $($(#[$case_doc:meta])* $case:ident = $label:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($(#[$case_doc])* $case,)+ }

        impl $name {
            #[allow(dead_code, reason = "not every set is iterated")]
            pub const ALL: &[Self] = &[$(Self::$case,)+];
            #[allow(dead_code, reason = "not every set labels a metric")]
            pub const LABELS: &[&str] = &[$($label,)+];

            pub fn label(self) -> &'static str {
                match self { $(Self::$case => $label,)+ }
            }
        }
    };
}
pub(crate) use labels;

labels! {
    /// What the connection speaks after the 101.
    Protocol {
        Spdy = "spdy",
        WebSocket = "websocket",
        /// SPDY inside WebSocket messages.
        Tunnel = "tunnel",
    }
}

labels! {
    /// Where a session is in its life; `session::engine::lifecycle` has the diagram.
    State {
        Opening = "opening",
        Open = "open",
        ClientClosed = "client_closed",
        UpstreamClosed = "upstream_closed",
        Draining = "draining",
        Lingering = "lingering",
    }
}

impl State {
    pub fn has_left_upstream(self) -> bool {
        match self {
            Self::Opening | Self::Open | Self::ClientClosed => false,
            Self::UpstreamClosed | Self::Draining | Self::Lingering => true,
        }
    }
}

labels! {
    /// What a session needs next.
    Waiting {
        /// The client has opened no stream.
        Streams = "streams",
        /// Nothing is queued; either side may speak.
        Payload = "payload",
        /// Stdin has ended and no status has come.
        Exit = "exit",
        /// The runtime is not reading its input.
        RuntimeRead = "runtime_read",
        /// The client is not reading its output.
        ClientRead = "client_read",
        UpstreamClose = "upstream_close",
        ClientClose = "client_close",
    }
}

labels! {
    /// What keeps a session from leaving the kubelet blocked on the runtime.
    Guard {
        /// We talk to the runtime ourselves, so the kubelet holds nothing.
        Takeover = "takeover",
        /// The session goes through the kubelet, with never enough unread input to block it.
        Pacer = "pacer",
        None = "none",
    }
}

labels! {
    /// The [`Guard`] that a node gives new sessions.
    GuardLabel {
        /// The takeover has passed its start-up proof, and has yet to meet a real session.
        Unproven = "unproven",
        Takeover = "takeover",
        Pacer = "pacer",
        None = "none",
    }
}

labels! {
    /// What became of the attempt to take a session over.
    TakeoverOutcome {
        TakenOver = "taken_over",
        /// The request was marked, yet the kubelet answered 101.
        Missed = "missed",
        /// The runtime refused the spoiled request, and no copy of that request came.
        CopyLost = "copy_lost",
        /// The runtime could not be dialled, or did not know its token.
        RuntimeFailed = "runtime_failed",
        Unmarked = "unmarked",
    }
}

labels! {
    /// What became of a WebSocket upgrade that Kubernetes itself would translate to SPDY.
    Translation {
        Translated = "translated",
        Off = "off",
        /// The caller's token rides in a subprotocol, which a SPDY request cannot carry.
        Token = "token",
        /// The kubelet might read the request otherwise than we do.
        Unusual = "unusual",
        SpdyRefused = "spdy_refused",
    }
}

/// What stands between the user and us, as far as the request shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    /// Nothing: the user's program dialled the kubelet's port.
    Direct,
    /// An apiserver that copies bytes.
    Relay,
    /// An apiserver that turns WebSocket into SPDY. It absorbs probes.
    Translator,
}

impl Via {
    pub fn of(user_agent: Option<&[u8]>, forwarded: bool) -> Self {
        match user_agent {
            _ if forwarded => Self::Relay,
            Some(agent) if agent.starts_with(b"Go-http-client/") => Self::Translator,
            _ => Self::Direct,
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Relay => "relay",
            Self::Translator => "translator",
        }
    }
}

/// Who called, as far as we can tell. Only the kubelet reads tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Caller {
    Anonymous,
    Token,
    /// The common name of a certificate that verified, made printable.
    Certificate(String),
    UntrustedCertificate,
}

impl Caller {
    pub fn auth(&self) -> &'static str {
        match self {
            Self::Anonymous => "anonymous",
            Self::Token => "token",
            Self::Certificate(_) => "certificate",
            Self::UntrustedCertificate => "untrusted_certificate",
        }
    }

    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Certificate(name) => Some(name),
            Self::Anonymous | Self::Token | Self::UntrustedCertificate => None,
        }
    }
}

/// A request for a session.
#[derive(Clone, Debug)]
pub struct About {
    pub target: Target,
    pub caller: Caller,
    pub peer: SocketAddr,
    pub via: Via,
    pub claims: Claims,
}

/// What a request's headers say of its origin, made printable. Nobody has checked it.
#[derive(Clone, Debug, Default)]
pub struct Claims {
    /// The last entry of `X-Forwarded-For`, which is the one that a relaying apiserver adds.
    pub address: Option<String>,
    pub user_agent: Option<String>,
}

/// What an operator has said of a kill, made printable. Only root on the node can say it.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct KillNote {
    pub killed_by: Option<String>,
    pub kill_reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowSize {
    pub columns: u16,
    pub rows: u16,
}

/// A window size of ours, by which a terminal's process is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    Set(WindowSize),
    /// Put the client's own size back.
    Remove,
}

/// A peer that could foresee these numbers could pass its own socket or process off as another session's.
pub fn random() -> u32 {
    RandomState::new().hash_one(()) as u32
}

/// Locks even after a panic elsewhere, which must end one session only. No lock of ours guards
/// anything that a panic could leave half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
