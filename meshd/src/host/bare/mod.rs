//! What stands in for meshd's table on a kernel that cannot load it.
//!
//! Routing rules keep each pod to its address, close those that a policy selects, and lead
//! apiservers' private addresses into the mesh. iptables translates the VIP and masquerades. Where it
//! cannot either, the VIP becomes an address of the node, which the daemon serves.

pub(super) mod nat;
mod proxy;

use std::path::Path;

use super::Pods;
use super::routing::StandIns;
use super::routing_rules::Rule;
use crate::plan::{Plan, policy};
use proxy::Proxy;

#[derive(Default)]
pub(super) struct Bare {
    proxy: Proxy,
    /// Why iptables does not translate addresses, and what became of the VIP then.
    pub(super) failure: Option<String>,
}

impl Bare {
    /// Pods can still reach each other whatever fails here, so no failure stops the rest.
    pub(super) async fn translate(&mut self, plan: &Plan, run_dir: &Path) {
        let Err(error) = nat::keep(plan, run_dir).await else { return *self = Self::default() };
        let vip = match self.proxy.serve(plan) {
            Ok(()) => "The daemon serves the VIP itself".into(),
            Err(error) => format!("The VIP does not work: {error:#}"),
        };
        self.failure = Some(format!("{error:#}. {vip}"));
    }

    /// What is left for routing to do.
    pub(super) fn stand_ins(&self, plan: &Plan, policy: &policy::Rules, pods: &Pods) -> StandIns {
        let ends =
            pods.live().values().flat_map(|pod| pod.addresses.iter().map(move |ip| (pod, *ip)));
        let judged = ends.flat_map(|(pod, ip)| {
            let (slot, is_isolated) = (pod.slot, policy.isolated.contains_key(&pod.ifindex));
            let own = if is_isolated { Rule::ClosedTo(ip) } else { Rule::OpenFrom { slot, ip } };
            [own, Rule::ClosedFrom { slot, is_v4: ip.is_ipv4() }]
        });
        let steered = plan.steering.apiservers.iter().copied().map(Rule::SteerPort);
        StandIns { addresses: self.proxy.addresses(), rules: judged.chain(steered).collect() }
    }
}
