//! The questions that the daemon asks of the node. None of them changes anything.

use std::time::{Duration, Instant};

use super::machine::{Node, pod_inputs};
use super::pods::PodTable;
use super::report::{Report, TunnelStatus, silent_overview};
use super::services::StoredServices;
use crate::desired::Desired;
use crate::explain::{Scene, describe, explain};
use crate::model::explanation::{Explanation, Query};
use crate::model::flow_log::{FlowRecord, Sighting};
use crate::model::{Catalog, Workloads};
use crate::overview::NodeOverview;
use crate::problem::Problem;
use crate::status::Status;

impl Node {
    pub fn pods(&self) -> &PodTable {
        &self.pods
    }

    pub fn desired(&self) -> &Desired {
        self.enforcement.desired()
    }

    /// Says whether the node needs [`Event::WallClock`](super::Event::WallClock) every second.
    pub fn has_expiring_peers(&self) -> bool {
        let mut peers = self.plan().external.peers.values();
        peers.any(|peer| peer.expires.is_some())
    }

    pub fn is_synced(&self) -> bool {
        self.view.snapshot().synced
    }

    pub fn apiserver_problem(&self, now: Instant) -> Option<Problem> {
        let is_listing = self.view.is_listing_workloads() || self.services.is_listing();
        self.apiserver_health
            .problem(now, self.is_synced(), is_listing)
    }

    /// Says whether [`Self::explain`] would be better for a list of pods, and one can be had.
    pub fn lacks_workloads(&self) -> bool {
        !self.view.workloads().complete && !self.apiserver_health.is_failing()
    }

    /// Says the same of Services.
    pub fn lacks_catalog(&self) -> bool {
        !self.services.catalog().complete && !self.apiserver_health.is_failing()
    }

    /// The node watches pods and Services only if it must, so the caller may list them for the
    /// occasion.
    pub fn explain(
        &self,
        query: &Query,
        workloads: Option<&Workloads>,
        catalog: Option<&Catalog>,
    ) -> Result<Explanation, String> {
        explain(&self.scene(workloads, catalog), query)
    }

    /// Makes the lines of `meshd flows`. The lists are as for [`Self::explain`].
    pub fn describe_sightings(
        &self,
        sightings: &[Sighting],
        time: &str,
        workloads: Option<&Workloads>,
        catalog: Option<&Catalog>,
    ) -> Vec<FlowRecord> {
        describe(&self.scene(workloads, catalog), sightings, time)
    }

    fn scene<'a>(
        &'a self,
        workloads: Option<&'a Workloads>,
        catalog: Option<&'a Catalog>,
    ) -> Scene<'a> {
        let mut inputs = pod_inputs(&self.setup, &self.view, &self.pods);
        inputs.workloads = workloads.unwrap_or(inputs.workloads);
        let mut viewpoint = self.viewpoint();
        // kube-proxy does not skip the endpoints on a node that is down.
        if catalog.is_some() {
            viewpoint.unreachable.clear();
        }
        Scene {
            inputs,
            catalog: catalog.unwrap_or(self.services.catalog()),
            viewpoint,
            now: self.view.circumstances().now,
        }
    }

    pub fn status(&self, now: Instant, tunnel: TunnelStatus) -> Status {
        let problems = self
            .apiserver_problem(now)
            .into_iter()
            .chain(self.lasting_problems(now));
        let report = Report {
            setup: &self.setup,
            view: &self.view,
            desired: self.enforcement.desired(),
            leftovers: &self.policy.leftovers,
            reserved_slots: self.reserved_slots().len(),
            advertisement: &self.advertisement,
            latencies: self.admission.latencies(),
            is_ready: self.is_ready(),
            apiserver_silence: self.apiserver_health.silence(now),
            problems: problems.collect(),
            advice: self
                .reported
                .values()
                .filter(|one| one.is_advice())
                .cloned()
                .collect(),
            services: self.services.status(),
            is_listing_services: self.services.is_unknown(),
            is_checking_routes: self.tracks_connections() && self.route_check.is_pending(),
        };
        report.status(tunnel)
    }

    /// Returns what the cluster knows of each of the other nodes.
    pub fn other_nodes(&self) -> Vec<NodeOverview> {
        let here = &self.setup.config.node;
        let others = self
            .view
            .snapshot()
            .nodes
            .keys()
            .filter(|name| *name != here);
        others
            .map(|name| silent_overview(&self.view, here, name))
            .collect()
    }

    /// Returns `None` if there should be no file.
    pub fn stored_services(&self) -> Option<StoredServices> {
        self.services.stored()
    }

    /// Returns the time between looks at kube-proxy, or `None` if nothing depends on it.
    pub fn kube_proxy_interval(&self) -> Option<Duration> {
        self.services.kube_proxy_interval()
    }
}
