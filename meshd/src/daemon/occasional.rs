//! Follows the parts of the cluster that most nodes have no use for.

use std::time::Duration;

use tokio::time::sleep;

use super::Daemon;
use crate::model::Workloads;

/// Between looks for Calico's policies while there may be some, and while there are none.
const CALICO_INTERVAL: Duration = Duration::from_secs(30);
const NO_CALICO_INTERVAL: Duration = Duration::from_secs(900);

impl Daemon {
    /// A cluster without policies has no daemon watching its pods.
    pub(super) async fn follow_workloads(&self) {
        let mut needed = self.needs_workloads.subscribe();
        loop {
            let _ = needed.wait_for(|needed| *needed).await.map(drop);
            tokio::select! {
                () = self.cluster.follow_workloads(&self.workloads) => {}
                _ = async { needed.wait_for(|needed| !needed).await.map(drop) } => {}
            }
            self.workloads.send_replace(Workloads::default());
        }
    }

    pub(super) async fn look_for_calico_policies(&self) {
        let _ = self.snapshot.subscribe().wait_for(|snapshot| snapshot.synced).await.map(drop);
        loop {
            let found = self.cluster.calico_policies().await;
            if let Some(names) = &found {
                let what = format!(
                    "Calico's own policies are NOT enforced, and this cluster has some: {}.",
                    names.join(", ")
                );
                self.report(
                    "CalicoPolicyNotEnforced",
                    (!names.is_empty()).then_some(what),
                    "Rewrite them as networking.k8s.io NetworkPolicy, then delete them; see docs/migration.md.",
                );
            }
            sleep(if found.is_some_and(|names| names.is_empty()) {
                NO_CALICO_INTERVAL
            } else {
                CALICO_INTERVAL
            })
            .await;
        }
    }
}
