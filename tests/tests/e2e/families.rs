//! Dual-stack and IPv6-only clusters.

use anyhow::Result;
use meshd_lab::traffic::ECHO;
use meshd_lab::{LightOptions, Nat, eventually};
use serde_json::json;

use crate::fixture::Cloud;

#[test]
fn dual_stack_pods_use_both_families_and_are_masqueraded_in_both() -> Result<()> {
    let cloud = Cloud::dual_stack()?;
    let (a, b) = cloud.pair(Nat::Restricted, Nat::Restricted)?;
    let (outsider, site, _echo) = cloud.outsider()?;
    for (own, other) in a.pod.ips.iter().zip(&b.pod.ips) {
        let connection = eventually("the other pod", || a.pod.connect(*other, ECHO))?;
        assert_eq!(connection.seen_as, *own);
        connection.exchange(4 << 20)?;
        eventually("a large datagram", || a.pod.echo_udp(*other, ECHO, 9000))?;
    }
    assert_eq!(a.pod.ips.len(), 2);
    assert_eq!(a.pod.reach(&outsider)?.seen_as, a.site.public_ip(&a));
    let address = site.add_ipv6(&outsider)?;
    assert_eq!(
        eventually("IPv6", || a.pod.connect(address, ECHO))?
            .seen_as
            .to_string(),
        "2001:db8:2::10"
    );

    // Docker makes its sandboxes like this.
    let cni = meshd_lab::Cni::new(&a)?;
    cni.sandbox("docker")?;
    a.sh("ip netns exec docker sh -c 'echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6'")?;
    assert!(cni.call("ADD", "docker")?["ips"][1].is_object());
    Ok(())
}

#[test]
fn an_ipv6_only_cluster_has_pods_a_vip_and_policy_over_either_underlay() -> Result<()> {
    let cloud = Cloud::with(LightOptions {
        pod_cidrs: vec!["fd00:244:{}::/64"],
        service_cidr: "fd00:96::/108",
        ..LightOptions::default()
    })?;
    let api = cloud.api()?;
    let (a, b) = cloud.pair(Nat::Symmetric, Nat::Symmetric)?;
    a.settle(&b, "direct")?;
    assert!(a.pod.ip.is_ipv6() && a.peer_status("b")?["endpoint"] == "[2001:db8:3::10]:51830");
    eventually("the underlay", || a.expect_vip(&["[2001:db8:1::10]:6443"]))?;
    let ask = "curl -fsS --max-time 3 --cacert /lab/shared/pki/ca.crt https://[fd00:96::1]/version";
    eventually("the VIP over the underlay", || a.pod.sh(ask))?;

    a.site.filter("meta nfproto ipv6 drop")?;
    a.settle(&b, "relay-udp")?;
    a.pod.reach(&b.pod)?.exchange(4 << 20)?;
    // A path that nothing waits on is checked only rarely.
    eventually("the VIP", || a.pod.sh(ask))?;
    a.expect_vip(&["[fd00:244::1]:6443"])?;
    eventually("the VIP from the host", || a.sh(ask))?;

    api.create_pod("b", "b-pod", json!({}), json!([]))?;
    api.create_policy("closed", &json!({ "podSelector": {} }))?;
    a.pod.await_blocked(b.pod.ip, ECHO)
}
