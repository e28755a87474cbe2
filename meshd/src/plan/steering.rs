//! Which new connections to other nodes' addresses go into the mesh.
//!
//! Pods' connections always do, so that they never cross a network in the clear. The host's do only
//! where the underlay is known to fail, so that meshd never takes over what works without it.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::roster::Roster;
use super::{CheckPlan, Choices, Plan};
use crate::model::{Check, HostFacts, Reachability, Verdict};

/// Each address is checked this often in a small cluster. Larger ones keep to one check per spacing.
const PERIOD: Duration = Duration::from_secs(60);
const SPACING: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Steering {
    /// Every connection to these.
    pub(crate) all: BTreeSet<IpAddr>,
    /// Pods' connections to these.
    pub(crate) from_pods: BTreeSet<IpAddr>,
    /// Connections that a Service has sent to these.
    pub(crate) from_services: BTreeSet<IpAddr>,
    /// Every TCP connection to these ports.
    pub(crate) ports: BTreeSet<SocketAddr>,
    /// Of all the above, those that Kubernetes cannot do without: apiservers, and for an apiserver the
    /// kubelets. They are all that a node without a firewall steers.
    pub(crate) vital_ports: BTreeSet<SocketAddr>,
    /// Never these: apiservers that answer on the underlay.
    pub(crate) exempt_ports: BTreeSet<SocketAddr>,
    /// Nor these, where a shadowed block contains one.
    pub(crate) lifelines: BTreeSet<IpAddr>,
}

pub(super) fn add(
    choices: &Choices,
    roster: &Roster<'_>,
    facts: &HostFacts,
    reach: &Reachability,
    plan: &mut Plan,
) {
    let snapshot = roster.snapshot;
    let passes = |endpoint: &SocketAddr| {
        reach.verdicts.get(&Check::Apiserver(*endpoint)) == Some(&Verdict::Passes)
    };
    let steering = &mut plan.steering;
    steering.exempt_ports = snapshot.endpoints.iter().copied().filter(passes).collect();
    steering.lifelines = facts.lifelines.iter().copied().collect();
    // In steps, so that a node joining does not reschedule every check.
    let period = PERIOD.max(SPACING * roster.addresses.len().next_power_of_two() as u32);

    for (&ip, &name) in &roster.addresses {
        let is_spoken_for = facts.holds(ip)
            || facts.lifelines.contains(&ip)
            || roster.blocks.overlapping(ip.into()).is_some()
            || snapshot.service.vips.iter().any(|vip| vip.ip() == ip);
        // A steered connection takes this node's overlay address as its source.
        let has_source = roster.overlay_like(&choices.node, ip).is_some();
        let Some(peer) = plan.peers.get_mut(name).filter(|_| has_source && !is_spoken_for) else {
            continue;
        };
        peer.addresses.push(ip);
        let kubelet = SocketAddr::new(ip, snapshot.nodes[name].kubelet_port);
        plan.checks
            .insert(Check::Kubelet(kubelet), CheckPlan { owner: Some(name.clone()), period });

        let apiservers = snapshot.endpoints.iter().filter(|endpoint| endpoint.ip() == ip);
        let verdict = match reach.verdicts.get(&Check::Kubelet(kubelet)) {
            Some(Verdict::Fails) if apiservers.clone().any(passes) => Some(Verdict::Filtered),
            verdict => verdict.copied(),
        };
        if verdict == Some(Verdict::Fails) {
            // Without a firewall steering moves running connections too, so an apiserver that is
            // only restarting must not count.
            let is_cut_off = |endpoint: &SocketAddr| match reach
                .verdicts
                .get(&Check::Apiserver(*endpoint))
            {
                Some(Verdict::Lapsed) => roster.overlay_like(name, ip).is_some_and(|overlay| {
                    reach.verdicts.get(&Check::OverlayApiserver((overlay, endpoint.port()).into()))
                        == Some(&Verdict::Passes)
                }),
                verdict => verdict == Some(&Verdict::Fails),
            };
            steering.vital_ports.extend(apiservers.clone().copied().filter(is_cut_off));
            steering.vital_ports.extend(plan.apiserver.then_some(kubelet));
        }
        // On the local subnet the address may be a neighbour's, who is left alone.
        match (verdict, facts.on_link(ip)) {
            (Some(Verdict::Fails), false) => steering.all.extend([ip]),
            (Some(Verdict::Fails), true) => {
                steering.from_services.insert(ip);
                steering.ports.extend(apiservers.copied().chain([kubelet]));
            }
            (None, true) => {}
            (Some(Verdict::Filtered), _) => {
                steering.from_pods.insert(ip);
                steering.ports.insert(kubelet);
            }
            (Some(Verdict::Passes | Verdict::Lapsed), _) | (None, false) => {
                steering.from_pods.extend([ip]);
            }
        }
    }
}
