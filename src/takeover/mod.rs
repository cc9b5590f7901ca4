//! Takes the kubelet out of a session, once the kubelet has authorized that session.
//!
//! ```text
//! decide:  client --> hangup --> kubelet --> the runtime gives the kubelet a URL that is good once
//! carry:   client <== TLS ==> hangup <== plain TCP ==> runtime
//! ```
//!
//! The kubelet never shows that URL, but it requests it over loopback, with the `Host` that its caller chose.
//! So the proxy marks its request with the `Host` of a [`Ticket`]. An nftables rule copies the kubelet's request
//! to us and spoils it, the runtime refuses it without spending the token, and the copy tells us what to dial.

mod guards;
mod health;
mod mark;
mod table;

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http::HeaderValue;
use tokio::io::AsyncWriteExt;
use tokio::sync::{Semaphore, SemaphorePermit};

pub use guards::{Guards, NodeGuard, Pacing};
use health::{Health, TakeoverHealth};
pub use mark::StreamUrl;
use mark::Word;
use table::{ArmingSocket, SpoilingTable};

use crate::model::{TakeoverOutcome, lock};
use crate::nftables::{LogGroup, Netfilter};
use crate::telemetry::catalog;

/// Far from the low numbers that network plugins and ulogd use.
const LOG_GROUPS: Range<u16> = 18_432..18_688;
/// Marked requests under way, for each of the two kinds of caller. Even if every copy is lost, the runtime is
/// then left with fewer unspent tokens than the 1,000 at which it refuses all sessions.
const MAX_MARKED: usize = 256;
/// How long a request waits to be one of those, before it goes through the kubelet instead.
const TURN_PATIENCE: Duration = Duration::from_secs(5);
/// Room for a copy of every marked request. The kernel counts about 4 KiB for each.
const LOG_QUEUE: usize = 2 * MAX_MARKED * (8 << 10);
/// After a client has left, the kubelet may still send the request that it was about to.
const ABANDONED_FOR: Duration = Duration::from_secs(5);
const MAX_TICKETS: usize = 4096;
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);
const LOOPBACK_PATIENCE: Duration = Duration::from_secs(2);

pub struct Takeover {
    secret: Word,
    log: LogGroup,
    /// On while there is a ticket. It is set only under their lock.
    switch: ArmingSocket,
    tickets: Mutex<HashMap<Word, Pending>>,
    health: Mutex<Health>,
    /// For callers with no verified certificate, and for those with one, whom strangers must not delay.
    turns: [Semaphore; 2],
}

#[derive(Default)]
struct Pending {
    url: Option<StreamUrl>,
    /// When its client left.
    abandoned: Option<Instant>,
}

/// One marked request. If it is dropped unsettled, its token is spent for it.
pub struct Ticket<'a> {
    takeover: &'a Takeover,
    word: Word,
    issued: Instant,
    _turn: SemaphorePermit<'a>,
}

impl Takeover {
    /// Installs the table and proves that it works. The table stays for as long as the returned upkeep does.
    fn start() -> io::Result<(Arc<Self>, impl Future<Output = ()>)> {
        let netfilter = Netfilter::open()?;
        SpoilingTable::remove_dead(&netfilter)?;
        let log = LogGroup::bind_first_free(LOG_GROUPS)?;
        log.set_queue_size(LOG_QUEUE)?;
        let secret = mark::random_word();
        let table = SpoilingTable::install(netfilter, log.number, secret)?;
        let takeover = Arc::new(Self {
            secret,
            switch: ArmingSocket::new(log.number)?,
            log,
            tickets: Mutex::default(),
            health: Mutex::new(Health::new(Instant::now())),
            turns: [(); 2].map(|()| Semaphore::new(MAX_MARKED)),
        });
        takeover.switch.set(true);
        takeover.prove()?;
        takeover.switch.set(false);
        Ok((takeover.clone(), takeover.keep_up(table)))
    }

    /// `None` if the request is to go through the kubelet. `verified` callers have a trusted certificate.
    pub async fn ticket(&self, verified: bool) -> Option<Ticket<'_>> {
        let turn = self.turns[usize::from(verified)].acquire();
        let turn = tokio::time::timeout(TURN_PATIENCE, turn).await.ok()?.ok()?;
        let (word, issued) = (mark::random_word(), Instant::now());
        let may_mark = lock(&self.health).may_mark(issued);
        may_mark.then(|| {
            let mut tickets = lock(&self.tickets);
            tickets.insert(word, Pending::default());
            self.switch.set(true);
            Ticket { takeover: self, word, issued, _turn: turn }
        })
    }

    fn standing(&self) -> TakeoverHealth {
        lock(&self.health).standing(Instant::now())
    }

    /// Sends a marked request to a listener of our own, which must find it spoiled while we get its copy.
    fn prove(&self) -> io::Result<()> {
        let (listener, ticket) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, mark::random_word());
        let request =
            [b"GET /proof HTTP/1.1\r\nHost: ", &mark::host(self.secret, ticket)[..], b"\r\n\r\n"].concat();
        let mut client = TcpStream::connect_timeout(&listener.local_addr()?, LOOPBACK_PATIENCE)?;
        client.write_all(&request)?;
        let (mut server, mut received) = (listener.accept()?.0, vec![0; request.len()]);
        server.set_read_timeout(Some(LOOPBACK_PATIENCE))?;
        server.read_exact(&mut received)?;
        let mut copied = false;
        self.log.drain(|_, packet| {
            copied |= mark::read_copy(packet, self.secret).is_some_and(|it| it.0 == ticket)
        });
        match (copied, received != request) {
            (true, true) => Ok(()),
            (false, _) => Err(io::Error::other("its rule copied no packet")),
            (true, false) => Err(io::Error::other("its rule changed no packet")),
        }
    }

    /// Gives each waiting copy to its ticket. Only the first copy with a pending ticket counts.
    fn read_copies(&self, tickets: &mut HashMap<Word, Pending>) {
        self.log.drain(|_, packet| {
            if let Some((ticket, url)) = mark::read_copy(packet, self.secret)
                && let Some(pending) = tickets.get_mut(&ticket)
            {
                pending.url.get_or_insert(url);
            }
        });
    }

    async fn keep_up(self: Arc<Self>, mut table: SpoilingTable) {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            // A table that cannot be put back is no passing lapse, so its misses count.
            let mended = table.mend().unwrap_or(false);
            if mended {
                tracing::info!("another tool has changed the takeover's nftables table; it is back");
            }
            lock(&self.health).table_checked(mended, Instant::now());
            let tickets = &mut *lock(&self.tickets);
            self.read_copies(tickets);
            let was_armed = !tickets.is_empty();
            tickets.retain(|_, pending| match (pending.abandoned, &pending.url) {
                (None, _) => true,
                (Some(since), None) => since.elapsed() < ABANDONED_FOR,
                (Some(_), Some(url)) => {
                    tokio::spawn(tokio::time::timeout(LOOPBACK_PATIENCE, spend(url.clone())));
                    false
                }
            });
            // The table disarms by itself, and a request may wait for a stuck kubelet for longer than that.
            if was_armed {
                self.switch.set(!tickets.is_empty());
            }
        }
    }
}

impl Ticket<'_> {
    pub fn host(&self) -> HeaderValue {
        let mut host =
            HeaderValue::try_from(mark::host(self.takeover.secret, self.word)).expect("it is base64");
        host.set_sensitive(true);
        host
    }

    /// The kernel queues the copy before the runtime sees the request, so after the runtime's answer it is
    /// either here or lost.
    pub fn url(&self) -> Option<StreamUrl> {
        let tickets = &mut *lock(&self.takeover.tickets);
        self.takeover.read_copies(tickets);
        tickets.get(&self.word)?.url.clone()
    }

    /// The request has had its answer. `None` for an answer that says nothing of the takeover, such as a 403.
    pub fn settle(self, outcome: Option<TakeoverOutcome>) {
        lock(&self.takeover.tickets).remove(&self.word);
        if let Some(outcome) = outcome {
            catalog::TAKEOVERS.counter([outcome.label()]).increment(1);
            lock(&self.takeover.health).record(outcome, self.issued, Instant::now());
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut tickets = lock(&self.takeover.tickets);
        if tickets.len() > MAX_TICKETS {
            tickets.remove(&self.word);
        }
        tickets.entry(self.word).and_modify(|pending| pending.abandoned = Some(Instant::now()));
        if tickets.is_empty() {
            self.takeover.switch.set(false);
        }
    }
}

/// A request that asks for no upgrade spends the token, and starts nothing.
async fn spend(url: StreamUrl) -> io::Result<()> {
    let mut stream = tokio::net::TcpStream::connect(url.address).await?;
    let request = format!("GET {} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n", url.path);
    stream.write_all(request.as_bytes()).await?;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
}
