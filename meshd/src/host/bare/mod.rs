//! What stands in for meshd's table on a kernel that cannot load it.
//!
//! The VIP becomes an address of the node, which the daemon serves. Routing rules close the pods
//! that a policy selects, and lead apiservers' private addresses into the mesh. Where kube-proxy
//! shows that iptables can translate addresses, a few rules there do the masquerade.

pub(crate) mod nat;
mod proxy;

use super::Pods;
use super::routing::StandIns;
use super::routing_rules::Rule;
use crate::plan::{Plan, policy};
use proxy::Proxy;

#[derive(Default)]
pub(super) struct Bare(Proxy);

impl Bare {
    /// Serves the VIP, and returns what is left for routing to do.
    pub(super) fn apply(
        &mut self,
        plan: &Plan,
        policy: &policy::Rules,
        pods: &Pods,
    ) -> anyhow::Result<StandIns> {
        self.0.serve(plan)?;
        let isolated =
            pods.live().values().filter(|pod| policy.isolated.contains_key(&pod.ifindex));
        let ends = isolated.flat_map(|pod| pod.addresses.iter().map(|ip| (pod.slot, *ip)));
        let closed = ends.flat_map(|(slot, ip)| {
            [Rule::ClosedTo(ip), Rule::ClosedFrom { slot, is_v4: ip.is_ipv4() }]
        });
        let steered = plan.steering.apiservers.iter().copied().map(Rule::SteerPort);
        Ok(StandIns {
            addresses: plan.vips.iter().map(|vip| vip.address.ip()).collect(),
            rules: closed.chain(steered).collect(),
        })
    }
}
