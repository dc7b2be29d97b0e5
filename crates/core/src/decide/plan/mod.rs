//! One pass over one plan: which node goes next, and how the whole stands.

mod config_maps;
mod hand_over;
mod replace;
mod report;
mod tend;

use jiff::Timestamp;

use super::{NEXT_PASS, Pass, phases::Engine, spread::Spread};
use crate::{
    Reason,
    action::Action,
    census::Calm,
    claim::Claim,
    daemon::Daemon,
    names::NodeName,
    observed::{Health, Node, Pod},
    plan::{Charge, Plan, Slot},
    policy::{OnFailure, RolloutPolicy},
    rollout::{Course, Place},
    status::RolloutStatus,
    upstream::Change,
    write::Write,
};

/// Where a node stands in a plan.
enum Standing {
    Done,
    /// It waits for something that is not the rollout's doing, and does not hold it up.
    Deferred(Reason),
    Pending(Reason),
    /// It failed after its pod was replaced.
    Failing(Reason),
}

/// One node, as a plan sees it.
struct Member<'a> {
    node: &'a Node,
    followed: u32,
    /// Whether that is stored.
    is_recorded: bool,
    /// The phase in which the newest version changed it.
    entered: Option<usize>,
    /// An earlier version changed it and had not finished watching it, and the newest leaves it so.
    is_inherited: bool,
    has_daemons: bool,
    /// Its daemons under the version that it follows, left out if the census knows all to be well.
    daemons: Vec<Daemon<'a>>,
    /// Those whose pod the newest version changes, as they are under that.
    changing: Vec<Daemon<'a>>,
    slot: Option<&'a Slot>,
    claim: Option<&'a Claim>,
    /// The settling claim whose deleted node it replaces.
    stands_in_for: Option<&'a Claim>,
}

struct Run<'p, 'a> {
    pass: &'p mut Pass<'a>,
    plan: &'a Plan,
    policy: &'a RolloutPolicy,
    engine: Engine<'a>,
    status: RolloutStatus,
    /// What keeps every pod from being replaced, if only for a moment.
    unprepared: Option<Reason>,
    /// What the node whose turn it is waits for, for a moment. No other may take that turn.
    turn_held: Option<Reason>,
    /// A node is failing on a hotfix, which is therefore given to no other.
    hotfix_failing: bool,
    /// Such a failure that nobody has been told of, with the time of its try.
    untold: Option<(Timestamp, Reason)>,
    /// The same for any other failure that is not blamed on the rollout.
    unblamed: Option<(Timestamp, Reason)>,
    /// Only nodes that this rollout changed have failed, so that going back is a cure.
    own_failures_only: bool,
    /// Some node will get further with no help.
    in_motion: bool,
    /// Some node is neither done nor deferred.
    unsettled: bool,
}

impl<'a> Pass<'a> {
    pub(super) fn roll_out(&mut self, plan: &'a Plan) {
        let state = self.state;
        let (names, resting) = state.census.split(plan, self.holders.keys().copied());
        let (mut members, mut gone) = (Vec::with_capacity(names.len()), Vec::new());
        for (name, calm) in names {
            match state.nodes.get(name) {
                Some(node) => members.push(self.member(plan, node, calm)),
                None => gone.push(name),
            }
        }
        self.forget_deleted_nodes(plan, gone);
        let reasons = self.prepare_daemon_sets(plan);
        let nodes = resting.done + members.iter().filter(|m| m.has_daemons).count() as u32;
        let mut engine = Engine::new(self, plan.name(), &plan.history());
        resting.entered.into_iter().for_each(|(phase, count)| engine.entered[phase] = count);
        engine.follow_upstream(self, || Change::of_plan(state, plan));
        // A rollback goes at the pace of the version that it goes back to.
        let paced_by = plan.newest.meaning.rollback_to.and_then(|number| plan.version(number));
        let max_unavailable = paced_by.unwrap_or(&plan.newest).spec.rollout.max_unavailable;
        let sets = plan.members.keys().filter_map(|name| self.state.daemon_sets.get(name));
        let status = RolloutStatus {
            version: plan.number(),
            seen: sets.map(|set| (set.name.clone(), (set.uid.clone(), set.generation))).collect(),
            nodes,
            done: resting.done,
            slots: plan.slots.values().filter(|slot| slot.charge == Charge::Budget).count() as u32,
            slot_limit: max_unavailable.of(engine.base(nodes)),
            reasons,
            ..RolloutStatus::default()
        };
        let run = Run {
            unprepared: status.reasons.iter().find(|reason| reason.is_momentary()).cloned(),
            unsettled: !status.reasons.is_empty(),
            turn_held: None,
            hotfix_failing: false,
            untold: None,
            unblamed: None,
            own_failures_only: true,
            in_motion: false,
            policy: &plan.newest.spec.rollout,
            pass: self,
            plan,
            engine,
            status,
        };
        run.run(&members);
    }

    fn member(&self, plan: &'a Plan, node: &'a Node, calm: Option<&Calm>) -> Member<'a> {
        let (state, newest) = (self.state, plan.number());
        let claim = self.holders.get(&node.name).copied();
        let stands_in_for = self.replaced.get(&node.name).copied();
        let (mut daemons, mut changing, mut slot) = (Vec::new(), Vec::new(), None);
        let calm = calm.filter(|_| claim.is_none() && stands_in_for.is_none());
        let place =
            calm.map(|calm| calm.place).or_else(|| Some(plan.follows.get(&node.name)?.place));
        let followed = place.map_or_else(|| plan.version_for_new_nodes(), |place| place.version);
        if let Some(calm) = calm {
            changing
                .extend(calm.changing.iter().flat_map(|it| state.daemon(plan, it, node, newest)));
        } else {
            slot = plan.slots.get(&node.name);
            daemons.extend(state.daemons(plan, node, followed));
            if followed != newest {
                changing.extend(daemons.iter().filter_map(|daemon| daemon.change(slot)));
            }
        }
        let was_watched =
            |phase| plan.version(followed).is_some_and(|it| !it.rollout.has_passed(phase));
        Member {
            is_inherited: followed != newest
                && changing.is_empty()
                && plan.newest.meaning.rollback_to.is_none()
                && place.and_then(|place| place.phase).is_some_and(was_watched),
            node,
            followed,
            is_recorded: place.is_some(),
            entered: place.filter(|_| followed == newest).and_then(|place| place.phase),
            has_daemons: calm.map_or(!daemons.is_empty(), |calm| calm.has_daemons),
            daemons,
            changing,
            slot,
            claim,
            stands_in_for,
        }
    }

    fn forget_deleted_nodes(&mut self, plan: &Plan, recorded: Vec<&NodeName>) {
        let gone = |node: &&NodeName| !self.state.nodes.contains_key(*node);
        let name = || plan.name().clone();
        // A claimed node may register again. It is then as down as it was, and must not fall back
        // to an older version.
        let unclaimed = |node: &&NodeName| !self.holders.contains_key(node);
        // Its replacement may need the slot.
        let is_for_good = |node: &&NodeName| {
            self.holders.get(node).is_none_or(|claim| claim.replacement.is_some())
        };
        for node in plan.slots.keys().filter(gone).filter(is_for_good).cloned() {
            self.out.writes.push(Write::Slot { plan: name(), node, slot: None });
        }
        for node in recorded.into_iter().filter(unclaimed).cloned() {
            self.out.writes.push(Write::Follow { plan: name(), node, place: None });
        }
    }
}

impl<'a> Run<'_, 'a> {
    fn run(mut self, members: &[Member<'a>]) {
        let plan = self.plan;
        self.start(members);
        let mut spread = Spread::new();
        for member in members {
            let name = &member.node.name;
            let aside = member.slot.filter(|slot| slot.charge == Charge::Aside);
            let is_tolerated = !self.engine.entry.rollout.orders.set_aside.contains_key(name);
            if aside.is_some_and(|slot| slot.rollout == plan.number() && is_tolerated) {
                self.engine.tolerance = self.engine.tolerance.saturating_sub(1);
            }
            if member.is_inherited && aside.is_none() {
                self.engine.inherit(member.node);
            }
            if let Some(phase) = member.entered.filter(|_| aside.is_none()) {
                self.engine.entered[phase] += 1;
                if !self.engine.is_finished() {
                    spread.count(self.kind(member), member.node);
                }
                self.pass.soaking.extend(self.engine.entry.is_soaking(phase).then_some(name));
            }
        }
        // Nodes that have been touched come first: they free slots for the others, or stop them.
        let is_touched = |m: &&Member<'_>| m.slot.is_some() || m.entered.is_some();
        let (touched, others): (Vec<_>, Vec<_>) = members.iter().partition(is_touched);
        let (behind, ahead): (Vec<_>, Vec<_>) =
            touched.into_iter().partition(|m| !m.changing.is_empty());
        ahead.into_iter().chain(behind).for_each(|member| _ = self.visit(member));
        // Then those that cost no slot. A canary that was broken before proves little, though.
        let mut sickly = Vec::new();
        for member in others {
            let is_sick = !member.changing.iter().flat_map(Daemon::stale).any(Pod::is_ready);
            if member.changing.is_empty()
                || member.claim.is_some()
                || is_sick && self.engine.is_last()
            {
                self.visit(member);
            } else if is_sick {
                sickly.push(member);
            } else {
                spread.offer(self.kind(member), member.node, member);
            }
        }
        while self.engine.has_room()
            && self.engine.stopped.is_none()
            && self.status.slots < self.status.slot_limit
            && let Some(member) = spread.next()
        {
            if self.visit(member) {
                spread.count(self.kind(member), member.node);
            }
        }
        spread.rest().for_each(|member| _ = self.visit(member));
        if self.engine.candidates && self.status.slots >= self.status.slot_limit {
            self.turn_held.get_or_insert(Reason::NoSlot { limit: self.status.slot_limit });
        }
        sickly.into_iter().for_each(|member| _ = self.visit(member));
        self.conclude(members);
    }

    fn start(&mut self, members: &[Member<'a>]) {
        let plan = self.plan;
        let resolved = plan.newest.meaning.resolution.values().flatten().all(Option::is_some);
        if resolved && self.unprepared.is_none() {
            let changing =
                members.iter().filter(|member| !member.changing.is_empty()).count() as u32;
            let (nodes, config_maps) = (self.status.nodes, self.inherited_config_maps());
            self.engine.start(self.pass, || Course {
                nodes,
                changing,
                config_maps,
                ..Course::default()
            });
        } else if self.engine.stopped == Some(NEXT_PASS)
            && let Some(cause) = self.unprepared.as_ref().or(self.status.reasons.first())
        {
            self.engine.stopped = Some(cause.clone());
        }
    }

    /// What a canary stands for: the nodes that the same rules win.
    fn kind(&self, member: &Member<'_>) -> Vec<Option<usize>> {
        let daemons = &self.plan.newest.spec.daemons;
        daemons.iter().map(|daemon| daemon.winner(&member.node.facts)).collect()
    }

    /// Does what is next for one node, and says whether it entered the present phase.
    fn visit(&mut self, member: &Member<'a>) -> bool {
        let (node, newest) = (member.node, self.plan.number());
        self.keep_pods_coming(&member.daemons);
        let before = self.engine.entered.iter().sum::<u32>();
        let standing = if member.is_recorded {
            self.step(member)
        } else {
            self.follow(node, Place { version: member.followed, ..Place::default() });
            Standing::Pending(NEXT_PASS)
        };
        let is_deferred = matches!(standing, Standing::Deferred(_));
        if member.followed == newest {
            let is_ours = |slot: &Slot| slot.rollout == newest && slot.charge != Charge::Aside;
            self.engine.moving |= member.slot.is_some_and(is_ours) && !is_deferred;
        } else if !is_deferred {
            let has_place = !member.changing.is_empty() && self.engine.has_place_for(node);
            self.engine.candidates |= has_place || self.engine.is_last();
        }
        self.record(member, standing);
        self.engine.entered.iter().sum::<u32>() > before
    }

    /// Deletes gated pods that could run now, and wakes a controller that owes pods. Neither takes
    /// anything down, so neither needs a slot.
    fn keep_pods_coming(&mut self, daemons: &[Daemon<'a>]) {
        for daemon in daemons.iter().filter(|d| self.pass.state.guard.covers(&d.set.name)) {
            let gated = daemon.pods.iter().filter(|pod| pod.health == Health::Gated);
            for pod in gated.filter(|_| daemon.revision().is_ok()) {
                self.pass.act(Action::delete(pod));
            }
            if daemon.is_missing() {
                let set = daemon.set.name.clone();
                self.pass.act(Action::Nudge { created: self.pass.state.pods_created(&set), set });
            }
        }
    }

    fn conclude(mut self, members: &[Member<'a>]) {
        let plan = self.plan;
        let may_undo = self.policy.on_failure == OnFailure::Rollback
            && self.own_failures_only
            && !self.engine.is_finished();
        if let Some(reason) = self.unprepared.clone() {
            self.engine.stopped.get_or_insert(reason);
        }
        let written = self.pass.out.writes.len();
        self.engine.conclude(self.pass, |failure| {
            plan.rollback(&failure.to_string()).ok().filter(|_| may_undo)
        });
        if self.pass.out.writes.len() == written {
            self.tell_of_hotfix();
        }
        // Whether anything else moves is known only in a pass with no writes.
        if self.pass.out.writes.is_empty() {
            self.tell_of_halt();
        }
        let course_is_free = self.pass.out.writes.len() == written;
        self.watch_config_maps(course_is_free);
        self.report(members);
    }

    fn follow(&mut self, node: &Node, place: Place) {
        let (plan, node) = (self.plan.name().clone(), node.name.clone());
        self.pass.out.writes.push(Write::Follow { plan, node, place: Some(place) });
    }

    fn set_slot(&mut self, node: &Node, slot: Option<Slot>) {
        let (plan, node) = (self.plan.name().clone(), node.name.clone());
        self.pass.out.writes.push(Write::Slot { plan, node, slot });
    }
}
