//! How full each host-local pool is.

use std::net::IpAddr;

use serde_json::Value;

use crate::audit::cni::{Attachment, CniStore, parse_cidr};

/// One of a network's range sets, from each of which a pod gets one address.
#[derive(Debug, PartialEq)]
pub struct AddressPool {
    pub network: String,
    /// The subnet of the set's first range.
    pub subnet: String,
    pub leases: u64,
    pub addresses: u64,
}

struct Range {
    subnet: String,
    ipv4: bool,
    first: u128,
    last: u128,
    gateway: u128,
}

/// `current` holds the configurations that the runtime uses now, if the runtime reports them.
pub fn pools(store: &CniStore, current: &[Value]) -> Vec<AddressPool> {
    let mut pools = Vec::new();
    for network in &store.networks {
        let attachments = store.claims.values().flat_map(|claim| &claim.attachments);
        let newest = attachments.filter(|one| one.network == *network).max_by_key(|one| one.written);
        let config =
            current.iter().find(|config| config["name"] == **network).or(newest.map(|one| &one.config));
        let mut sets = config.map(configured).unwrap_or_default();
        if sets.is_empty() {
            sets = newest.map(implied).unwrap_or_default();
        }
        let leased = store.leased(network);
        pools.extend(sets.iter().filter_map(|set| {
            Some(AddressPool {
                network: network.clone(),
                subnet: set.first()?.subnet.clone(),
                leases: leased.iter().filter(|address| set.iter().any(|range| range.holds(**address))).count()
                    as u64,
                addresses: set.iter().map(Range::size).fold(0, u64::saturating_add),
            })
        }));
    }
    pools
}

fn configured(config: &Value) -> Vec<Vec<Range>> {
    let plugins = config["plugins"].as_array().map_or(std::slice::from_ref(config), Vec::as_slice);
    let Some(ipam) = plugins.iter().map(|plugin| &plugin["ipam"]).find(|ipam| ipam["type"] == "host-local")
    else {
        return Vec::new();
    };
    let sets = ipam["ranges"].as_array().into_iter().flatten().filter_map(Value::as_array);
    let sets = sets.map(|set| set.iter().filter_map(Range::parse).collect::<Vec<_>>());
    Range::parse(ipam)
        .map(|range| vec![range])
        .into_iter()
        .chain(sets)
        .filter(|set| !set.is_empty())
        .collect()
}

/// A plugin such as flannel writes host-local's configuration itself, but its result shows the subnet.
fn implied(attachment: &Attachment) -> Vec<Vec<Range>> {
    attachment
        .addresses()
        .filter_map(|(address, prefix)| Some(vec![Range::whole(address, prefix)?]))
        .collect()
}

impl Range {
    fn parse(range: &Value) -> Option<Self> {
        let (address, prefix) = parse_cidr(range["subnet"].as_str()?)?;
        let whole = Self::whole(address, prefix)?;
        let field = |name: &str| range[name].as_str()?.parse().ok().map(number);
        Some(Self {
            first: field("rangeStart").unwrap_or(whole.first),
            last: field("rangeEnd").unwrap_or(whole.last),
            gateway: field("gateway").unwrap_or(whole.gateway),
            ..whole
        })
    }

    /// host-local skips the network's own address and IPv4's broadcast, and needs two host bits.
    fn whole(address: IpAddr, prefix: u32) -> Option<Self> {
        let ipv4 = address.is_ipv4();
        let host_bits = (if ipv4 { 32u32 } else { 128 }).checked_sub(prefix).filter(|bits| *bits >= 2)?;
        let hosts = u128::MAX >> (128 - host_bits);
        let base = number(address) & !hosts;
        let network = if ipv4 { IpAddr::V4((base as u32).into()) } else { IpAddr::V6(base.into()) };
        let (first, last) = (base + 1, (base | hosts) - u128::from(ipv4));
        Some(Self { subnet: format!("{network}/{prefix}"), ipv4, first, last, gateway: first })
    }

    fn holds(&self, address: IpAddr) -> bool {
        address.is_ipv4() == self.ipv4 && (self.first..=self.last).contains(&number(address))
    }

    fn size(&self) -> u64 {
        let gateway = u128::from((self.first..=self.last).contains(&self.gateway));
        let size = self.last.checked_sub(self.first).map_or(0, |span| span.saturating_add(1) - gateway);
        size.try_into().unwrap_or(u64::MAX)
    }
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn counts_what_host_local_would_hand_out_and_survives_ranges_that_make_no_sense() {
        let between = |start, end| json!({"subnet": "10.0.0.0/24", "rangeStart": start, "rangeEnd": end});
        let ranges =
            json!([[{"subnet": "10.0.0.0/29"}, {"subnet": "10.0.1.0/30"}], [{"subnet": "fd00::/120"}]]);
        for (mut ipam, expected) in [
            (json!({"subnet": "10.0.0.0/24"}), &[253][..]),
            (between("10.0.0.10", "10.0.0.12"), &[3]),
            (json!({"ranges": ranges}), &[6, 254]),
            (json!({"subnet": "::/0"}), &[u64::MAX]),
            (between("10.0.0.9", "10.0.0.2"), &[0]),
            (json!({"subnet": "usePodCidr"}), &[]),
            (json!({"subnet": "10.0.0.1/32"}), &[]),
            (json!({"subnet": "10.0.0.0/33"}), &[]),
        ] {
            ipam["type"] = "host-local".into();
            let sets = configured(&json!({"plugins": [{"type": "portmap"}, {"ipam": ipam}]}));
            let sizes: Vec<u64> = sets.iter().map(|set| set.iter().map(Range::size).sum()).collect();
            assert_eq!(sizes, expected, "{ipam}");
        }
    }
}
