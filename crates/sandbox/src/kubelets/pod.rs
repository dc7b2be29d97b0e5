//! The task that runs one pod.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use tokio::time::Instant;
use uuid::Uuid;

use super::behaviour::{Behaviour, Behaviours};
use super::container::{self, Runtime};
use super::machine::{Machine, Mode};
use super::node::Kubelet;
use super::{Fleet, RETRY, pod_status};

/// What a pod needs next.
enum Step {
    Report(Box<PodStatus>),
    Remove,
    /// Nothing, until something changes or this much time has passed.
    Wait(Duration),
}

const IDLE: Step = Step::Wait(Duration::MAX);

/// What a kubelet remembers of a pod. The rest is in the pod's status.
#[derive(Default)]
struct Timers {
    /// The boot and the images that are being started, and since when.
    starting: Option<((Uuid, Vec<String>), Instant)>,
    stopping: Option<Instant>,
}

/// Runs a pod until it is gone, which the watch signals by closing `updates`.
pub(super) async fn run(
    fleet: Arc<Fleet>,
    kubelet: Arc<Kubelet>,
    mut updates: watch::Receiver<Arc<Pod>>,
) {
    let mut machines = kubelet.machine.subscribe();
    let mut behaviours = fleet.behaviours.subscribe();
    let mut pod = updates.borrow_and_update().clone();
    let mut timers = Timers::default();
    loop {
        // Taken before deciding, so that a decision doesn't go stale in the queue.
        let permit = fleet.pod_writes.acquire().await;
        // The watch can be behind the reply to our own last write.
        let update = updates.borrow_and_update().clone();
        if version(&update) > version(&pod) {
            pod = update;
        }
        behaviours.mark_unchanged();
        let step = match &*machines.borrow_and_update() {
            Some(machine) if machine.mode != Mode::Silent => {
                timers.next(&pod, machine, &behaviours.borrow())
            }
            _ => IDLE,
        };
        let wait = match step {
            Step::Wait(wait) => wait,
            Step::Report(status) => match report(&fleet.client, &pod, &status).await {
                Ok(reported) if version(&reported) > version(&pod) => {
                    pod = Arc::new(reported);
                    continue;
                }
                Ok(_) => Duration::MAX,
                Err(error) => retry_after(&pod, &error),
            },
            Step::Remove => match remove(&fleet.client, &pod).await {
                Ok(()) => return,
                Err(error) => retry_after(&pod, &error),
            },
        };
        drop(permit);
        tokio::select! {
            changed = updates.changed() => if changed.is_err() { return },
            _ = machines.changed() => {}
            _ = behaviours.changed() => {}
            () = tokio::time::sleep(wait) => {}
        }
    }
}

impl Timers {
    fn next(&mut self, pod: &Pod, machine: &Machine, behaviours: &Behaviours) -> Step {
        let behaviour = |image: &str| behaviours.of(&machine.spec.name, image);
        let images = || pod_status::containers(pod).map(container::image);
        let slowest = |delay: fn(Behaviour) -> Duration| {
            images().map(behaviour).map(delay).max().unwrap_or_default()
        };
        let runtime = Runtime { boot_id: machine.boot_id, now: Timestamp::now() };
        let running = pod_status::statuses(pod).any(|status| runtime.created(status));

        if pod.metadata.deletion_timestamp.is_some() {
            let delay = slowest(|b| if b.never_terminates { Duration::MAX } else { b.stop_delay });
            let left =
                delay.saturating_sub(self.stopping.get_or_insert_with(Instant::now).elapsed());
            return if pod_status::has_ended(pod) || left.is_zero() && !running {
                Step::Remove
            } else if left.is_zero() {
                // On this report, a DaemonSet's controller creates the next pod.
                Step::Report(Box::new(pod_status::stopped(pod, &runtime)))
            } else {
                Step::Wait(left)
            };
        }
        if pod_status::has_ended(pod) {
            return IDLE;
        }
        let admitted = self.starting.is_some() || pod_status::statuses(pod).next().is_some();
        if machine.mode == Mode::ShuttingDown && !admitted {
            return Step::Report(Box::new(pod_status::rejected(pod)));
        }

        let goal = (machine.boot_id, images().map(String::from).collect());
        self.starting.take_if(|(old, _)| *old != goal);
        let (_, since) = self.starting.get_or_insert_with(|| (goal, Instant::now()));
        let observed = pod.status.clone().unwrap_or_default();
        let settled =
            pod_status::settled(pod, machine.address, &runtime, |image| behaviour(image).outcome);

        let mut delay = slowest(|b| b.start_delay);
        if running {
            // A server that drops the field never sets it, and is not asked again.
            let generation = pod.metadata.generation;
            if observed.observed_generation.is_some_and(|seen| Some(seen) < generation)
                && !images().all(|image| behaviour(image).skips_acknowledgement)
            {
                return Step::Report(Box::new(PodStatus {
                    observed_generation: generation,
                    ..observed
                }));
            }
            delay = if is_patched(pod) {
                delay.saturating_add(slowest(|b| b.stop_delay))
            } else {
                Duration::ZERO
            };
        }
        let left = delay.saturating_sub(since.elapsed());
        if !left.is_zero() && pod_status::statuses(pod).next().is_none() {
            Step::Report(Box::new(pod_status::creating(pod, &runtime)))
        } else if !left.is_zero() {
            Step::Wait(left)
        } else if settled != observed {
            Step::Report(Box::new(settled))
        } else {
            let crash = pod_status::statuses(pod).filter_map(container::next_crash).min();
            crash.map_or(IDLE, |at| Step::Wait(runtime.now.duration_until(at).unsigned_abs()))
        }
    }
}

/// Whether a running container has an image other than the one in the spec.
fn is_patched(pod: &Pod) -> bool {
    pod_status::containers(pod).any(|spec| {
        pod_status::statuses(pod).any(|status| {
            status.name == spec.name
                && container::is_running(status)
                && !container::is_of(status, container::image(spec))
        })
    })
}

/// Ends the pods that have started on a machine, as its graceful shutdown does.
pub(super) async fn shut_down_all(client: &Client, machine: &Machine) -> kube::Result<()> {
    let on_node = ListParams::default().fields(&format!("spec.nodeName={}", machine.spec.name));
    let runtime = Runtime { boot_id: machine.boot_id, now: Timestamp::now() };
    loop {
        let mut overtaken = false;
        for pod in Api::<Pod>::all(client.clone()).list(&on_node).await? {
            if pod_status::has_ended(&pod) || pod_status::statuses(&pod).next().is_none() {
                continue;
            }
            match report(client, &pod, &pod_status::shut_down(&pod, &runtime)).await {
                Err(error) if is_stale(&error) => overtaken = true,
                result => drop(result?),
            }
        }
        if !overtaken {
            return Ok(());
        }
    }
}

/// The resource version makes it safe to write the whole status, with other writers' conditions in
/// it. That costs the API server less than a patch.
async fn report(client: &Client, pod: &Pod, status: &PodStatus) -> kube::Result<Pod> {
    let (metadata, spec) = (pod.metadata.clone(), pod.spec.clone());
    let reported = Pod { metadata, spec, status: Some(status.clone()) };
    let (name, params) = (pod.name_any(), PostParams::default());
    let mut pod = api(client, pod).replace_status(&name, &params, &reported).await?;
    pod.metadata.managed_fields = None;
    Ok(pod)
}

async fn remove(client: &Client, pod: &Pod) -> kube::Result<()> {
    let params = DeleteParams {
        grace_period_seconds: Some(0),
        preconditions: Some(Preconditions { uid: pod.uid(), resource_version: None }),
        ..DeleteParams::default()
    };
    api(client, pod).delete(&pod.name_any(), &params).await.map(drop)
}

fn api(client: &Client, pod: &Pod) -> Api<Pod> {
    Api::namespaced(client.clone(), pod.metadata.namespace.as_deref().unwrap_or_default())
}

/// The versions of one object are comparable, as they are etcd's revisions.
fn version(pod: &Pod) -> Option<u64> {
    pod.metadata.resource_version.as_ref()?.parse().ok()
}

fn is_stale(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.is_conflict() || status.is_not_found())
}

fn retry_after(pod: &Pod, error: &kube::Error) -> Duration {
    if is_stale(error) {
        // The watch will bring the change that overtook us.
        return Duration::MAX;
    }
    tracing::debug!(pod = pod.name_any(), %error, "cannot write the pod");
    RETRY
}
