//! Whether a sandbox's claim on the network is a leak, and whether it is safe to undo.

use std::time::{Duration, SystemTime};

use super::namespaces::Namespaces;
use crate::audit::cni::NetworkClaim;
use crate::audit::remedy::Teardown;
use crate::audit::{Finding, FindingKind, Remedy};
use crate::host::cri::{Detail, Sandbox};
use crate::host::{age, some_of};

/// The kubelet gives up on starting a sandbox after four minutes.
const LONGEST_SET_UP: Duration = Duration::from_secs(300);

/// A claim whose sandbox is not running, and all that we know around it.
pub struct SuspectClaim<'a> {
    pub id: &'a str,
    pub claim: &'a NetworkClaim,
    /// The runtime's record of the sandbox, if the runtime knows the sandbox.
    pub known: Option<(&'a Sandbox, Detail)>,
    /// The inode of the namespace that its cache entry names, if that still exists.
    pub own_namespace: Option<u64>,
    pub cache_unreadable: bool,
    pub plugin_running: bool,
    /// The kubelet has no directory for the sandbox's pod, or the pod has a later sandbox.
    pub pod_moved_on: bool,
    pub runtime_started: Option<SystemTime>,
}

impl SuspectClaim<'_> {
    pub fn judge(&self, namespaces: Result<&Namespaces, &anyhow::Error>, now: SystemTime) -> Finding {
        let since_death = self
            .known
            .as_ref()
            .map(|(sandbox, detail)| sandbox.created.max(detail.last_exit.unwrap_or(sandbox.created)));
        let age = age(now, self.claim.written().max(since_death.unwrap_or(SystemTime::UNIX_EPOCH)));
        let through_runtime = self.known.is_some();
        let remedy = match self.obstacle(namespaces, age) {
            Some(why) => Remedy::Leave(why),
            None => Remedy::TearDownNetwork(Teardown {
                sandbox: self.id.into(),
                through_runtime,
                claim: self.claim.clone(),
            }),
        };
        let kind = if through_runtime { FindingKind::DeadSandbox } else { FindingKind::StaleLease };
        let cached_pod = self.claim.argument("K8S_POD_NAMESPACE").zip(self.claim.argument("K8S_POD_NAME"));
        let cached_pod = cached_pod.map(|(namespace, name)| format!("{namespace}/{name}"));
        Finding {
            pod: self.known.as_ref().map(|(sandbox, _)| sandbox.pod.clone()).or(cached_pod),
            evidence: self.evidence(namespaces.ok()),
            ..Finding::new(kind, format!("sandbox {}", self.id), age, remedy)
        }
    }

    fn obstacle(&self, namespaces: Result<&Namespaces, &anyhow::Error>, age: Duration) -> Option<String> {
        if let Some((sandbox, detail)) = &self.known {
            if detail.host_network {
                return Some("it is on the host network, which has nothing to tear down".into());
            }
            if sandbox.live_containers() > 0 {
                return Some("some of its containers have not exited".into());
            }
        }
        if self.cache_unreadable {
            return Some("its cache entry cannot be read".into());
        }
        if self.plugin_running {
            return Some("the runtime is running a CNI plugin for it".into());
        }
        let in_use = match namespaces {
            Ok(namespaces) => in_use(self.claim, self.own_namespace, self.known.is_some(), namespaces),
            Err(error) => Some(format!("cannot tell whether its address is in use: {error:#}")),
        };
        in_use.or_else(|| self.may_be_starting(age).then(|| "the runtime may still be setting it up".into()))
    }

    /// Between `ADD` and its first process, a sandbox looks just like one that the runtime has lost.
    fn may_be_starting(&self, age: Duration) -> bool {
        let can_start = self.own_namespace.is_some() || self.known.is_some();
        let has_run = self.known.as_ref().is_some_and(|(sandbox, _)| !sandbox.containers.is_empty());
        let runtime_restarted = self.runtime_started.is_some_and(|started| started > self.claim.written());
        can_start && age < LONGEST_SET_UP && !(has_run || runtime_restarted || self.pod_moved_on)
    }

    fn evidence(&self, namespaces: Option<&Namespaces>) -> Vec<String> {
        let leases = self.claim.leases.iter().map(|lease| format!("{} in {}", lease.address, lease.network));
        let holds = match self.claim.leases.len() {
            0 => "it holds no lease, but its network was never fully torn down".into(),
            _ => format!("it holds {}", some_of(leases)),
        };
        let runtime = if self.known.is_some() {
            "the runtime lists it as not ready"
        } else {
            "the runtime does not know it"
        };
        let mut evidence = vec![holds, runtime.into()];
        let own = self.own_namespace.and_then(|inode| namespaces?.all.get(&inode));
        evidence.extend(
            own.map(|namespace| format!("its network namespace is kept alive by {}", namespace.holder)),
        );
        evidence
    }
}

/// Why the claim's addresses must stay leased, if they must.
///
/// An address may remain only in the sandbox's own empty namespace, from which `DEL` takes it. The
/// runtime knows which namespace that is even when we do not.
pub fn in_use(
    claim: &NetworkClaim,
    own: Option<u64>,
    through_runtime: bool,
    namespaces: &Namespaces,
) -> Option<String> {
    if let Some(namespace) =
        own.and_then(|inode| namespaces.all.get(&inode)).filter(|namespace| namespace.occupied)
    {
        return Some(format!("its network namespace is in use by {}", namespace.holder));
    }
    for (inode, namespace) in &namespaces.all {
        let may_be_own = own.map_or(through_runtime && !namespace.occupied, |own| own == *inode);
        if let Some(lease) =
            claim.leases.iter().find(|lease| !may_be_own && namespace.addresses.contains(&lease.address))
        {
            return Some(format!("{} is in use by {}", lease.address, namespace.holder));
        }
    }
    // A veth dies with its other end, so that end is in a namespace that we cannot see.
    let mut links = claim.attachments.iter().filter_map(|attachment| attachment.host_link());
    let link =
        links.find(|link| own.is_none() && !through_runtime && namespaces.host_links.contains(*link))?;
    Some(format!("its interface {link} still leads to a network namespace"))
}

#[cfg(test)]
pub mod tests {
    use std::time::UNIX_EPOCH;

    use serde_json::json;

    use super::super::namespaces::NetworkNamespace;
    use super::*;
    use crate::audit::cni::{AddressLease, Attachment};

    const ADDRESS: [u8; 4] = [10, 0, 0, 2];
    const OWN: u64 = 1;
    const YOUNG: Duration = Duration::from_secs(10);

    pub fn attachment() -> Attachment {
        let inner = json!({"name": "eth0", "sandbox": "/run/netns/a"});
        Attachment {
            path: "results/n-a-eth0".into(),
            network: "n".into(),
            interface: "eth0".into(),
            config: json!({}),
            arguments: Vec::new(),
            capabilities: json!({}),
            result: json!({"interfaces": [{"name": "cni0"}, {"name": "veth1"}, inner]}),
            written: UNIX_EPOCH,
        }
    }

    fn claim() -> NetworkClaim {
        let lease = AddressLease {
            path: "n/10.0.0.2".into(),
            network: "n".into(),
            address: ADDRESS.into(),
            written: UNIX_EPOCH,
        };
        NetworkClaim { leases: vec![lease], attachments: vec![attachment()] }
    }

    fn suspect(claim: &NetworkClaim, own_namespace: Option<u64>) -> SuspectClaim<'_> {
        SuspectClaim {
            id: "a",
            claim,
            known: None,
            own_namespace,
            cache_unreadable: false,
            plugin_running: false,
            pod_moved_on: false,
            runtime_started: None,
        }
    }

    /// A node where this one namespace has the address.
    fn held_by(inode: u64, occupied: bool) -> Namespaces {
        let namespace =
            NetworkNamespace { holder: "it".into(), occupied, addresses: [ADDRESS.into()].into() };
        Namespaces { all: [(inode, namespace)].into(), host_links: ["cni0".into()].into() }
    }

    #[track_caller]
    fn assert_left(suspect: &SuspectClaim<'_>, namespaces: &Namespaces, age: Duration, reason: Option<&str>) {
        let remedy = suspect.judge(Ok(namespaces), UNIX_EPOCH + age).remedy;
        match (remedy.plan(), reason) {
            (Ok(_), None) => {}
            (Err(why), Some(reason)) if why.contains(reason) => {}
            (plan, _) => panic!("{plan:?}"),
        }
    }

    #[test]
    fn an_address_may_remain_only_in_its_own_empty_namespace() {
        let claim = claim();
        for (own, namespaces, reason) in [
            (None, Namespaces::default(), None),
            (Some(OWN), held_by(OWN, false), None),
            (Some(OWN), held_by(OWN, true), Some("namespace is in use")),
            (Some(OWN), held_by(2, false), Some("10.0.0.2 is in use")),
            (None, held_by(2, false), Some("10.0.0.2 is in use")),
            (None, Namespaces { host_links: ["veth1".into()].into(), ..Default::default() }, Some("veth1")),
        ] {
            assert_left(&suspect(&claim, own), &namespaces, LONGEST_SET_UP, reason);
        }
    }

    #[test]
    fn a_young_sandbox_may_be_starting_unless_something_proves_otherwise() {
        let (claim, namespaces) = (claim(), held_by(OWN, false));
        let young = || suspect(&claim, Some(OWN));
        for (suspect, reason) in [
            (young(), Some("setting it up")),
            (SuspectClaim { runtime_started: Some(UNIX_EPOCH), ..young() }, Some("setting it up")),
            (SuspectClaim { runtime_started: Some(UNIX_EPOCH + YOUNG), ..young() }, None),
            (SuspectClaim { pod_moved_on: true, ..young() }, None),
        ] {
            assert_left(&suspect, &namespaces, YOUNG, reason);
        }
    }

    #[test]
    fn the_runtime_stops_only_what_has_run_and_ended_off_the_host_network() {
        let claim = claim();
        for (exited, host_network, reason) in [
            (&[true][..], false, None),
            (&[true, false], false, Some("have not exited")),
            (&[], false, Some("setting it up")),
            (&[true], true, Some("host network")),
        ] {
            let sandbox = Sandbox::with("u", false, exited);
            let known = Some((&sandbox, Detail { host_network, ..Default::default() }));
            assert_left(
                &SuspectClaim { known, ..suspect(&claim, Some(OWN)) },
                &held_by(OWN, false),
                YOUNG,
                reason,
            );
        }
    }

    #[test]
    fn a_dead_sandbox_ages_from_its_last_exit() {
        let (claim, sandbox) = (claim(), Sandbox::with("u", false, &[true]));
        let known =
            Some((&sandbox, Detail { last_exit: Some(UNIX_EPOCH + LONGEST_SET_UP), ..Default::default() }));
        let suspect = SuspectClaim { known, ..suspect(&claim, None) };
        assert_eq!(suspect.judge(Ok(&Namespaces::default()), UNIX_EPOCH + LONGEST_SET_UP + YOUNG).age, YOUNG);
    }

    #[test]
    fn doubt_leaves_the_lease() {
        let (claim, none) = (claim(), Namespaces::default());
        for (suspect, reason) in [
            (SuspectClaim { cache_unreadable: true, ..suspect(&claim, None) }, "cannot be read"),
            (SuspectClaim { plugin_running: true, ..suspect(&claim, None) }, "CNI plugin"),
        ] {
            assert_left(&suspect, &none, YOUNG, Some(reason));
        }
        let blind = suspect(&claim, None).judge(Err(&anyhow::anyhow!("denied")), UNIX_EPOCH + LONGEST_SET_UP);
        assert!(blind.remedy.plan().unwrap_err().contains("cannot tell"));
    }
}
