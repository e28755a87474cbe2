//! Reads how Kubernetes is set up on this host: where kubeadm, k3s, RKE2 and others keep their
//! files, and what those say.

mod options;
mod root;
pub(crate) mod runtime;

pub(crate) use options::{Options, rancher_drop_ins};
pub(crate) use root::HostRoot;
