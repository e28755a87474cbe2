//! The daemon's own connection to the apiserver, from a site that pays for every byte.

use anyhow::{Result, ensure};
use meshd_lab::traffic::ECHO;
use meshd_lab::{Nat, Node, eventually, wait_until};
use serde_json::json;

use crate::fixture::Cloud;

/// Returns where the daemon has connections to an apiserver, as its sockets see it.
fn connections(node: &Node) -> Result<String> {
    node.sh("ss -Htn state established '( dport = 6443 or dport = 443 )' | awk '{ print $4 }'")
}

/// Waits until the only connection is to `address`. The daemon's checks open others for a moment.
fn await_only(node: &Node, address: &str) -> Result<()> {
    eventually(address, || {
        let all = connections(node)?;
        ensure!(all == address, "{all}");
        Ok(())
    })
}

#[test]
fn heartbeats_stay_off_the_uplink_and_every_real_change_arrives() -> Result<()> {
    let cloud = Cloud::new()?;
    let api = cloud.api()?;
    let b = cloud.edge("b", Nat::Restricted, "192.168.2")?;
    // This node joins last, because a new daemon watches for only 20 s.
    let a = cloud.edge("a", Nat::Restricted, "192.168.1")?;
    let patch = |path: &str, patch| api.call("PATCH", &format!("/api/v1/nodes/{path}"), &patch);
    let from_apiserver = a.site.router.count("tcp sport 6443")?;
    let cost_of_heartbeats = || {
        let before = from_apiserver.bytes()?;
        for _ in 0..20 {
            let info = json!({ "bootID": fastrand::u64(..).to_string().repeat(100) });
            patch("b/status", json!({ "status": { "nodeInfo": info } }))?;
        }
        // This change comes after them, on the same connection.
        let version = fastrand::u64(..).to_string();
        let annotations = json!({ "meshd.internal/endpoint": format!("n{version}.invalid") });
        patch("b", json!({ "metadata": { "annotations": annotations } }))?;
        wait_until("the change", || a.has_stored(&version))?;
        anyhow::Ok(from_apiserver.bytes()? - before)
    };
    let await_pause = || wait_until("the watch to pause", || Ok(cost_of_heartbeats()? < 20_000));
    assert!(cost_of_heartbeats()? > 40_000, "a new daemon watches");
    await_pause()?;
    await_only(&a, &cloud.public.to_string())?;

    // More Nodes change at once than a relay names.
    let strangers: String = (0..30).map(|number| cloud.stranger(number)).collect();
    cloud.kubectl.run_with("create -f -", &strangers)?;
    wait_until("all of them", || {
        Ok(a.status()?["peers"].as_array().map(Vec::len) == Some(32))
    })?;
    await_pause()?;
    cloud.kubectl.run("delete node stranger7")?;
    wait_until("the deletion", || Ok(!a.has_peer("stranger7")?))?;
    assert!(cost_of_heartbeats()? < 20_000, "that has needed no list");

    cloud.cp.kill();
    a.pod.expect_blocked("10.244.0.1".parse()?, ECHO)?;
    cloud.kubectl.run("delete node b")?;
    wait_until("a deletion without a relay", || Ok(!a.has_peer(&b.name)?))
}

#[test]
fn the_connection_leaves_the_tunnel_once_the_port_is_open_again() -> Result<()> {
    let cloud = Cloud::new()?;
    let a = cloud.edge("a", Nat::Restricted, "192.168.1")?;
    eventually("the overlay", || a.expect_vip(&["10.244.0.1:6443"]))?;
    a.site.filter("tcp dport 6443 reject with tcp reset")?;
    await_only(&a, &format!("{}:443", cloud.vip))?;
    a.site.filter("")?;
    await_only(&a, &cloud.public.to_string())?;

    // The tunnel's other end is gone, so this could not arrive through it.
    cloud.cp.kill();
    cloud.kubectl.run_with("create -f -", &cloud.stranger(1))?;
    wait_until("the new node", || a.has_peer("stranger1"))
}
