//! Joining, installing with Helm, upgrading and uninstalling, on real kubeadm clusters.

use std::time::Duration;

use anyhow::{Result, ensure};
use meshd_lab::traffic::ECHO;
use meshd_lab::{KubeadmOptions, NodeOptions, TwoSites, eventually, eventually_not, manifests};

use crate::fixture::footprint;
use crate::kubeadm::{assert_dns_works, assert_pods_work};

#[test]
fn a_node_joins_a_private_cluster_and_helm_installs_meshd() -> Result<()> {
    let sites = TwoSites::new()?;
    let TwoSites { cp, pi, public, .. } = &sites;
    // The certificate knows nothing of the public address.
    let cluster = meshd_lab::Kubeadm::init(cp, &KubeadmOptions::default())?;
    cluster.prepare(pi, &NodeOptions::default())?;
    let join =
        cp.sh("kubeadm token create --print-join-command")? + " --ignore-preflight-errors all";
    assert!(pi.sh(&format!("timeout 3 {join}")).is_err() && pi.dial(cp.ip, 6443).is_err());
    let via = format!("meshd join --via {}", public.ip());
    let twin_site = sites.lab.site(meshd_lab::Nat::Restricted, "10.0.0")?;
    let (_printer, twin) = (twin_site.host("printer")?, twin_site.host("twin")?);
    assert!(twin.sh(&format!("! {via} -- {join} 2>&1"))?.contains("a redirect would hide it"));
    assert_eq!(
        pi.sh(&format!(
            "! {via} -- false 10.0.0.10:6443 >&2; nft list tables; ls /etc/meshd || true"
        ))?,
        "",
        "a failure is undone"
    );
    pi.sh(&format!("{via} -- {join}"))?;

    // As at boot: no rules, until the enabled unit has run.
    pi.sh("nft delete table inet meshd-join")?;
    assert!(pi.dial(cp.ip, 6443).is_err());
    pi.sh("$(sed -n 's/^ExecStart=//p' /etc/systemd/system/multi-user.target.wants/meshd-join.service)")?;
    pi.dial(cp.ip, 6443)?;

    meshd_lab::tools::helm()?;
    meshd_lab::command::Run::text(
        std::process::Command::new("cp")
            .arg("-r")
            .arg(manifests::folder().join("chart"))
            .arg(cp.path("/root")),
    )?;
    cp.sh("/lab/tools/helm/helm install meshd /root/chart --set port=4000,mtu=1400 --wait")?;
    let (_, far) = assert_pods_work(&cluster, &sites)?;
    assert_dns_works(&cluster)?;
    assert!(
        far.sh("ip link")?.contains("mtu 1400")
            && pi.peer_status("cp")?["endpoint"] == "198.19.1.10:4000"
    );
    pi.expect_finding("notes", "JoinRedirect")?;
    eventually("the doctor's all-clear", || pi.sh("/opt/cni/bin/meshd doctor"))?;
    cluster.kubectl.run("-n meshd-system exec ds/meshd -- meshd doctor")?;
    assert_eq!(cp.sh("meshd status --all --kubeconfig ~/.kube/config | grep -c ' ok$'")?, "2");
    let token = pi.sh("cat /proc/$(pgrep -f '^meshd run')/root/var/run/secrets/kubernetes.io/serviceaccount/token")?;
    crate::security::assert_confined(cp, &token, "pi", "cp")?;

    assert_eq!(pi.sh("meshd join --undo >&2; nft list tables | grep join || ls -d /etc/meshd /etc/systemd/system/*/meshd* || true")?, "");
    Ok(())
}

#[test]
fn an_upgrade_breaks_no_connection_and_uninstalling_leaves_room_for_the_next_cni() -> Result<()> {
    let sites = TwoSites::new()?;
    let (cluster, TwoSites { cp, pi, .. }) = (sites.cluster(KubeadmOptions::default())?, &sites);
    let kubectl = &cluster.kubectl;
    pi.sh("iptables-legacy -P FORWARD DROP")?;
    let before = footprint(pi)?;
    cluster.install_meshd()?;
    let (near, far) = assert_pods_work(&cluster, &sites)?;
    let _echo = near.echo(ECHO)?;
    let flow = far.reach(&near)?.keep_busy(10_000, Duration::from_millis(10));

    // A third node is offline, and the new image is not on any node yet.
    kubectl.apply(&"{ apiVersion: v1, kind: Node, metadata: { name: away, labels: { kubernetes.io/os: linux } }, status: { allocatable: { pods: 9, cpu: 1, memory: 1Gi } } }")?;
    eventually("its pod", || kubectl.run("-n meshd-system get pods -o wide | grep away"))?;
    kubectl.run("-n meshd-system set image ds/meshd '*=meshd.internal/meshd:next'")?;
    eventually("the missing image", || {
        kubectl.run("-n meshd-system get pods | grep -E 'ErrImage|ImagePull'")
    })?;
    far.connect(near.ip, ECHO)?;
    for host in [cp, pi] {
        host.sh(concat!(
            "ctr -n k8s.io images tag meshd.internal/meshd:",
            env!("CARGO_PKG_VERSION"),
            " meshd.internal/meshd:next"
        ))?;
    }
    meshd_lab::eventually_within(Duration::from_secs(240), "the rollout", || {
        let pods = kubectl.run("-n meshd-system get pods -l app.kubernetes.io/name=meshd --field-selector spec.nodeName!=away -o jsonpath={..spec.containers[0].image}")?;
        ensure!(pods == "meshd.internal/meshd:next meshd.internal/meshd:next", "{pods}");
        Ok(())
    })?;
    far.reach(&near).and(flow.finish())?;
    kubectl.run("delete node away")?;

    kubectl.apply(&std::fs::read_to_string(manifests::folder().join("uninstall.yaml"))?)?;
    kubectl.run("-n meshd-system delete pod --field-selector spec.nodeName=away --force")?;
    cluster.await_rollout("meshd-system", "daemonset/meshd")?;
    kubectl.run_with(
        "delete --wait=false -f -",
        &std::fs::read_to_string(manifests::folder().join("meshd.yaml"))?,
    )?;
    eventually_not("the last process", || pi.sh("pgrep meshd"))?;
    assert_eq!(footprint(pi)?, before);

    pi.write(
        "/etc/cni/net.d/10-next.conf",
        &meshd_lab::Cni::bridge(pi, "10.244.1.0/24")?.config.to_string(),
    )?;
    let next = cluster.pod(pi, "next")?;
    let _echo = next.echo(ECHO)?;
    pi.reach(&next).map(drop)
}

#[test]
fn a_daemon_that_stepped_down_returns_when_its_successor_dies() -> Result<()> {
    let cloud = crate::fixture::Cloud::new()?;
    let (a, b) = cloud.pair(meshd_lab::Nat::Restricted, meshd_lab::Nat::Restricted)?;
    let flows = crate::fixture::flows(&a, &b)?;
    let successor = a.spawn(
        "successor",
        "exec meshd run --take-over on --mtu 1400 --node-name a --kubeconfig /etc/meshd/kubeconfig",
    )?;
    let serves_with = |mtu: u16| {
        eventually("the handover", || {
            a.sh(&format!("meshd status; ip link show mesh0 | grep 'mtu {mtu}'"))
        })
    };
    serves_with(1400)?;
    b.pod.reach(&a.pod)?;
    drop(successor);
    serves_with(1420)?;
    flows.into_iter().try_for_each(meshd_lab::traffic::Flow::finish)
}
