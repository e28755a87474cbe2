//! Collects what `meshd explain` needs, and asks the plan.

use std::time::Duration;

use meshd_cni::attachment::Records;
use tokio::sync::watch;

use super::Daemon;
use crate::model::explanation::{Explanation, Question};
use crate::model::{Attachment, Workloads};
use crate::plan::explain;
use crate::plan::policy::Scene;

const LIST_TIME: Duration = Duration::from_secs(20);

impl Daemon {
    pub(super) async fn explain(&self, question: Question) -> Result<Explanation, String> {
        // Without policies nothing is known of pods, so they are listed for the occasion. Without
        // the apiserver, nodes and addresses can still be explained.
        let listed = watch::Sender::<Workloads>::default();
        let source = if self.workloads.borrow().complete { &self.workloads } else { &listed };
        let mut changes = source.subscribe();
        tokio::select! {
            biased;
            _ = async { changes.wait_for(|workloads| workloads.complete || self.cluster.contact().is_failing()).await.map(drop) } => {}
            _ = tokio::time::timeout(LIST_TIME, self.cluster.follow_workloads(&listed)) => {}
        }
        let live = Records::new(&self.run_dir).all().into_iter().filter(Attachment::is_live);
        let (attachments, node) =
            (&live.map(|link| (link.slot, link)).collect(), &self.settings.node_name);
        let mut explanation = {
            let (plan, snapshot, workloads) =
                (&self.plan.borrow(), &self.snapshot.borrow(), &source.borrow());
            let scene = Scene { node, plan, snapshot, workloads, attachments };
            explain::explain(&scene, self.kernel_lacks.is_empty(), &question)?
        };
        let ends = [&explanation.from.node, &explanation.to.node].map(Option::as_ref);
        if explanation.tunnelled
            && let [Some(from), Some(to)] = ends
            && let Some((_, peer)) =
                [(from, to), (to, from)].into_iter().find(|(one, _)| *one == node)
        {
            explanation.path =
                self.mesh.survey(peer).await.and_then(|paths| paths.into_iter().next());
        }
        Ok(explanation)
    }
}
