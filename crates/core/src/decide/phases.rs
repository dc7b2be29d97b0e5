//! The phase engine, which plans and node upgrades share. It knows which phase is open and who may
//! enter; what entering means is its caller's business.

use super::{NEXT_PASS, Pass};
use crate::{
    Reason,
    names::PlanName,
    observed::Node,
    policy::{CONSENT_PHASE, Phase},
    rollout::{Course, Entry, Failure, History, Step},
    status::RolloutState,
    window::closed_until,
    write::Write,
};

pub(super) struct Engine<'a> {
    pub name: &'a PlanName,
    pub entry: Entry<'a>,
    /// As committed. Before the start it is a stand-in, and `stopped` keeps it from mattering.
    pub course: Course,
    /// What keeps every node where it is, also one that needs no phase.
    pub stopped: Option<Reason>,
    /// What keeps nodes from entering the present phase.
    pub closed: Option<Reason>,
    /// What keeps them from being changed just now.
    outside_window: Option<Reason>,
    /// How many have entered each phase, without those that were set aside.
    pub entered: Vec<u32>,
    admitted: bool,
    /// The present phase selects a node whose soak was cut short by this version.
    owes_soak: bool,
    /// How many more failed nodes may be set aside.
    pub tolerance: u32,
    /// A node could still enter the present phase.
    pub candidates: bool,
    /// A node that has entered is not yet healthy.
    pub moving: bool,
    /// The first failure that is blamed on the rollout.
    pub failure: Option<Reason>,
    /// What holds the whole rollout up.
    pub reasons: Vec<Reason>,
}

impl<'a> Engine<'a> {
    pub fn new(pass: &mut Pass<'a>, name: &'a PlanName, history: &History<'a>) -> Self {
        let (entry, rollout) = (history.newest, history.newest.rollout);
        let course = rollout.course.clone().unwrap_or_default();
        let phases = entry.phases();
        let lacks = |phase: &str, needed: u32| {
            let (given, rollout) = (rollout.orders.approvals_of(phase), rollout.number);
            (given < needed).then(|| Reason::NeedsApproval {
                plan: name.clone(),
                phase: phase.into(),
                given,
                needed,
                rollout,
            })
        };
        let phase = &phases[course.phase];
        let closed = (course.step == Step::Closed).then(|| {
            let consent = lacks(CONSENT_PHASE, history.consent_needed());
            consent.or_else(|| lacks(&phase.name, phase.approvals)).unwrap_or(NEXT_PASS)
        });
        let stopped = (pass.state.stored.frozen())
            .or_else(|| history.paused_by.map(|by| Reason::Paused { by: by.into() }))
            .or_else(|| rollout.failure().map(|_| Reason::Halted))
            .or_else(|| rollout.course.is_none().then_some(NEXT_PASS));
        let opens = closed_until(&entry.policy.windows, pass.now).filter(|_| !entry.is_rollback);
        let outside_window = opens.map(|opens| {
            pass.reached(opens);
            Reason::OutsideWindow { of: name.to_string(), opens }
        });
        Self {
            name,
            entry,
            tolerance: entry.policy.tolerated_failures.of(course.changing),
            course,
            stopped,
            closed,
            outside_window,
            entered: vec![0; phases.len()],
            admitted: false,
            owes_soak: false,
            candidates: false,
            moving: false,
            failure: None,
            reasons: rollout.failure().cloned().into_iter().collect(),
        }
    }

    fn phase(&self) -> &'a Phase {
        &self.entry.phases()[self.course.phase]
    }

    pub fn is_last(&self) -> bool {
        self.course.phase + 1 == self.entered.len()
    }

    pub fn is_finished(&self) -> bool {
        self.entry.rollout.finished_at.is_some()
    }

    /// The number of nodes that percentages are of: fixed while the rollout runs.
    pub fn base(&self, nodes_now: u32) -> u32 {
        let is_running = self.entry.rollout.course.is_some() && !self.is_finished();
        if is_running { self.course.nodes } else { nodes_now }.max(1)
    }

    /// Fixes the rollout's size, once its subject knows that.
    pub fn start(&self, pass: &mut Pass<'a>, course: impl FnOnce() -> Course) {
        if self.entry.rollout.course.is_none() {
            let course = course();
            let message = format!("it changes {} of {} nodes", course.changing, course.nodes);
            self.write(pass, course, "RolloutStarted", message);
        }
    }

    pub fn write(
        &self,
        pass: &mut Pass<'a>,
        course: Course,
        action: &'static str,
        message: String,
    ) {
        let (plan, number) = (self.name.clone(), self.entry.rollout.number);
        pass.out.writes.push(Write::Course {
            plan,
            number,
            course: course.into(),
            action,
            message,
        });
    }

    fn later(&self) -> Reason {
        Reason::LaterPhase { plan: self.name.clone(), phase: self.phase().name.clone() }
    }

    pub fn has_room(&self) -> bool {
        let limit = self.phase().up_to.filter(|_| !self.is_last());
        limit.is_none_or(|limit| self.entered.iter().sum::<u32>() < limit.of(self.course.changing))
    }

    /// Whether the present phase is meant for `node`, open or not.
    pub fn has_place_for(&self, node: &Node) -> bool {
        self.has_room() && self.phase().selector.matches(&node.facts)
    }

    fn check_open(&self) -> Result<(), Reason> {
        self.stopped.as_ref().or(self.closed.as_ref()).cloned().map_or(Ok(()), Err)
    }

    /// Whether any node may be changed now, phases apart.
    pub fn check_window(&self) -> Result<(), Reason> {
        self.outside_window.clone().map_or(Ok(()), Err)
    }

    /// Whether a node that does not change may take the new version: only with all the rest.
    pub fn admits_unchanged(&self) -> Result<(), Reason> {
        self.check_open()?;
        if self.is_last() { Ok(()) } else { Err(self.later()) }
    }

    /// Whether `node` may be changed. One that is `down` already goes first, into any open phase.
    pub fn admits(&self, node: &Node, down: bool) -> Result<(), Reason> {
        self.check_open()?;
        match (down, self.has_place_for(node)) {
            (true, _) => Ok(()),
            (false, true) => self.check_window(),
            (false, false) => Err(self.later()),
        }
    }

    /// Counts a node that enters, and returns the position of its phase.
    pub fn admit(&mut self) -> usize {
        self.admitted = true;
        self.entered[self.course.phase] += 1;
        self.course.phase
    }

    /// Notes a node that an earlier version changed and had not finished watching.
    pub fn inherit(&mut self, node: &Node) {
        self.owes_soak |= self.course.changing > 0 && self.phase().selector.matches(&node.facts);
    }

    /// Notes a failure that is the rollout's, which stops it from this moment.
    pub fn blame(&mut self, failure: &Reason) {
        self.failure.get_or_insert_with(|| failure.clone());
        self.stopped.get_or_insert(Reason::Halted);
    }

    /// Moves the rollout on by at most one step. A failure is answered with `rollback`, if given.
    pub fn conclude(
        &mut self,
        pass: &mut Pass<'a>,
        rollback: impl FnOnce(&Reason) -> Option<Write>,
    ) {
        let rollout = self.entry.rollout;
        if rollout.course.is_none() {
            return;
        }
        if self.stopped.is_none() && !self.is_finished() {
            self.step(pass);
        }
        if let Some(reason) = self.failure.take() {
            let mut course = self.course.clone();
            // The soak of a node that has failed proves nothing, so it starts again once all are well.
            let is_of_node = !matches!(reason, Reason::CheckFailed { .. });
            if matches!(course.step, Step::Soaking(_)) && is_of_node && !self.is_finished() {
                course.step = Step::Open(pass.now);
            }
            if rollout.failure().is_none() {
                let (message, undo) = (reason.to_string(), rollback(&reason));
                course.failure = Some(Failure { reason, resumes: rollout.orders.resumes });
                self.write(pass, course, "RolloutFailed", message);
                pass.out.writes.extend(undo);
            } else if course.step != self.course.step {
                self.write(
                    pass,
                    course,
                    "PhaseOpened",
                    format!("phase {}, again", self.phase().name),
                );
            }
        }
        let window = self.outside_window.clone().filter(|_| self.candidates);
        let holds = [self.stopped.clone(), self.closed.clone(), window];
        self.reasons.extend(holds.into_iter().flatten().filter(|reason| *reason != NEXT_PASS));
    }

    fn step(&mut self, pass: &mut Pass<'a>) {
        let (phase, now, course) = (self.phase(), pass.now, &self.course);
        let name = &phase.name;
        let is_complete = !self.candidates && !self.moving && !self.admitted;
        let next = |step| Course { step, ..course.clone() };
        match course.step {
            Step::Closed if self.closed == Some(NEXT_PASS) => {
                self.write(pass, next(Step::Open(now)), "PhaseOpened", format!("phase {name}"));
            }
            Step::Open(since) if is_complete => {
                let course = Course {
                    worked: course.worked + now.duration_since(since),
                    ..next(Step::Soaking(now))
                };
                self.write(
                    pass,
                    course,
                    "PhaseUpdated",
                    format!("the nodes of phase {name} are healthy"),
                );
            }
            Step::Closed => self.ask_for_approval(pass),
            Step::Open(_) => {}
            // A node came back, or took the place of one that has gone. It gets the whole soak.
            Step::Soaking(_) if self.admitted => {
                self.write(
                    pass,
                    next(Step::Open(now)),
                    "PhaseOpened",
                    format!("phase {name}, again"),
                );
            }
            Step::Soaking(since) => {
                let has_nodes = self.entered[course.phase] > 0 || self.owes_soak;
                let until = if has_nodes { since + phase.soak } else { since };
                let (passed, following) =
                    (course.phase, Course { phase: course.phase + 1, ..next(Step::Closed) });
                let soaked = pass.reached(until);
                if !soaked {
                    self.reasons.push(Reason::Soaking { phase: name.clone(), until });
                }
                let mut waits = pass.run_checks(self.name, self.entry, passed, since, soaked);
                if let Some(failure) =
                    waits.iter().find(|r| matches!(r, Reason::CheckFailed { .. }))
                {
                    self.blame(failure);
                } else if !(soaked && is_complete && waits.is_empty()) {
                    self.reasons.append(&mut waits);
                } else if self.is_last() {
                    let (plan, number) = (self.name.clone(), self.entry.rollout.number);
                    pass.out.writes.push(Write::Finish { plan, number });
                } else {
                    self.write(pass, following, "PhaseFinished", format!("phase {name}"));
                }
            }
        }
    }

    /// Records, once for each phase, that it waits for people, so that they are told.
    fn ask_for_approval(&self, pass: &mut Pass<'a>) {
        if let Some(reason @ Reason::NeedsApproval { plan, phase, rollout, .. }) = &self.closed
            && self.course.asked.as_ref() != Some(phase)
        {
            let course = Course { asked: Some(phase.clone()), ..self.course.clone() };
            let command = format!("lockstep approve {plan} --phase {phase} --rollout {rollout}");
            self.write(pass, course, "ApprovalNeeded", format!("{reason}; `{command}` gives one"));
        }
    }

    /// How the rollout stands by its own record, whatever its nodes are doing.
    pub fn state(&self, paused: bool) -> RolloutState {
        match &self.closed {
            _ if self.entry.rollout.failure().is_some() => RolloutState::Failed,
            _ if self.is_finished() => RolloutState::Finished,
            _ if paused => RolloutState::Paused,
            Some(Reason::NeedsApproval { .. }) => RolloutState::NeedsApproval,
            _ if self.entry.is_rollback => RolloutState::RollingBack,
            _ => RolloutState::Progressing,
        }
    }
}
