//! For each of `meshd doctor`'s checks, something is broken and the doctor names it.

use anyhow::{Context, Result, ensure};
use meshd_lab::{Host, NameServer, Nat, eventually, wait_until};
use serde_json::Value;

use crate::fixture::{Cloud, with_wrong_clock};

/// Runs the doctor after `prefix`, until it reports this reason with these words.
fn finds(host: &Host, prefix: &str, list: &str, reason: &str, words: &str) -> Result<()> {
    eventually(reason, || {
        let report: Value =
            serde_json::from_str(&host.sh(&format!("{prefix} meshd doctor --json || true"))?)?;
        let found = report[list]
            .as_array()
            .into_iter()
            .flatten()
            .find(|finding| finding["reason"] == reason);
        ensure!(
            found
                .with_context(|| report.to_string())?
                .to_string()
                .contains(words),
            "{report}"
        );
        Ok(())
    })
}

#[test]
fn a_machine_without_meshd_is_told_what_it_lacks() -> Result<()> {
    let cloud = Cloud::new()?;
    let site = cloud.lab.site(Nat::Restricted, "10.96.0")?;
    let a = cloud.enrol(&site, "a")?;
    let problem =
        |prefix: &str, reason: &str, words: &str| finds(&a, prefix, "problems", reason, words);
    assert!(a.sh("meshd doctor")?.contains("not installed"));
    problem(
        r#"unshare -m sh -c 'mount -t tmpfs none /dev/net; exec "$@"' -"#,
        "KernelLacksModule",
        "CONFIG_TUN",
    )?;

    a.write("/etc/cni/net.d/00-kube-ovn.conflist", "{}")?;
    problem(
        "",
        "RivalCniConfig",
        "rm /etc/cni/net.d/00-kube-ovn.conflist",
    )?;
    a.write("/etc/cni/net.d/00-multus.conf", "{}")?;
    assert!(!a.sh_failing("meshd doctor")?.contains("MultusPassedOver"));
    a.write("/etc/cni/net.d/00-meshd.conflist", "{}")?;
    problem("", "MultusPassedOver", "delegate to meshd")?;
    a.sh("rm /etc/cni/net.d/00-meshd.conflist")?;
    let containerd = |folder: &str| {
        format!("[plugins.\"io.containerd.grpc.v1.cri\".cni]\r\n  conf_dir = \"{folder}\"\r\n")
    };
    a.write("/etc/containerd/config.toml", &containerd("/srv/cni"))?;
    problem("", "RuntimeLooksElsewhere", "paths.cniConf=/srv/cni")?;
    let plugins = "[plugins.'io.containerd.cri.v1.runtime'.cni]\nbin_dirs = ['/usr/lib/cni'";
    a.write("/etc/containerd/config.toml", &format!("{plugins}]"))?;
    problem("", "RuntimeLooksElsewhere", "Set bin_dirs = [")?;
    a.write(
        "/etc/containerd/config.toml",
        &format!("{plugins}, '/opt/cni/bin']"),
    )?;
    assert!(!a.sh_failing("meshd doctor")?.contains("bin_dirs"));
    a.write("/etc/containerd/config.toml", &containerd("/srv/cni"))?;
    a.write(
        "/var/lib/kubelet/kubeadm-flags.env",
        "KUBELET_KUBEADM_ARGS=\"--network-plugin=cni\"",
    )?;
    let report = a.sh_failing("meshd doctor")?;
    assert!(
        report.contains("00-kube-ovn.conflist") && !report.contains("/srv/cni"),
        "under dockershim, containerd's settings do not matter: {report}"
    );
    a.sh("rm -r /var/lib/kubelet")?;
    a.write(
        "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
        &containerd("/var/lib/rancher/k3s/agent/etc/cni/net.d"),
    )?;
    problem("", "K3sFlannelOn", "flannel-backend: none")?;
    a.sh("rm -r /var/lib/rancher")?;

    let _runtime = a.spawn(
        "containerd",
        "cp /bin/sleep /tmp/containerd
         https_proxy=http://me:hunter2@proxy no_proxy=localhost exec /tmp/containerd 600",
    )?;
    finds(
        &a,
        "",
        "notes",
        "ProxyWithoutExceptions",
        "set for containerd",
    )?;
    let report = a.sh_failing("meshd doctor --bundle /tmp/bundle")?;
    for text in [report, a.read("/tmp/bundle")?] {
        assert!(text.contains("set for containerd"), "{text}");
        assert!(!text.contains("hunter2"), "{text}");
    }
    for iptables in ["iptables-legacy", "iptables-nft"] {
        a.sh(&format!("{iptables} -A INPUT -p udp --dport 51830 -j DROP"))?;
        problem("", "FirewallRuleInTheWay", "51830")?;
        a.sh(&format!("{iptables} -F"))?;
    }

    // From here on the machine has joined, and its connections to the VIP time out.
    a.sh("mkdir /etc/kubernetes; cp /etc/meshd/kubeconfig /etc/kubernetes/kubelet.conf")?;
    cloud.site.filter("tcp dport 51830 drop")?;
    let report = a.sh(&format!(
        "{} meshd doctor || true",
        with_wrong_clock(&a, "-5y")?
    ))?;
    for words in [
        "dial tcp 10.96.0.1:443",
        "kube-proxy has programmed no Service",
        "lies in 10.96.0.0/24",
        "TCP port 51830 of the control plane",
        "certificate is not valid",
    ] {
        assert!(report.contains(words), "{words}: {report}");
    }
    problem(
        &with_wrong_clock(&a, "+1h")?,
        "ClockWrong",
        "and the apiserver's",
    )?;
    cloud.site.filter("tcp dport 6443 reject with tcp reset")?;
    problem("", "KubeletCannotReachApiserver", "meshd join")
}

#[test]
fn a_node_with_meshd_is_told_what_is_in_the_way() -> Result<()> {
    let cloud = Cloud::new()?;
    let a = cloud.edge("a", Nat::Symmetric, "192.168.1")?;
    let names = NameServer::start(&cloud.outsider()?.0)?;
    let problem = |reason: &str, words: &str| finds(&a, "", "problems", reason, words);
    // A kubelet and kube-proxy would have left this file and this chain.
    a.write(
        "/var/lib/kubelet/config.yaml",
        "clusterDNS:\n- 198.19.3.10\n",
    )?;
    a.sh("iptables -t nat -N KUBE-SVC-STANDIN")?;
    problem(
        "DnsFails",
        "does not know kubernetes.default.svc.cluster.local",
    )?;
    names.set("kubernetes.default.svc.cluster.local", cloud.vip)?;
    // The doctor also succeeds while a check has no result yet.
    eventually("the all-clear", || {
        let healthy = a.sh("meshd doctor")?;
        ensure!(
            healthy.lines().count() < 6
                && healthy.contains("changes the port")
                && healthy.ends_with("All is well."),
            "{healthy}"
        );
        Ok(())
    })?;

    // A flag overrides the kubelet's file.
    a.write(
        "/etc/default/kubelet",
        "KUBELET_EXTRA_ARGS=--cluster-dns=198.19.3.99\r\n",
    )?;
    problem("DnsFails", "at 198.19.3.99")?;
    a.sh("rm /etc/default/kubelet")?;

    a.site.limit_mtu(&a, 1200)?;
    finds(&a, "", "notes", "SmallPathMtu", "1140 bytes")?;
    a.site.filter("meta l4proto udp drop")?;
    problem(
        "PortBlocked",
        "UDP port 51830 to cp is blocked, probably in front of cp",
    )?;
    let twin = cloud.edge("twin", Nat::Restricted, "192.168.1")?;
    problem("PortBlocked", "on this node's side")?;
    finds(&twin, "", "problems", "DuplicateNodeAddress", "--node-ip")?;

    a.nft(
        "table ip odd { chain c { type filter hook forward priority 0; tcp dport 6443 drop; }; }",
    )?;
    problem("VipFailsFromPod", "drops forwarded packets")?;
    // The daemon would replace a plugin that was only removed.
    a.sh("mount --bind /bin/false /opt/cni/bin/meshd-cni")?;
    problem("PodCannotStart", "installs the plugin again")?;
    a.kill();
    problem("DaemonDown", "Read its log")
}

#[test]
fn a_check_without_a_result_has_not_passed() -> Result<()> {
    let cloud = Cloud::new()?;
    let site = cloud.lab.site(Nat::UdpBlocked, "192.168.1")?;
    let a = cloud.enrol(&site, "a")?;
    // Until the filter goes, the node has no path to its relay at all.
    site.filter("tcp dport 51830 drop")?;
    a.start("")?;
    let status = a.sh("meshd status || true")?;
    assert!(
        status.contains("Still checking") && !status.contains("All is well"),
        "{status}"
    );
    let has_passed = |host: &Host| {
        let report: Value = serde_json::from_str(&host.sh("meshd doctor --json || true")?)?;
        anyhow::Ok(report["checked"].to_string().contains("ports, NAT and MTU"))
    };
    assert!(!has_passed(&a)?);
    site.filter("")?;
    a.start("")?;
    assert!(!has_passed(&a)?);
    finds(&a, "", "problems", "PortBlocked", "UDP port 51830")?;
    let b = cloud.edge("b", Nat::Restricted, "192.168.2")?;
    wait_until("the check to pass where UDP works", || has_passed(&b))
}
