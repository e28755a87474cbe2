//! The reason, the description and the cure of every problem.

use std::fmt;

use super::kinds::{ApiserverCure, PortConflict, PortUse, Problem};
use super::{host_text, refusal_text};
use crate::model::{ENDPOINT_ANNOTATION, Finding, KernelFeature, NodeName, PodName, RELAY_LABEL};

/// A message names at most this many pods. `meshd status --json` has them all.
const NAMED_PODS: usize = 20;

impl Problem {
    pub fn finding(&self) -> Finding {
        match self {
            Self::BadEndpointAnnotation { node, error } => Finding::new(
                "BadEndpointAnnotation",
                format!(
                    "The annotation {ENDPOINT_ANNOTATION} of {node} is ignored in part: {error}."
                ),
                "Correct it with `kubectl annotate --overwrite node`.",
            ),
            Self::BadMeshNode { node, error } => Finding::new(
                "BadMeshNode",
                format!("The MeshNode {node} cannot be read: {error}."),
                format!("Run `kubectl delete meshnode {node}`; its daemon writes it again."),
            ),
            Self::BadRelayLabel { node, value } => Finding::new(
                "BadRelayLabel",
                format!("The label {RELAY_LABEL} of {node} is {value:?}, and is ignored."),
                "Set it to true or false.",
            ),
            Self::ClaimOutsidePool { node, block } => Finding::new(
                "ClaimOutsidePool",
                format!(
                    "The MeshBlock {block} of {node} is not a block of the pool, and is ignored."
                ),
                "Give every node the same MESHD_POD_CIDR, or delete that MeshBlock.",
            ),
            Self::DuplicateKey(node) => Finding::new(
                "DuplicateKey",
                format!("{node} has published another node's key, and is left out."),
                format!("Run `meshd rotate-key` on {node}."),
            ),
            Self::DuplicateNodeAddress {
                node,
                holder,
                address,
            } => Finding::new(
                "DuplicateNodeAddress",
                format!(
                    "{node} has the same InternalIP as {holder}, {address}. Its pods work, but \
                     `kubectl logs` and `exec` cannot reach them."
                ),
                another_address(node),
            ),
            Self::NodeMissing(node) => Finding::new(
                "NodeMissing",
                format!("The cluster has no Node named {node}."),
                "Join this machine to the cluster, or give --node-name as `kubectl get nodes` \
                 shows it.",
            ),
            Self::NotAMember(node) => Finding::new(
                "NotAMember",
                format!("{node} has not joined the mesh, so its pods cannot be reached."),
                "Look at its pod in `kubectl -n meshd-system get pods -o wide`.",
            ),
            Self::CalicoPolicies(names) => Finding::new(
                "CalicoPolicyNotEnforced",
                format!(
                    "Calico's own policies are NOT enforced, and this cluster has some: {}.",
                    names.join(", ")
                ),
                "Rewrite them as networking.k8s.io NetworkPolicy, then delete them; see \
                 docs/migration.md.",
            ),

            Self::Refused(subject, refusal) => refusal_text::refused(subject, refusal),
            Self::ExternalKindsMissing(failure) => Finding::new(
                "ManifestOutdated",
                format!("meshd {failure}, so MeshPeers and MeshRoutes do not work here."),
                ApiserverCure::ApplyManifest.text(),
            ),
            Self::PeerRangeCoversHost {
                here,
                range,
                needed,
            } => Finding::new(
                "MeshPeerRangeClash",
                format!(
                    "The MeshPeers' range {range} overlaps {needed} on {here}. The host keeps its \
                     own network; its pods reach the MeshPeers instead of that part of the LAN."
                ),
                "Add the devices again, with `meshd peer add --address` in a range that no site \
                 uses.",
            ),
            Self::RouteCoversHost {
                here,
                route,
                needed,
            } => Finding::new(
                "MeshRouteShadowed",
                format!(
                    "The MeshRoute {route} overlaps {needed} on {here}, whose pods keep their own \
                     network there."
                ),
                "If that route leads to another site, give it an alias.",
            ),

            Self::BlockCoversApiserver {
                node,
                block,
                address,
            } => Finding::new(
                "PodCIDRClash",
                format!(
                    "The pod CIDR {block} of {node} contains the apiserver's address {address}."
                ),
                format!("meshd gives {node} another block; restart any pods that run on it."),
            ),
            Self::BlockOverlap {
                node,
                block,
                holder,
                held,
            } => Finding::new(
                "PodCIDROverlap",
                format!(
                    "The pod CIDR {block} of {node} overlaps {held} of the older node {holder}."
                ),
                format!(
                    "meshd gives {node} another block; if it cannot, delete that Node and join it \
                     again."
                ),
            ),
            Self::OwnBlockCoversHost {
                node,
                block,
                needed,
            } => Finding::new(
                "PodCIDRClash",
                format!("The pod CIDR {block} of {node} overlaps {needed}, which the host needs."),
                "meshd claims another block for this node; restart any pods that run on it.",
            ),
            Self::PeerBlockCoversHost {
                here,
                node,
                block,
                needed,
            } => Finding::new(
                "PodCIDRClash",
                format!(
                    "The pod CIDR {block} of {node} overlaps {needed} on {here}. The host keeps \
                     its own network; its pods reach those pods instead of that part of the LAN."
                ),
                "Move this LAN to another range, or set the cluster up with a pod range that no \
                 site uses.",
            ),
            Self::PeerBlockIsPublic { here, node, block } => Finding::new(
                "PodCIDRClash",
                format!(
                    "The pod CIDR {block} of {node} is a public range, far from the rest of the \
                     cluster's. {here} keeps its route to the internet there; only its pods and \
                     Services reach those pods."
                ),
                "Delete that Node, and join it again with a pod CIDR from the cluster's range.",
            ),
            Self::PoolExhausted { node, pool } => Finding::new(
                "PoolExhausted",
                format!("{node} needs a pod CIDR, and {pool} has no free block."),
                "Set MESHD_POD_CIDR to a larger range that no node's LAN uses.",
            ),
            Self::ForeignRoute { node, route } => Finding::new(
                "ForeignRoute",
                format!("Another program's route to {route} hides part of the pod CIDR of {node}."),
                format!("Once no pod of a former CNI is left there, run `ip route del {route}`."),
            ),
            Self::NodeAddressClash {
                here,
                node,
                address,
                is_protected,
            } => {
                let reaching = if *is_protected {
                    "nothing"
                } else {
                    "only `kubectl logs`, the apiserver and Services"
                };
                let what = format!(
                    "{node} has the InternalIP {address}, but from {here} another machine seems to \
                     have that address. That machine keeps it, and {reaching} can reach {node} \
                     there."
                );
                Finding::new("NodeAddressClash", what, another_address(node))
            }

            Self::VacantLinkInBlock { node, address } => Finding::new(
                "VacantLinkInPodCIDR",
                format!(
                    "An unused link on this host has the address {}, which belongs to the pod \
                     CIDR of {node}. Nothing on {node} can be reached at that address from here.",
                    address.ip()
                ),
                format!(
                    "Find the link with `ip address show to {}`, and delete it or its address.",
                    address.ip()
                ),
            ),

            Self::ApiserverUnreachable { failure, cure } => {
                let what = match failure {
                    Some(failure) => format!("meshd {failure}."),
                    None => "The apiserver has not answered.".into(),
                };
                Finding::new("ApiserverUnreachable", what, cure.text())
            }
            Self::ApiWriteFailed(error) => Finding::new(
                "ApiWriteFailed",
                format!("{error}."),
                "If it is forbidden, apply manifests/meshd.yaml again.",
            ),
            Self::NodeCloned(node) => Finding::new(
                "NodeCloned",
                format!(
                    "Another machine also runs meshd as {node}, and keeps overwriting its MeshNode."
                ),
                "If one is a copy of the other's disk, give it another host name, run `kubeadm \
                 reset` there, and join it again.",
            ),
            Self::VipUnreachable { here, vip } => Finding::new(
                "VipUnreachable",
                format!("No apiserver answers from {here}, so pods cannot reach {vip}."),
                "Check that the control plane is running, and that its node runs meshd.",
            ),

            Self::ForeignPodRules { pod, owner } => Finding::new(
                "ForeignPodRules",
                format!("The address or a host port of the pod {pod} is caught by {owner}."),
                "Delete that older pod or container. meshd removes the rules once it is gone, \
                 unless MESHD_OPEN_FIREWALL is off.",
            ),
            Self::HostPortReserved { pod, conflict } => Finding::new(
                "HostPortReserved",
                format!("A host port of the pod {pod} does not work: {conflict}."),
                "Give the pod another hostPort.",
            ),
            Self::NotReady => Finding::new(
                "NotReady",
                "This node has no pod CIDR yet.",
                "Wait: meshd claims one within 30 s.",
            ),
            Self::PodsNeedRestart(pods) => {
                let names: Vec<_> = pods
                    .iter()
                    .take(NAMED_PODS)
                    .map(PodName::to_string)
                    .collect();
                let more = if pods.len() > NAMED_PODS {
                    " and more"
                } else {
                    ""
                };
                let what = format!(
                    "These pods got their addresses before meshd was installed, or had this node's \
                     pod CIDR. Other nodes may not reach them, and no policy protects them: \
                     {}{more}.",
                    names.join(", ")
                );
                let fix = "Delete each with `kubectl delete pod`, so that it is made again.";
                Finding::new("PodsNeedRestart", what, fix)
            }
            Self::PodLinkGone(pod) => Finding::new(
                "PodLinkGone",
                format!("The pod {pod} has no network, because another program deleted its link."),
                "Delete it with `kubectl delete pod`, so that it is made again. If it is gone \
                 already, delete the file in /run/meshd/pods that names it.",
            ),

            Self::FirewallClosed { error, port } => Finding::new(
                "FirewallClosed",
                format!("Another program's firewall may be in the way: {error}."),
                format!(
                    "Allow UDP and TCP port {port}, and forwarding to and from the links mesh0 and \
                     mpod*, in that firewall; then set MESHD_OPEN_FIREWALL=off."
                ),
            ),
            Self::FirewalldClosed(ports) => host_text::firewalld_closed(ports),
            Self::FirewalldNotReloaded => Finding::new(
                "FirewalldNotReloaded",
                "Until firewalld's next reload, meshd's links are in its zone trusted, which \
                 rejects all that is not listed there.",
                "Run `firewall-cmd --reload` before you use that zone yourself, and before any \
                 `--runtime-to-permanent`.",
            ),
            Self::HostSetupFailed { error, blocks_pods } => {
                let fix = if *blocks_pods {
                    "meshd keeps trying; no pod can be added until it succeeds."
                } else {
                    "meshd keeps trying, and goes on with everything else."
                };
                Finding::new("HostSetupFailed", format!("{error}."), fix)
            }
            Self::JoinRedirect(redirect) => Finding::new(
                "JoinRedirect",
                format!(
                    "`meshd join` redirects {} to {} on this node.",
                    redirect.private, redirect.public
                ),
                "The kubelet needs that. `meshd join --undo` removes it.",
            ),
            Self::KubeletNotRouted { node, address } => Finding::new(
                "KubeletNotRouted",
                format!(
                    "`kubectl logs` and `exec` do not reach {node} from here. Its kubelet does not \
                     answer at {address}, and the userspace data plane could route that address \
                     into the mesh only whole, which might hide a machine that works."
                ),
                format!(
                    "Open the kubelet's port on {node}, or give that node a private address that \
                     is not on this node's networks."
                ),
            ),
            Self::NodeAddressNotRouted(address) => Finding::new(
                "NodeAddressNotRouted",
                format!(
                    "This host does not reach the node at {address}, nor does `kubectl logs` from \
                     here. A machine with that address has connected from outside the mesh in the \
                     last hour, and a route into the mesh would cut it off."
                ),
                "Give that machine or that node another address.",
            ),
            Self::PortInUse { frontend, error } => Finding::new(
                "PortInUse",
                format!(
                    "The host port or Service at {} {} takes no connections from outside: {error}.",
                    frontend.protocol, frontend.address
                ),
                "Find the program that holds the port with `ss -tulpn`, and stop it, or choose \
                 another port.",
            ),
            Self::NoNftables(missing) => Finding::new(
                "NoNftables",
                format!(
                    "This kernel lacks {}, so the daemon carries pods' packets itself, and they \
                     pause while it restarts.",
                    KernelFeature::names(missing)
                ),
                format!(
                    "Nothing needs to be done. To use the kernel instead: {} Then run `kubectl -n \
                     meshd-system rollout restart ds/meshd`.",
                    KernelFeature::cure(missing)
                ),
            ),
            Self::NotConfined => Finding::new(
                "NotConfined",
                "This cluster has no admission policy, so whoever has one node can change \
                 another's key and pose as it.",
                "Upgrade to Kubernetes 1.30 or later, and apply manifests/meshd.yaml.",
            ),
            Self::PluginMissing => Finding::new(
                "PluginMissing",
                "The plugin meshd-cni or loopback is missing or damaged, so no pod can start.",
                "Delete this node's meshd pod; its successor installs the plugin again.",
            ),
            Self::PolicyNotSaved(error) => Finding::new(
                "PolicyNotSaved",
                format!(
                    "{error}. A daemon that restarts would deny all pod traffic until it hears \
                     from the apiserver."
                ),
                "Free some space in /run.",
            ),
            Self::RouteBlocked {
                kind,
                destination,
                obstacle,
            } => host_text::route_blocked(*kind, *destination, obstacle),
            Self::RuntimeLooksElsewhere(mismatch) => host_text::runtime_looks_elsewhere(mismatch),
            Self::StateNotSaved(error) => Finding::new(
                "StateNotSaved",
                format!("{error}. After a restart this node would have to wait for the apiserver."),
                "Free some space, or make the disk writable.",
            ),

            Self::NoAnswer { here, node } => Finding::new(
                "NoAnswer",
                format!("{node} does not answer {here} through the mesh."),
                "Check that it is on, and run `meshd doctor` there.",
            ),
            Self::OffloadRefused(case) => Finding::new(
                "OffloadRefused",
                format!("The kernel refused {case}, so that traffic is slower."),
                "Nothing is lost; a newer kernel may be faster.",
            ),
            Self::PeerDown { node, port } => Finding::new(
                "PeerDown",
                format!("{node} does not answer on any path."),
                format!(
                    "Check that {node} is on, and run `meshd status` there. Opening port {port} \
                     (UDP and TCP) on a relay helps."
                ),
            ),
            Self::RelayThroughApiserver { node, relay, port } => Finding::new(
                "RelayThroughApiserver",
                format!(
                    "Traffic with {node} passes through the apiserver, which is slow and \
                     rate-limited."
                ),
                format!(
                    "Open UDP port {port} (or at least TCP port {port}) in the firewall in front \
                     of {}.",
                    relay.as_ref().map_or("this node", NodeName::as_str)
                ),
            ),
        }
    }
}

fn another_address(node: &NodeName) -> String {
    format!("Give {node} another address on its LAN, or start its kubelet with another --node-ip.")
}

impl ApiserverCure {
    fn text(self) -> &'static str {
        match self {
            Self::SetClock => {
                "Running traffic goes on. Correct this node's clock, for example with `timedatectl \
                 set-ntp true`."
            }
            Self::RenewToken => {
                "Running traffic goes on. Its token has expired, or its Node or service account \
                 was deleted. Delete this node's meshd pod, or put a new token in its kubeconfig."
            }
            Self::ApplyManifest => {
                "Apply manifests/meshd.yaml, which has meshd's CRDs and permissions."
            }
            Self::SetAddress => {
                "Running traffic goes on. If the apiserver is up, set MESHD_APISERVER to an \
                 address that works from here."
            }
        }
    }
}

impl fmt::Display for PortConflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let purpose = match self.needed_for {
            PortUse::Tunnels => "meshd's tunnels",
            PortUse::HealthChecks => "meshd's health checks",
            PortUse::Kubernetes => "its kubelet or apiserver",
        };
        let port = self.mapping.host_port;
        let protocol = self.mapping.protocol;
        write!(
            f,
            "this node needs hostPort {port}/{protocol} for {purpose}"
        )
    }
}
