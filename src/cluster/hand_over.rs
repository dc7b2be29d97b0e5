//! Patching pods, lending them to a stand-in, and pulling images ahead of them.

use k8s_openapi::api::{apps::v1::DaemonSet, coordination::v1::Lease, core::v1::Pod};
use kube::{
    ResourceExt,
    api::{DeleteParams, Patch},
};
use lockstep_core::{
    action::PodVersion,
    hand_over::{self, PatchNote},
    names::{
        DaemonSetRef, HASH_LABEL, PATCH_ANNOTATION, PULL_ANNOTATION, REVISION_ANNOTATION,
        RevisionId, Uid,
    },
    revision::Revision,
    template::items,
};
use serde_json::{Value, json};

use super::{
    Cluster, Error, Result, patch_params, post_params, summary, unless_overtaken, unless_present,
};

/// A stand-in is a Lease that has its DaemonSet's name after this.
pub(super) const STAND_IN_PREFIX: &str = "lockstep-surge-";
/// No image has this file, so a container with it as its command runs nothing, and needs no shell.
const NO_COMMAND: &str = "/lockstep-only-pulls-this-image";

fn owner(set: &DaemonSetRef, uid: &str, controller: bool) -> Value {
    json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": set.name(), "uid": uid, "controller": controller})
}

fn stand_in(set: &DaemonSetRef) -> String {
    format!("{STAND_IN_PREFIX}{}", set.name())
}

impl Cluster {
    /// Patches exactly this version of a pod. Lists are merged by name or UID, never by position.
    async fn patch_version(&self, pod: &PodVersion, mut patch: Value) -> Result<()> {
        patch["metadata"]["uid"] = json!(pod.uid);
        patch["metadata"]["resourceVersion"] = json!(pod.resource_version);
        // The watch will show the outcome, so the answer is asked to be short, and is not parsed.
        let request =
            kube::core::Request::new(self.within::<Pod>(pod.set.namespace()).resource_url())
                .patch_metadata(&pod.name, &patch_params(), &Patch::Strategic(patch))
                .map_err(kube::Error::BuildRequest)?;
        unless_overtaken(self.client.request_text(request).await)
    }

    /// Turns a running pod into one of the revision with this ID and hash.
    pub async fn patch_pod(
        &self,
        pod: &PodVersion,
        revision: &RevisionId,
        hash: &str,
        patch: &hand_over::Patch,
    ) -> Result<()> {
        let mut labels = json!(patch.labels);
        labels[HASH_LABEL] = hash.into();
        labels["pod-template-generation"] = Value::Null;
        let containers: Vec<_> = patch
            .images
            .iter()
            .map(|(name, image)| json!({"name": name, "image": image}))
            .collect();
        let annotations =
            json!({REVISION_ANNOTATION: revision, PATCH_ANNOTATION: json!(patch.note).to_string()});
        let metadata = json!({"labels": labels, "annotations": annotations});
        self.patch_version(pod, json!({"metadata": metadata, "spec": {"containers": containers}}))
            .await
    }

    /// Hands a pod to its DaemonSet's stand-in. The DaemonSet stays its second owner: if the
    /// stand-in is lost, the pod goes back to it, and if the DaemonSet is deleted, so is the pod.
    pub async fn lend_pod(&self, pod: &PodVersion, set_uid: &Uid) -> Result<()> {
        let (set, name) = (&pod.set, stand_in(&pod.set));
        let leases = self.within::<Lease>(set.namespace());
        let is_ours =
            |lease: &Lease| lease.owner_references().iter().any(|owner| owner.uid == **set_uid);
        let lease = match leases.get_opt(&name).await?.filter(is_ours) {
            Some(lease) => lease,
            None => {
                let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
                    "metadata": {"name": name, "ownerReferences": [owner(set, set_uid, false)]}});
                leases.patch(&name, &patch_params().force(), &Patch::Apply(lease)).await?
            }
        };
        let stand_in = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "name": name,
            "uid": lease.uid(), "controller": true});
        self.patch_version(
            pod,
            json!({"metadata": {"ownerReferences": [owner(set, set_uid, false), stand_in]}}),
        )
        .await
    }

    /// Notes on a pod that it stays, and gives it back to its DaemonSet if it is lent.
    pub async fn spare_pod(&self, pod: &PodVersion, count: u32) -> Result<()> {
        let Some(found) = self.within::<Pod>(pod.set.namespace()).get_opt(&pod.name).await? else {
            return Ok(());
        };
        let note = json!(PatchNote { count, ..summary::patch_note(&found) }).to_string();
        let mut patch = json!({"metadata": {"annotations": {PATCH_ANNOTATION: note}}});
        if let Some(stand_in) =
            summary::controller(&found.metadata).filter(|owner| owner.kind == "Lease")
        {
            let set = found.owner_references().iter().find(|owner| owner.kind == "DaemonSet");
            // The garbage collector has struck a deleted DaemonSet off, and takes the pod after the
            // stand-in. With no owner at all, it would run for ever.
            if set.is_none() && self.is_being_collected(&pod.set, &stand_in.uid).await? {
                return Err(Error::NotYet(format!("{} is being deleted", pod.set)));
            }
            let back = set.map(|set| json!({"uid": set.uid, "controller": true}));
            let owners = [json!({"uid": stand_in.uid, "$patch": "delete"})].into_iter().chain(back);
            patch["metadata"]["ownerReferences"] = owners.collect();
        }
        self.patch_version(pod, patch).await
    }

    /// Whether the stand-in with this UID is going with its DaemonSet, and was not left behind by
    /// `--cascade=orphan`.
    async fn is_being_collected(&self, set: &DaemonSetRef, uid: &str) -> Result<bool> {
        let lease = self.within::<Lease>(set.namespace()).get_opt(&stand_in(set)).await?;
        let Some(lease) = lease.filter(|lease| lease.uid().as_deref() == Some(uid)) else {
            return Ok(true);
        };
        let present = self.raw::<DaemonSet>(Some(set.namespace())).get_opt(set.name()).await?;
        let staying = present.filter(|set| set.metadata.deletion_timestamp.is_none());
        let staying = staying.and_then(|set| set.metadata.uid);
        Ok(lease.owner_references().iter().any(|owner| Some(&owner.uid) != staying.as_ref()))
    }

    /// Deletes a DaemonSet's stand-in, if it has one.
    pub(super) async fn delete_stand_in(&self, set: &DaemonSetRef) -> Result<()> {
        let leases = self.within::<Lease>(set.namespace());
        unless_overtaken(leases.delete(&stand_in(set), &DeleteParams::default()).await)
    }

    /// Creates the pod that has `node` pull these images of a revision.
    pub async fn pre_pull(
        &self,
        set: &DaemonSetRef,
        uid: &Uid,
        node: &str,
        revision: &Revision,
        images: &[String],
    ) -> Result<()> {
        let spec = &revision.template.json["spec"];
        let all = || items(&spec["containers"]).iter().chain(items(&spec["initContainers"]));
        // With the daemon's own credentials and security settings, it is let in where the daemon is.
        let container = |(index, image): (usize, &String)| {
            let own = all().find(|container| container["image"] == **image).unwrap_or(&Value::Null);
            json!({"name": format!("image-{index}"), "image": image, "command": [NO_COMMAND],
                "imagePullPolicy": own["imagePullPolicy"], "securityContext": own["securityContext"],
                "resources": {"requests": {"cpu": "0", "memory": "0"}, "limits": {"cpu": "100m", "memory": "32Mi"}}})
        };
        let suffix = &crate::digest::sha256(format!("{set}/{node}/{}", revision.id))[..12];
        let short = set.name()[..set.name().len().min(40)].trim_end_matches(['.', '-']);
        let mut pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": format!("{short}-pull-{suffix}"),
                // This label puts it in our watch. It has none that a selector would take it by.
                "labels": {HASH_LABEL: "pre-pull"},
                "annotations": {PULL_ANNOTATION: revision.id},
                "ownerReferences": [owner(set, uid, false)],
            },
            "spec": {
                "nodeName": node,
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 0,
                "automountServiceAccountToken": false,
                "tolerations": [{"operator": "Exists"}],
                "containers": images.iter().enumerate().map(container).collect::<Vec<_>>(),
            },
        });
        for field in [
            "hostNetwork",
            "imagePullSecrets",
            "os",
            "runtimeClassName",
            "securityContext",
            "serviceAccountName",
        ] {
            pod["spec"][field] = spec[field].clone();
        }
        let pod = serde_json::from_value(pod).map_err(kube::Error::SerdeError)?;
        unless_present(self.raw::<Pod>(Some(set.namespace())).create(&post_params(), &pod).await)
    }
}
