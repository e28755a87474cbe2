//! Services, host ports and policy as a real kubelet, containerd and kube-proxy bring them about.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use meshd_lab::traffic::ECHO;
use meshd_lab::{KubeadmOptions, TwoSites, eventually, eventually_not};
use serde_json::json;

#[test]
fn node_ports_load_balancers_host_ports_and_policy_work_across_sites() -> Result<()> {
    let sites = TwoSites::new()?;
    let (cluster, TwoSites { cp, pi, .. }) = (sites.cluster(KubeadmOptions::default())?, &sites);
    let kubectl = &cluster.kubectl;
    cluster.install_meshd()?;
    let probe = json!({ "tcpSocket": { "port": ECHO }, "periodSeconds": 1, "failureThreshold": 1 });
    cluster.create_pod(
        pi,
        "server",
        json!({}),
        json!({ "ports": [{ "containerPort": ECHO, "hostPort": 8080 }], "readinessProbe": probe }),
    )?;
    let (near, far, server) =
        (cluster.pod(cp, "near")?, cluster.pod(pi, "far")?, cluster.await_pod(pi, "server")?);
    let (office, home, _echo) =
        (sites.cloud.host("office")?, sites.home.host("laptop")?, server.echo(ECHO)?);
    let expose = |name: &str, policy: &str, port: u16| -> Result<IpAddr> {
        let spec = json!({ "type": "LoadBalancer", "externalTrafficPolicy": policy, "selector": { "app": "server" }, "ports": [{ "port": ECHO, "nodePort": port }] });
        kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "name": name }, "spec": spec }))?;
        Ok(kubectl.run(&format!("get service {name} -o jsonpath={{.spec.clusterIP}}"))?.parse()?)
    };
    let (service, _) = (expose("anywhere", "Cluster", 30001)?, expose("local", "Local", 30002)?);
    kubectl.run(r#"patch service anywhere --subresource status -p '{"status":{"loadBalancer":{"ingress":[{"ip":"192.0.2.80"}]}}}'"#)?;
    office.sh("ip route add 192.0.2.80 via 10.0.0.10")?;

    eventually("a NodePort at the other site", || office.connect(cp.ip, 30001))?
        .exchange(1 << 20)?;
    eventually("the load balancer", || office.connect([192, 0, 2, 80].into(), ECHO))?;
    assert_eq!(eventually("a local NodePort", || home.connect(pi.ip, 30002))?.seen_as, home.ip);
    assert!(office.connect(cp.ip, 30002).is_err(), "no local endpoint there");
    assert_eq!(home.connect(pi.ip, 8080)?.seen_as, home.ip);
    for (pod, ip, port) in
        [(&near, service, ECHO), (&far, service, ECHO), (&near, cp.ip, 30001), (&near, pi.ip, 8080)]
    {
        assert_eq!(
            eventually("a Service", || pod.connect(ip, port))?.seen_as,
            pod.ip,
            "{ip}:{port}"
        );
    }

    let from = json!([{ "podSelector": { "matchLabels": { "app": "near" } } }, { "ipBlock": { "cidr": "192.168.1.0/24" } }]);
    let spec = json!({ "podSelector": { "matchLabels": { "app": "server" } }, "ingress": [{ "from": from }] });
    kubectl.apply(&json!({ "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": { "name": "server" }, "spec": spec }))?;
    eventually_not("the policy", || far.connect(service, ECHO))?;
    assert!(
        far.connect(pi.ip, 30001).is_err()
            && far.connect(pi.ip, 8080).is_err()
            && office.connect(cp.ip, 30001).is_err()
    );
    near.connect(service, ECHO)
        .and(server.connect(service, ECHO))
        .and(home.connect(pi.ip, 30001))?;
    ensure!(kubectl.run("get pod server")?.contains("1/1"), "the kubelet's probes pass");

    kubectl.run(r#"run slow --image lab.invalid/busybox:1 --annotations kubernetes.io/egress-bandwidth=8M --overrides '{"spec":{"nodeName":"pi"}}'"#)?;
    assert!(cluster.await_pod(pi, "slow")?.sh("tc qdisc")?.contains("rate 8Mbit"));
    Ok(())
}
