//! Which addresses the kubelet serves. Steering any other would let more callers reach it.

use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetResponse, SocketId, StateFlags};

use crate::net::diag;
use crate::nftables::Family;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Served {
    One(IpAddr),
    /// Every address of the node, or of one family.
    All(Option<Family>),
}

impl Served {
    /// Asks the kernel about the socket that `upstream` leads to.
    pub fn find(upstream: SocketAddr) -> io::Result<Option<Self>> {
        let mut found = listeners(SocketId::new_v4(), upstream.port())?;
        // A kernel without IPv6 has nothing to tell.
        found.extend(listeners(SocketId::new_v6(), upstream.port()).unwrap_or_default());
        Ok(Self::reached(upstream.ip().to_canonical(), &found))
    }

    fn reached(upstream: IpAddr, listeners: &[Self]) -> Option<Self> {
        let by_preference = [Self::One(upstream), Self::All(Some(Family::of(upstream))), Self::All(None)];
        by_preference.into_iter().find(|served| listeners.contains(served))
    }

    fn of(socket: &InetResponse) -> Self {
        let address = socket.header.socket_id.source_address.to_canonical();
        let dual_stack = socket.nlas.iter().any(|attribute| matches!(attribute, Nla::SkV6Only(false)));
        match address {
            _ if !address.is_unspecified() => Self::One(address),
            IpAddr::V6(_) if dual_stack => Self::All(None),
            IpAddr::V4(_) | IpAddr::V6(_) => Self::All(Some(Family::of(address))),
        }
    }
}

fn listeners(mut socket_id: SocketId, port: u16) -> io::Result<Vec<Served>> {
    socket_id.source_port = port;
    let question = diag::request(socket_id, StateFlags::LISTEN, ExtensionFlags::empty());
    let mut found = Vec::new();
    diag::exchange(question, NLM_F_DUMP, |socket, _| {
        found.extend((socket.header.socket_id.source_port == port).then(|| Served::of(socket)));
        Ok(())
    })?;
    Ok(found)
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use super::*;

    #[test]
    fn a_listener_on_loopback_serves_that_address_alone() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        assert_eq!(Served::find(address).unwrap(), Some(Served::One(address.ip())));
        assert_eq!(Served::find((Ipv4Addr::new(127, 0, 0, 2), address.port()).into()).unwrap(), None);
    }

    #[test]
    fn another_programs_listener_on_the_port_is_not_the_kubelets() {
        let upstream = IpAddr::from([127, 0, 0, 1]);
        let others = [Served::One([10, 0, 0, 1].into()), Served::All(Some(Family::V6))];
        assert_eq!(Served::reached(upstream, &others), None);
        let all = [Served::All(Some(Family::V6)), Served::All(Some(Family::V4))];
        assert_eq!(Served::reached(upstream, &all), Some(Served::All(Some(Family::V4))));
    }
}
