//! An apiserver that is away, silent, forgetful or overloaded.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use meshd_lab::traffic::Flow;
use meshd_lab::{Nat, Node, eventually, eventually_within, wait_until};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::fixture::Cloud;

fn kernel_state(node: &Node) -> Result<String> {
    // The packets themselves fill the set that is left out.
    node.sh(
        "nft --stateless list table inet meshd | sed '/set used_vips/,/^\t}/d'
             ip route show table all; ip rule",
    )
}

#[test]
fn a_frozen_apiserver_changes_nothing_and_what_was_missed_is_caught_up() -> Result<()> {
    let cloud = Cloud::new()?;
    let (a, b) = cloud.pair(Nat::Restricted, Nat::Restricted)?;
    let flow = a
        .pod
        .reach(&b.pod)?
        .keep_busy(1000, Duration::from_millis(50));
    cloud.kubectl.run_with("create -f -", &cloud.stranger(1))?;
    eventually("a settled node", || {
        a.expect_vip(&["10.244.0.1:6443"])?;
        let steered = a.sh("nft list set inet meshd steer_all4")?;
        for ip in ["10.0.0.10", "172.16.1.10", "192.168.2.10"] {
            ensure!(steered.contains(ip), "{steered}");
        }
        Ok(())
    })?;
    assert!(a.has_peer("stranger1")?);
    a.await_service_rules()?;
    let before = kernel_state(&a)?;

    // The frozen apiserver's kernel still acknowledges TCP segments, so only the watches' own time
    // limit can show that they are dead.
    cloud
        .cp
        .with_apiserver(|apiserver| apiserver.signal(Signal::SIGSTOP))?;
    eventually_within(Duration::from_secs(75), "the silence to be noticed", || {
        a.expect_finding("problems", "ApiserverUnreachable")
    })?;
    assert_eq!(kernel_state(&a)?, before);

    // A restarted apiserver has forgotten the versions that a's watches would resume from.
    a.site.filter("tcp dport 6443 reject with tcp reset")?;
    cloud.cp.kill_apiserver();
    cloud.start_apiserver(&cloud.cp)?;
    cloud.kubectl.run("delete node stranger1")?;
    cloud.kubectl.run_with("create -f -", &cloud.stranger(2))?;
    cloud.cp.kill_apiserver();
    cloud.start_apiserver(&cloud.cp)?;
    a.site.filter("")?;
    eventually("the new node", || a.peer_status("stranger2"))?;
    wait_until("the old node to go", || Ok(!a.has_peer("stranger1")?))?;
    Flow::finish(flow)
}

#[test]
fn a_permission_that_is_withdrawn_is_reported_while_other_watches_work() -> Result<()> {
    let cloud = Cloud::new()?;
    let a = cloud.join(&cloud.site, "a")?;
    let swap = |old: &str, new: &str| {
        let edit = format!("get clusterrole meshd -o yaml | sed s/{old}/{new}/");
        cloud.kubectl.run(&format!("{edit} | kubectl replace -f -"))
    };
    swap("networkpolicies", "ingresses")?;
    // Only a new watch is checked against the role.
    cloud.cp.kill_apiserver();
    cloud.start_apiserver(&cloud.cp)?;
    let mut strangers = 1..;
    let mut finding_after_a_change = || {
        let number = strangers.next().unwrap();
        cloud
            .kubectl
            .run_with("create -f -", &cloud.stranger(number))?;
        eventually("the new node", || {
            a.peer_status(&format!("stranger{number}"))
        })?;
        a.expect_finding("problems", "ApiserverUnreachable")
    };
    eventually("the refusal", || {
        let finding = finding_after_a_change()?;
        ensure!(finding.contains("networkpolicies"), "{finding}");
        Ok(())
    })?;
    for _ in 0..3 {
        finding_after_a_change()?;
    }
    swap("ingresses", "networkpolicies")?;
    wait_until("the watch to work again", || {
        Ok(!a.has_finding("problems", "ApiserverUnreachable")?)
    })
}

#[test]
fn a_rotated_token_and_throttling_are_ridden_out() -> Result<()> {
    let cloud = Cloud::new()?;
    let a = cloud.enrol(&cloud.site, "a")?;
    let mut config: Value = serde_json::from_str(&a.read("/etc/meshd/kubeconfig")?)?;
    let token = std::mem::replace(
        &mut config["users"][0]["user"],
        json!({ "tokenFile": "/etc/meshd/token" }),
    )["token"]
        .take();
    a.write("/etc/meshd/kubeconfig", &config.to_string())?;
    a.write("/etc/meshd/token", token.as_str().unwrap())?;
    a.start("")?;

    // A new service account voids the old one's tokens, and a new connection must show one.
    cloud.kubectl.run(
        "-n meshd-system delete serviceaccount meshd
         kubectl -n meshd-system create serviceaccount meshd",
    )?;
    let finds = |text: &str| {
        let finding = a.expect_finding("problems", "ApiserverUnreachable")?;
        ensure!(finding.contains(text), "{finding}");
        Ok(())
    };
    cloud.cp.kill_apiserver();
    cloud.start_apiserver(&cloud.cp)?;
    eventually("the old token to be rejected", || finds("a new token"))?;
    a.write(
        "/etc/meshd/token",
        &cloud.kubectl.run(
            "-n meshd-system create token meshd --bound-object-kind Node --bound-object-name a",
        )?,
    )?;
    cloud.kubectl.run_with("create -f -", &cloud.stranger(1))?;
    eventually_within(Duration::from_secs(90), "the new token", || {
        a.peer_status("stranger1")
    })?;

    let flow_control = "flowcontrol.apiserver.k8s.io/v1";
    let limited = json!({
        "nominalConcurrencyShares": 0,
        "borrowingLimitPercent": 0,
        "limitResponse": { "type": "Reject" },
    });
    cloud.kubectl.apply(&json!({
        "apiVersion": flow_control,
        "kind": "PriorityLevelConfiguration",
        "metadata": { "name": "jail" },
        "spec": { "type": "Limited", "limited": limited },
    }))?;
    let rule = json!({
        "subjects": [{
            "kind": "ServiceAccount",
            "serviceAccount": { "namespace": "meshd-system", "name": "meshd" },
        }],
        "resourceRules": [{
            "verbs": ["*"],
            "apiGroups": ["*"],
            "resources": ["*"],
            "clusterScope": true,
            "namespaces": ["*"],
        }],
    });
    let spec = json!({
        "priorityLevelConfiguration": { "name": "jail" },
        "matchingPrecedence": 2,
        "rules": [rule],
    });
    cloud.kubectl.apply(&json!({
        "apiVersion": flow_control,
        "kind": "FlowSchema",
        "metadata": { "name": "jail" },
        "spec": spec,
    }))?;
    // The apiserver sets this condition once the schema is in force.
    cloud
        .kubectl
        .run("wait flowschema jail --for condition=Dangling=False --timeout 60s")?;
    // A peer needs both its Node and its MeshNode. Their watches resume separately, so the state
    // may be saved with only one of them at first.
    wait_until("the Node to be saved", || a.has_stored("10.128.1.0/24"))?;
    a.await_saved(3)?;
    a.start("")?;
    let rejected = || {
        let count = "get --raw /metrics | grep 'flowcontrol_rejected_requests_total.*jail'";
        anyhow::Ok(
            cloud
                .kubectl
                .run(&format!("{count} | cut -d' ' -f2"))?
                .parse::<u64>()?,
        )
    };
    // The apiserver asks for a second at least, and each watch then tries once.
    let (start, first) = eventually("the throttle", || Ok((Instant::now(), rejected()?)))?;
    wait_until("more tries", || Ok(rejected()? >= first + 18))?;
    assert!(start.elapsed() > Duration::from_secs(2));
    a.peer_status("stranger1")?;
    cloud
        .kubectl
        .run("delete flowschema jail; kubectl delete node stranger1")?;
    wait_until("the deletion", || Ok(!a.has_peer("stranger1")?))
}
