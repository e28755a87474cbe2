//! The apiserver, the clock, kube-proxy, the VIP and cluster DNS.

use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use meshd_cni::block::offset;
use simple_dns::{CLASS, Name, Packet, Question, TYPE};

use super::{Patient, Report, scratch};
use crate::cluster::{Cluster, blames_the_clock, discovery};
use crate::host::redirect::Redirect;
use crate::model::{around, is_routable};

/// Outlasts one lost SYN.
const ANSWER_TIME: Duration = Duration::from_secs(3);
/// Beyond this, fresh tokens and certificates start to be refused.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(120);
const KUBELET_CONFIGS: [&str; 2] = [
    "var/lib/kubelet/config.yaml",
    "var/lib/rancher/k3s/agent/etc/kubelet.conf.d/00-k3s-defaults.conf",
];

/// The first entry under `clusterDNS`, and `clusterDomain`, in the kubelet's configuration.
fn cluster_dns(node: &Patient<'_>) -> Option<(IpAddr, String)> {
    KUBELET_CONFIGS.iter().find_map(|path| {
        let config: serde_json::Value = serde_saphyr::from_str(&node.read(path)).ok()?;
        Some((
            config["clusterDNS"][0].as_str()?.parse().ok()?,
            config["clusterDomain"].as_str().unwrap_or("cluster.local").into(),
        ))
    })
}

/// Without the daemon it goes by the convention that the VIP is the first address of the DNS
/// server's range, or else by kubeadm's and k3s's defaults.
pub(super) fn vip(node: &Patient<'_>) -> SocketAddr {
    let known = node.status.iter().flat_map(|status| &status.vips).map(|vip| vip.address).next();
    let beside_dns = cluster_dns(node)
        .filter(|(dns, _)| is_routable(*dns))
        .map(|(dns, _)| offset(around(dns, 8).network(), 1));
    let is_rancher = node.places.host_root.join("var/lib/rancher").exists();
    known.unwrap_or(
        (beside_dns.unwrap_or([10, if is_rancher { 43 } else { 96 }, 0, 1].into()), 443).into(),
    )
}

pub(super) async fn apiserver(node: &Patient<'_>, report: &mut Report) {
    let root = &node.places.host_root;
    let known = node
        .status
        .iter()
        .filter_map(|status| status.apiserver.address)
        .chain(Redirect::load(root).map(|redirect| redirect.public));
    let servers = known.map(Into::into).chain(discovery::kubelet_servers(root)).collect();
    let Ok(cluster) = Cluster::new(discovery::kubelet_kubeconfig(root).as_deref(), servers).await
    else {
        return report.skip("the clock: no kubelet's kubeconfig was found");
    };
    let (now, fix) = (
        SystemTime::now(),
        "Run `timedatectl set-ntp true`. A board without a clock battery needs NTP at every boot.",
    );
    let wrong = format!("This node's clock says {}", humantime::format_rfc3339_seconds(now));
    match tokio::time::timeout(ANSWER_TIME * 3, cluster.clock()).await.unwrap_or_else(|error| Err(error.into())) {
        Ok(theirs) if theirs.duration_since(now).unwrap_or_else(|error| error.duration()) > CLOCK_TOLERANCE => {
            report.problem("ClockWrong", format!("{wrong}, and the apiserver's {}.", humantime::format_rfc3339_seconds(theirs)), fix);
        }
        Ok(_) => {}
        Err(error) if blames_the_clock(&error.to_string()) => report.problem("ClockWrong", format!("{wrong}, when the apiserver's certificate is not valid."), fix),
        Err(error) => report.problem(
            "KubeletCannotReachApiserver",
            format!("The kubelet's apiserver cannot be reached: {error}."),
            "Check that the control plane is running. If that address is private and this node is elsewhere, join with `meshd join --via PUBLIC`.",
        ),
    }
}

pub(super) fn kube_proxy(node: &Patient<'_>, report: &mut Report) {
    let has_rules = node
        .rulesets
        .iter()
        .any(|(_, rules)| rules.contains("KUBE-SVC-") || rules.contains("chain service-"));
    let has_ipvs = std::fs::read_to_string("/proc/net/ip_vs")
        .is_ok_and(|table| table.lines().any(|line| line.starts_with("TCP")));
    if !has_rules && !has_ipvs {
        if !node.has_nft {
            return report.skip("kube-proxy: this host has no nft program");
        }
        let fix = match node.status {
            Some(_) => {
                "If meshd has just started, wait a minute. Else read its log here: `tail /var/log/pods/kube-system_kube-proxy-*/*/*.log`, or `journalctl -u k3s -u k3s-agent`."
            }
            None => {
                "It probably knows only the apiserver's private address. Install meshd, which makes that address work."
            }
        };
        report.problem(
            "KubeProxyIdle",
            "kube-proxy has programmed no Service on this node, so none works here, DNS included.",
            fix,
        );
    }
}

pub(super) async fn vip_and_dns(node: &Patient<'_>, report: &mut Report) {
    let vip = vip(node);
    if let Some(lan) = node.facts.clash(vip.ip().into()) {
        report.problem(
            "ServiceRangeClash",
            format!("The Service address {} lies in {lan}, which this host uses.", vip.ip()),
            "Move that network to another range, or set the cluster up with another Service range.",
        );
    }
    let dial = move || TcpStream::connect_timeout(&vip, ANSWER_TIME).map(drop);
    let fix = if node.status.is_some() {
        "Look at where `meshd status` says that it leads."
    } else {
        "Its endpoint is probably a private address. Install or start meshd, which leads it through the mesh."
    };
    if let Err(error) = dial() {
        report.problem(
            "VipFailsFromHost",
            format!("From this host: dial tcp {vip}: {error}."),
            fix,
        );
    }
    let is_ready = node.status.as_ref().is_some_and(|status| status.node.ready);
    let Some(pod) = scratch::namespace().ok().filter(|_| is_ready) else {
        return report.skip("the VIP and DNS from a pod: that needs a ready daemon, and /opt/cni/bin/meshd run on the host");
    };
    if let Err(error) = scratch::attach(&pod, node.places) {
        return report.problem(
            "PodCannotStart",
            format!("A test pod got no network: {error:#}."),
            "Delete this node's meshd pod; its successor installs the plugin again.",
        );
    }
    if let Ok(Err(error)) = scratch::within(&pod, dial) {
        report.problem("VipFailsFromPod", format!("From a pod: dial tcp {vip}: {error}."), "If it works from the host, a firewall on this node drops forwarded packets; look at `nft list ruleset` and `iptables-save`.");
    }
    let Some((server, domain)) = cluster_dns(node) else {
        return report.skip("DNS: no kubelet configuration names its address");
    };
    if let Ok(Err(error)) =
        scratch::within(&pod, || look_up(server, &format!("kubernetes.default.svc.{domain}")))
    {
        report.problem("DnsFails", format!("Cluster DNS at {server} does not answer a pod: {error}."), "Look at `kubectl -n kube-system get pods -l k8s-app=kube-dns -o wide`, and at any NetworkPolicy in kube-system.");
    }
}

fn look_up(server: IpAddr, name: &str) -> anyhow::Result<()> {
    let (any, kind): (IpAddr, _) =
        if server.is_ipv4() { ([0u8; 4].into(), TYPE::A) } else { ([0u8; 16].into(), TYPE::AAAA) };
    let (socket, mut query, mut answer) =
        (UdpSocket::bind((any, 0))?, Packet::new_query(fastrand::u16(..)), [0; 1500]);
    query.questions.push(Question::new(Name::new(name)?, kind.into(), CLASS::IN.into(), false));
    socket.set_read_timeout(Some(ANSWER_TIME))?;
    socket.connect((server, 53))?;
    socket.send(&query.build_bytes_vec()?)?;
    let length = socket.recv(&mut answer).map_err(|_| anyhow::anyhow!("no reply"))?;
    ensure!(!Packet::parse(&answer[..length])?.answers.is_empty(), "it does not know {name}");
    Ok(())
}
