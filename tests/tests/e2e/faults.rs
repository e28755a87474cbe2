//! What happens to a board at the edge.

use anyhow::{Result, ensure};
use meshd_lab::traffic::Flow;
use meshd_lab::{Nat, eventually, wait_until};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::fixture::{Cloud, flows, is_silent, with_wrong_clock};

#[test]
fn killing_any_daemon_breaks_no_connection_with_the_apiserver_up_or_down() -> Result<()> {
    let cloud = Cloud::new()?;
    let (a, b) = cloud.pair(Nat::Restricted, Nat::Symmetric)?;
    let flows = flows(&a, &b)?;
    for apiserver_is_up in [true, false] {
        if !apiserver_is_up {
            for node in [&*a, &*b, &cloud.cp] {
                node.await_saved(3)?;
            }
            cloud.cp.kill_apiserver();
        }
        for node in [&*a, &*b, &cloud.cp] {
            node.start("")?;
            a.pod.reach(&b.pod)?;
        }
    }
    a.node.pod("born-in-the-outage")?.reach(&b.pod)?;
    // A daemon that is killed in its first seconds has not yet saved that it has listed the pods.
    a.kill();
    a.sh(r#"sed -Ei 's/("new_install":)false/\1true/' /var/lib/meshd/state.json"#)?;
    ensure!(a.has_stored(r#""new_install":true"#)?);
    a.start("")?;
    a.node.pod("born-at-the-start")?.reach(&b.pod)?;
    flows.into_iter().try_for_each(Flow::finish)
}

#[test]
fn damaged_state_and_a_full_or_read_only_disk_are_survived() -> Result<()> {
    let cloud = Cloud::new()?;
    let (a, b) = cloud.pair(Nat::Restricted, Nat::Public)?;
    let flows = flows(&a, &b)?;
    for (damage, logged) in [
        ("truncate -s 0 *", "it is damaged"),
        ("truncate -s -20 *", "it is damaged"),
        (r#"sed -i 's/"cluster":"/&other/' *"#, "another cluster's"),
        (
            r#"sed -i 's/"node":"a"/"node":"original"/' *"#,
            "another node's",
        ),
        (
            r#"sed -i 's/"format":1/"format":2/' *"#,
            "a later release's",
        ),
    ] {
        let key = a.status()?["node"]["publicKey"].take();
        // The log is kept across restarts, so it may have these words already.
        let mentions = || a.with_daemon(|daemon| Ok(daemon.log()?.matches(logged).count()));
        let before = mentions()?;
        a.kill();
        a.sh(&format!(
            "cd /var/lib/meshd; {damage}; truncate -s 9 /run/meshd/*.json"
        ))?;
        a.start("")?;
        ensure!(
            mentions()? > before && a.status()?["node"]["publicKey"] != key,
            "{damage}"
        );
        b.pod.reach(&a.pod)?;
    }
    for options in ["ro", "size=4k"] {
        a.sh(&format!("mount -t tmpfs -o {options} none /var/lib/meshd"))?;
        a.start("")?;
        assert!(
            eventually("the problem", || a
                .expect_finding("problems", "StateNotSaved"))?
            .contains("Free some space")
        );
        b.pod.reach(&a.pod)?;
    }
    a.sh("mount -o remount,size=1m /var/lib/meshd")?;
    eventually("the recovery", || a.sh("meshd status"))?;
    flows.into_iter().try_for_each(Flow::finish)
}

#[test]
fn a_port_that_an_outgoing_connection_holds_is_worked_round_and_a_servers_is_named() -> Result<()> {
    let cloud = Cloud::new()?;
    let cp = &cloud.cp;
    cp.kill();
    let server = cp.udp(51830)?;
    cp.launch("")?;
    eventually("the message", || {
        cp.with_daemon(|daemon| daemon.log()).and_then(|log| {
            ensure!(log.contains(
                "cannot listen on UDP port 51830; stop the program that holds it, or set MESHD_PORT"
            ));
            Ok(())
        })
    })?;
    drop(server);

    cp.sh("sysctl -q net.ipv4.ip_local_port_range='51830 51830'")?;
    let held = eventually("the port", || cp.dial(cp.ip, 6443))?;
    cp.sh("sysctl -q net.ipv4.ip_local_port_range='32768 60999'")?;
    assert_eq!(held.local_addr()?.port(), 51830);
    cp.start("")?;
    let a = cloud.edge("a", Nat::UdpBlocked, "192.168.1")?;
    crate::fixture::settle((&a, &a.pod), (cp, &*cp.pod("p")?), "relay-tcp")
}

#[test]
fn a_clock_set_back_by_years_and_a_suspend_break_no_connection() -> Result<()> {
    let cloud = Cloud::new()?;
    let (a, b) = cloud.pair(Nat::Restricted, Nat::Restricted)?;
    let flows = flows(&a, &b)?;
    a.settle(&b, "direct")?;
    a.with_daemon(|daemon| daemon.signal(Signal::SIGSTOP))?;
    a.sh("ip link set eth0 down")?;
    eventually("a to be missed", || b.expect_path("a", "down"))?;
    a.site.change_public_address(77)?;
    a.sh("ip link set eth0 up; ip route add default via 192.168.1.1")?;
    a.with_daemon(|daemon| daemon.signal(Signal::SIGCONT))?;
    a.settle(&b, "direct")?;
    flows.into_iter().try_for_each(Flow::finish)?;

    // With no traffic, no peer starts a handshake, and each rejects the old timestamps in a's
    // initiations.
    a.await_saved(3)?;
    a.start(&with_wrong_clock(&a, "-5y")?)?;
    a.pod.reach(&b.pod)?.exchange(1 << 20)?;
    eventually("the cure", || {
        a.expect_finding("problems", "ApiserverUnreachable")
            .and_then(|finding| {
                ensure!(finding.contains("Correct this node's clock"), "{finding}");
                Ok(())
            })
    })
}

#[test]
fn a_clone_with_the_same_name_is_reported_and_a_rejoined_node_takes_its_new_cidr() -> Result<()> {
    let cloud = Cloud::new()?;
    let (a, b) = cloud.pair(Nat::Restricted, Nat::Restricted)?;
    // A relay never pauses its watch of Nodes. Once b is deleted, its token starts no new request.
    cloud
        .kubectl
        .run("label node b meshd.internal/relay=true")?;
    let clone = b.site.host("clone")?;
    for file in ["/etc/meshd/kubeconfig", "/var/lib/meshd/key.json"] {
        clone.write(file, &a.read(file)?)?;
    }
    let twin = clone.spawn(
        "meshd",
        "exec meshd run --node-name a --kubeconfig /etc/meshd/kubeconfig",
    )?;
    let finding = eventually("the clone", || {
        a.expect_finding("problems", "NodeCloned")
            .or_else(|_| clone.expect_finding("problems", "NodeCloned"))
    })?;
    assert!(finding.contains("another host name"), "{finding}");
    drop(twin);

    assert!(cloud.cp.prints("ip route", "10.244.2.0")?);
    cloud.kubectl.run("delete node b")?;
    eventually("the deletion", || {
        b.expect_finding("problems", "NodeMissing")
    })?;
    cloud.register(&b, &b.site)?;
    b.start("")?;
    assert!(
        eventually("the old pod", || b
            .expect_finding("problems", "PodsNeedRestart"))?
        .contains("default/b-pod")
    );
    eventually("the new CIDR", || {
        b.sh("grep 10.244.3.0 /etc/cni/net.d/*")?;
        // The file is written before the round ends, and only then are its pods admitted.
        b.cni()?.call("STATUS", "none")
    })?;
    let new = b.node.pod("new")?;
    assert_eq!(
        cloud.cp.reach(&new).map(|_| new.ip.to_string())?,
        "10.244.3.3"
    );
    wait_until("the old route to go", || {
        Ok(!cloud.cp.prints("ip route", "10.244.2.0")?)
    })
}

#[test]
fn a_silent_resolver_delays_no_pod() -> Result<()> {
    let cloud = Cloud::new()?;
    let cp = &cloud.cp;
    let api = cloud.api()?;
    let resolver = cloud.site.host("resolver")?;
    let questions = resolver.udp(53)?;
    cp.write(
        "/etc/resolv.conf",
        &format!("nameserver {}\noptions timeout:30\n", resolver.ip),
    )?;
    for n in 1..=8 {
        cloud.kubectl.run_with("create -f -", &cloud.stranger(n))?;
        let names = ["a", "b", "c", "d"]
            .map(|name| format!("{name}{n}.example"))
            .join(",");
        let annotation =
            json!({ "metadata": { "annotations": { "meshd.internal/endpoint": names } } });
        api.call("PATCH", &format!("/api/v1/nodes/stranger{n}"), &annotation)?;
    }
    cp.start("")?;
    wait_until("the names to be looked up", || Ok(!is_silent(&questions)?))?;
    // Each pod reuses the last one's address, so its ADD waits for a conntrack flush.
    (0..2).try_for_each(|turn| {
        cp.sh("rm -f /run/meshd/cursor")?;
        cp.pod(&format!("p{turn}"))?.delete()
    })
}

#[test]
fn packets_that_wait_in_vain_for_a_peer_are_counted() -> Result<()> {
    let cloud = Cloud::new()?;
    cloud.kubectl.run_with("create -f -", &cloud.stranger(1))?;
    // The Node alone brings only a blackhole route. The ADD below waits for the peer's real one.
    wait_until("the peer", || cloud.cp.has_peer("stranger1"))?;
    let pod = cloud.cp.pod("p")?;
    let socket = pod.udp(0)?;
    (0..7).try_for_each(|_| socket.send_to(b"?", "10.128.1.2:9").map(drop))?;
    eventually("the count", || {
        let drops = cloud.cp.status()?["drops"].take();
        ensure!(drops["no-path"] == 7, "{drops}");
        Ok(())
    })
}
