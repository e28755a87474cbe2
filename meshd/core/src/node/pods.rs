//! The pods that have a link on this node, and the host ports that they may have.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::model::{Attachment, PortMapping, Ports, Protocol, Slot};
use crate::plan::Plan;
use crate::problem::{PortConflict, PortUse, Problem};

/// A runtime that has removed a sandbox sends its DEL within this time.
const DEL_TIME: Duration = Duration::from_secs(90);

#[derive(Default)]
pub struct PodTable {
    live: Arc<BTreeMap<Slot, Attachment>>,
    lost: Vec<Attachment>,
    lost_since: BTreeMap<Slot, Instant>,
}

/// What the host's links and records say about the pods of a [`PodTable`].
#[derive(Debug, Default)]
pub struct PodScan {
    /// The slots of the live pods whose links are gone.
    pub gone: Vec<Slot>,
    /// All pods whose links have gone without a DEL. Kubernetes may still take them to be running.
    pub lost: Vec<Attachment>,
    /// The pods that have had their DEL, and whose records are waiting for the cleanup.
    pub retired: Vec<Attachment>,
}

impl PodTable {
    pub(super) fn new(live: Vec<Attachment>) -> Self {
        let live = live.into_iter().map(|pod| (pod.slot, pod)).collect();
        Self {
            live: Arc::new(live),
            ..Self::default()
        }
    }

    pub fn live(&self) -> &Arc<BTreeMap<Slot, Attachment>> {
        &self.live
    }

    pub fn lost(&self) -> &[Attachment] {
        &self.lost
    }

    /// Returns the lost pods whose slot the new one has taken.
    pub(super) fn attach(&mut self, pod: Attachment) -> Vec<Attachment> {
        let replaced = self
            .lost
            .extract_if(.., |lost| lost.slot == pod.slot)
            .collect();
        self.lost_since.remove(&pod.slot);
        Arc::make_mut(&mut self.live).insert(pod.slot, pod);
        replaced
    }

    /// Returns the pods that are gone and that the table did not know of as such.
    pub(super) fn update(
        &mut self,
        now: Instant,
        PodScan {
            gone,
            lost,
            retired,
        }: PodScan,
    ) -> Vec<Attachment> {
        for slot in gone {
            Arc::make_mut(&mut self.live).remove(&slot);
        }
        let newly_lost = lost.iter().filter(|pod| !self.lost.contains(pod)).cloned();
        let mut departed: Vec<_> = newly_lost.chain(retired).collect();
        departed.retain(|pod| !self.live.contains_key(&pod.slot));
        self.lost = lost;
        self.lost.retain(|pod| !self.live.contains_key(&pod.slot));
        let since = |slot| self.lost_since.get(&slot).copied().unwrap_or(now);
        self.lost_since = self
            .lost
            .iter()
            .map(|pod| (pod.slot, since(pod.slot)))
            .collect();
        departed
    }

    /// Returns a problem for each pod that has lost its link, and has had no DEL or new link.
    pub(super) fn problems(&self, now: Instant) -> impl Iterator<Item = Problem> {
        let overdue = self.lost.iter().filter(move |lost| {
            let since = self.lost_since.get(&lost.slot);
            since.is_some_and(|since| now >= *since + DEL_TIME)
                && self.live.values().all(|live| live.pod != lost.pod)
        });
        overdue.filter_map(|lost| lost.pod.clone().map(Problem::PodLinkGone))
    }

    /// Returns the host ports to put into force, and a problem for each that cannot be.
    ///
    /// ADD refuses a port that the node needs, but a pod may have got it before meshd moved there.
    pub(super) fn host_ports(
        &self,
        ports: Ports,
        plan: &Plan,
    ) -> (Vec<(Slot, PortMapping)>, Vec<Problem>) {
        let mut pods: Vec<_> = self
            .live
            .values()
            .filter(|pod| !pod.host_ports.is_empty())
            .collect();
        // Of two pods with one port, the newer has replaced the older.
        pods.sort_by_key(|pod| Reverse(pod.ifindex));
        let mut usable = Vec::new();
        let mut problems = Vec::new();
        for pod in pods {
            for &mapping in &pod.host_ports {
                match port_conflict(mapping, ports, plan) {
                    None => usable.push((pod.slot, mapping)),
                    Some(conflict) => {
                        problems.push(Problem::HostPortReserved {
                            pod: pod.name(),
                            conflict,
                        });
                    }
                }
            }
        }
        (usable, problems)
    }
}

/// Finds out whether a host port would take connections that are meant for meshd or Kubernetes.
pub(super) fn port_conflict(
    mapping: PortMapping,
    ports: Ports,
    plan: &Plan,
) -> Option<PortConflict> {
    let PortMapping {
        protocol,
        host_ip,
        host_port,
        ..
    } = mapping;
    let is_on_own_address = host_ip.is_none_or(|ip| {
        ip.is_unspecified()
            || ip.is_loopback()
            || plan.blocks().iter().any(|block| block.overlay() == ip)
    });
    let needed_for = match protocol {
        Protocol::Udp | Protocol::Tcp if host_port == ports.public => PortUse::Tunnels,
        Protocol::Tcp if host_port == ports.streams => PortUse::Tunnels,
        Protocol::Tcp if is_on_own_address && host_port == ports.metrics => PortUse::HealthChecks,
        Protocol::Tcp if is_on_own_address && plan.role.control_ports.contains(&host_port) => {
            PortUse::Kubernetes
        }
        _ => return None,
    };
    Some(PortConflict {
        mapping,
        needed_for,
    })
}
