//! What is wrong with this node.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Daemon;
use crate::host::kernel::Part;
use crate::model::Problem;

/// Watches are renewed more often than this, so a longer silence is an outage.
const STALE: Duration = Duration::from_secs(60);

impl Daemon {
    /// Those that are logged and become Events: not a silent apiserver or peer, which come and go.
    pub(super) fn lasting_problems(&self) -> BTreeSet<Problem> {
        let (plan, applied) = (self.plan.borrow(), self.applied.borrow());
        // A daemon that has never heard of the cluster has nothing true to say about it.
        let is_known = self.snapshot.borrow().synced || !plan.blocks.is_empty();
        let planned = plan.problems.iter().filter(|_| is_known).chain(&applied.failure).cloned();
        planned
            .chain(applied.leftovers.problem())
            .chain(self.kernel_problem())
            .chain(self.reported.borrow().values().cloned())
            .collect()
    }

    pub(super) fn apiserver_problem(&self) -> Option<Problem> {
        let contact = self.cluster.contact();
        let is_listing = *self.needs_workloads.borrow() && !self.workloads.borrow().complete;
        let synced = self.snapshot.borrow().synced && !is_listing;
        let what = match (&contact.last_failure, contact.last_answer) {
            (Some((at, failure)), _)
                if contact.is_failing() || (!synced && at.elapsed() < STALE) =>
            {
                format!("meshd {failure}.")
            }
            (_, Some(answer)) if self.snapshot.borrow().synced && answer.elapsed() < STALE => {
                return None;
            }
            _ => "The apiserver has not answered.".into(),
        };
        let fix = if crate::cluster::blames_the_clock(&what) {
            "Running traffic goes on. Correct this node's clock, for example with `timedatectl set-ntp true`."
        } else if contact.last_answer.is_some_and(|answer| answer.elapsed() < STALE) && !synced {
            "Apply manifests/meshd.yaml, which has meshd's CRDs and permissions."
        } else {
            "Running traffic goes on. If the apiserver is up, set MESHD_APISERVER to an address that works from here."
        };
        Some(Problem::new("ApiserverUnreachable", what, fix))
    }

    fn kernel_problem(&self) -> Option<Problem> {
        (!self.kernel_lacks.is_empty()).then(|| {
            let (modules, cure) = Part::describe(&self.kernel_lacks);
            let what = format!(
                "This kernel lacks {modules}, so meshd has no firewall here. Pods reach each other and the VIP, but those that a policy \
                 selects are cut off, there are no host ports, and this LAN can route to pods."
            );
            Problem::new("NoNftables", what, cure + " Then run `kubectl -n meshd-system rollout restart ds/meshd`.")
        })
    }

    /// Sets or clears one of the problems that tasks report, and says whether it is set.
    pub(super) fn report(&self, reason: &'static str, what: Option<String>, fix: &str) -> bool {
        let problem = what.map(|what| Problem::new(reason, what, fix));
        self.reported.send_if_modified(|all| match problem.clone() {
            Some(problem) => all.insert(reason, problem.clone()) != Some(problem),
            None => all.remove(reason).is_some(),
        });
        problem.is_some()
    }
}
