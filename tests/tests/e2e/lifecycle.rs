//! Joining, installing with Helm, upgrading and uninstalling, on real kubeadm clusters.

use std::time::Duration;

use anyhow::{Result, ensure};
use meshd_lab::traffic::ECHO;
use meshd_lab::{
    KubeadmOptions, Kubectl, NodeOptions, TwoSites, eventually, manifests, wait_until,
};
use serde_json::json;

use crate::fixture::footprint;
use crate::kubeadm::{assert_dns_works, assert_pods_work};

/// Adds a Node named `away`, which no kubelet stands for, and waits until it has a pod of meshd's.
fn add_offline_node(kubectl: &Kubectl) -> Result<()> {
    kubectl.apply(&json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": { "name": "away", "labels": { "kubernetes.io/os": "linux" } },
        "status": { "allocatable": { "pods": 9, "cpu": 1, "memory": "1Gi" } },
    }))?;
    eventually("its pod", || {
        kubectl.run("-n meshd-system get pods -o wide | grep away")
    })
    .map(drop)
}

#[test]
fn a_node_joins_a_private_cluster_and_helm_installs_meshd() -> Result<()> {
    let sites = TwoSites::new()?;
    let TwoSites { cp, pi, public, .. } = &sites;
    // The certificate knows nothing of the public address.
    let cluster = meshd_lab::Kubeadm::init(cp, &KubeadmOptions::default())?;
    cluster.prepare(pi, &NodeOptions::default())?;
    let join =
        cp.sh("kubeadm token create --print-join-command")? + " --ignore-preflight-errors all";
    let status = pi.sh(&format!("timeout 3 {join} >&2 || echo $?"))?;
    assert_eq!(status, "124", "a plain join should time out");
    pi.expect_blocked(cp.ip, 6443)?;
    let via = format!("meshd join --via {}", public.ip());
    let twin_site = sites.lab.site(meshd_lab::Nat::Restricted, "10.0.0")?;
    let _printer = twin_site.host("printer")?;
    let twin = twin_site.host("twin")?;
    assert!(
        twin.sh_failing(&format!("{via} -- {join}"))?
            .contains("a redirect would hide it")
    );
    let traces_of_join = || {
        pi.sh("nft list tables | sed -n /join/p
               find /etc -path '/etc/meshd*' -o -path '/etc/systemd/*meshd*'")
    };
    // This command leaves a file, which shows that the redirect was set up before it failed.
    pi.sh_failing(&format!(
        "{via} -- sh -c 'touch /run/ran; false' 10.0.0.10:6443"
    ))?;
    pi.sh("test -e /run/ran")?;
    assert_eq!(traces_of_join()?, "", "a failed join is undone");
    // Ctrl-C sends this signal to both meshd and the command.
    let interrupted = pi.sh_failing(&format!(
        "{via} -- sh -c 'kill -INT $PPID $$' 10.0.0.10:6443 2>&1"
    ))?;
    assert!(interrupted.contains("was removed"), "{interrupted}");
    assert_eq!(traces_of_join()?, "", "an interrupted join is undone");
    pi.sh(&format!("{via} -- {join}"))?;
    let traces = traces_of_join()?;
    for trace in ["table inet meshd-join", "/etc/meshd", "meshd-join.service"] {
        assert!(traces.contains(trace), "{traces}");
    }

    // After a reboot there are no rules until the enabled unit has run.
    pi.sh("nft delete table inet meshd-join")?;
    pi.expect_blocked(cp.ip, 6443)?;
    let unit = "/etc/systemd/system/multi-user.target.wants/meshd-join.service";
    pi.sh(&format!("$(sed -n 's/^ExecStart=//p' {unit})"))?;
    pi.dial(cp.ip, 6443)?;

    meshd_lab::tools::helm()?;
    meshd_lab::command::Run::text(
        std::process::Command::new("cp")
            .arg("-r")
            .arg(manifests::folder().join("chart"))
            .arg(cp.path("/root")),
    )?;
    let helm = |words: &str| {
        cp.sh(&format!(
            "/lab/tools/helm/helm -n meshd-system {words} 2>&1"
        ))
    };
    let before = footprint(pi)?;
    let install = "install meshd /root/chart --create-namespace --set port=4000,env.MESHD_MTU=1400";
    helm(&format!("{install} --wait"))?;
    cluster
        .kubectl
        .run("get ns -l pod-security.kubernetes.io/enforce=privileged | grep meshd-system")?;
    let (near, far) = assert_pods_work(&cluster, &sites)?;
    assert_dns_works(&cluster)?;
    assert!(far.sh("ip link")?.contains("mtu 1400"));
    eventually("the chosen port", || {
        let status = pi.peer_status("cp")?;
        ensure!(status["endpoint"] == "198.19.1.10:4000", "{status}");
        Ok(())
    })?;
    pi.expect_finding("notes", "JoinRedirect")?;
    eventually("the doctor's all-clear", || {
        pi.sh("/opt/cni/bin/meshd doctor")
    })?;
    eventually("the all-clear in either node's pod", || {
        cluster
            .kubectl
            .run("-n meshd-system exec ds/meshd -- meshd doctor")
    })?;
    eventually("every node's checks", || {
        cp.sh("meshd status --all --kubeconfig ~/.kube/config | grep -c ' ok$' | grep -x 2")
    })?;
    let pid = pi.sh("pgrep -f '^meshd run'")?;
    let account = "/var/run/secrets/kubernetes.io/serviceaccount";
    let token = pi.sh(&format!("cat /proc/{pid}/root{account}/token"))?;
    crate::security::assert_confined(cp, &token, "pi", "cp")?;

    // By default, deleting the release leaves the network running, and a new release takes it over.
    let _echo = eventually("the port", || near.echo(ECHO))?;
    let flow = far.reach(&near)?.keep_busy(100, Duration::from_millis(10));
    helm("uninstall meshd --wait")?;
    cluster
        .kubectl
        .run("-n meshd-system get daemonset/meshd serviceaccount/meshd")?;
    helm(&format!("{install} --set cleanOnUninstall=true --wait"))?;
    flow.finish()?;
    assert_eq!(pi.sh("pgrep -f '^meshd run'")?, pid);

    add_offline_node(&cluster.kubectl)?;
    let words = helm("uninstall meshd")?;
    assert!(words.contains("away is offline"), "{words}");
    assert_eq!(
        footprint(pi)?
            .lines()
            .filter(|line| !before.contains(line) && line.contains("mesh"))
            .collect::<Vec<_>>(),
        [""; 0]
    );
    cluster
        .kubectl
        .run("get crd meshpeers.meshd.internal meshroutes.meshd.internal")?;
    assert_eq!(
        cluster
            .kubectl
            .run("-n meshd-system get daemonsets,jobs -o name")?,
        ""
    );

    pi.sh("meshd join --undo")?;
    assert_eq!(traces_of_join()?, "");
    Ok(())
}

#[test]
fn an_upgrade_breaks_no_connection_and_uninstalling_leaves_room_for_the_next_cni() -> Result<()> {
    let sites = TwoSites::new()?;
    let cluster = sites.cluster(KubeadmOptions::default())?;
    let TwoSites { cp, pi, .. } = &sites;
    let kubectl = &cluster.kubectl;
    pi.sh("iptables-legacy -P FORWARD DROP")?;
    let before = footprint(pi)?;
    cluster.install_meshd()?;
    let (near, far) = assert_pods_work(&cluster, &sites)?;
    // A child that another test is starting may still hold the last server's sockets.
    let _echo = eventually("the port", || near.echo(ECHO))?;
    let flow = far
        .reach(&near)?
        .keep_busy(10_000, Duration::from_millis(10));

    // A third node is offline, and the new image is not on any node yet.
    add_offline_node(kubectl)?;
    kubectl.run("-n meshd-system set image ds/meshd '*=meshd.internal/meshd:next'")?;
    eventually("the missing image", || {
        kubectl.run("-n meshd-system get pods | grep -E 'ErrImage|ImagePull'")
    })?;
    far.reach(&near)?;
    for host in [cp, pi] {
        host.sh(concat!(
            "ctr -n k8s.io images tag meshd.internal/meshd:",
            env!("CARGO_PKG_VERSION"),
            " meshd.internal/meshd:next"
        ))?;
    }
    meshd_lab::eventually_within(Duration::from_secs(240), "the rollout", || {
        let pods = kubectl.run(
            "-n meshd-system get pods -l app.kubernetes.io/name=meshd \
             --field-selector spec.nodeName!=away -o jsonpath={..spec.containers[0].image}",
        )?;
        ensure!(
            pods == "meshd.internal/meshd:next meshd.internal/meshd:next",
            "{pods}"
        );
        Ok(())
    })?;
    far.reach(&near).and(flow.finish())?;
    kubectl.run("delete node away")?;
    let runs_meshd = || pi.prints("ps -e -o comm=", "meshd");
    assert!(runs_meshd()?);
    assert_ne!(footprint(pi)?, before);

    kubectl.apply(&std::fs::read_to_string(
        manifests::folder().join("uninstall.yaml"),
    )?)?;
    kubectl.run("-n meshd-system delete pod --field-selector spec.nodeName=away --force")?;
    cluster.await_rollout("meshd-system", "daemonset/meshd")?;
    kubectl.run_with(
        "delete --wait=false -f -",
        &std::fs::read_to_string(manifests::folder().join("meshd.yaml"))?,
    )?;
    wait_until("the last process to end", || Ok(!runs_meshd()?))?;
    assert_eq!(footprint(pi)?, before);

    pi.write(
        "/etc/cni/net.d/10-next.conf",
        &meshd_lab::Cni::bridge(pi, "10.244.1.0/24")?
            .config
            .to_string(),
    )?;
    let next = cluster.pod(pi, "next")?;
    let _echo = next.echo(ECHO)?;
    pi.reach(&next).map(drop)
}

#[test]
fn a_daemon_that_handed_over_returns_when_its_successor_dies() -> Result<()> {
    let cloud = crate::fixture::Cloud::new()?;
    let (a, b) = cloud.pair(meshd_lab::Nat::Restricted, meshd_lab::Nat::Restricted)?;
    let flows = crate::fixture::flows(&a, &b)?;
    let successor = a.spawn(
        "successor",
        "exec meshd run --take-over on --mtu 1400 --node-name a --kubeconfig /etc/meshd/kubeconfig",
    )?;
    let serves_with = |mtu: u16| {
        eventually("the handover", || {
            a.sh(&format!(
                "meshd status; ip link show mesh0 | grep 'mtu {mtu}'"
            ))
        })
    };
    serves_with(1400)?;
    b.pod.reach(&a.pod)?;
    drop(successor);
    serves_with(1420)?;
    flows
        .into_iter()
        .try_for_each(meshd_lab::traffic::Flow::finish)
}
