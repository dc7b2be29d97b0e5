//! Noticing when a ConfigMap changes under a pinned revision, which does not capture it.

use std::collections::{BTreeMap, BTreeSet};

use super::Run;
use crate::{
    Reason,
    action::Action,
    names::{DaemonSetRef, RevisionId},
    revision::{Revision, RevisionRef},
    rollout::{Content, Course},
    template,
};

impl<'a> Run<'_, 'a> {
    /// What the version before knew, unless someone has changed the plan, and so accepted it as it is.
    pub(super) fn inherited_config_maps(&self) -> BTreeMap<String, Content> {
        let same_spec =
            self.plan.earlier.values().rev().take_while(|v| v.spec == self.plan.newest.spec);
        let mut courses = same_spec.filter_map(|version| version.rollout.course.as_ref());
        courses.next().map_or_default(|course| course.config_maps.clone())
    }

    /// The revisions in use, each with whether it is pinned. A template that is in use only as
    /// `latest` is not, and comes last.
    fn in_use(&self, set: &DaemonSetRef) -> Vec<(&'a Revision, bool)> {
        let (state, plan) = (self.pass.state, self.plan);
        let latest = state.daemon_sets.get(set).and_then(|set| state.latest(set)).map(|r| &r.id);
        let rules = plan.newest.spec.rules(set).map_or(&[][..], |daemon| &daemon.rules);
        let named: BTreeSet<&RevisionId> = (rules.iter().zip(plan.newest.revisions(set)))
            .filter_map(|(rule, id)| id.as_ref().filter(|_| rule.revision != RevisionRef::Latest))
            .chain(plan.hotfixes.iter().map(|hotfix| &hotfix.revision))
            .collect();
        let in_use = plan.revisions_in_use(set).into_iter().flatten();
        // After a start the template has yet to be read, and any of them may be it.
        let is_pinned = |id| named.contains(id) || latest.is_some_and(|latest| latest != id);
        let with_flag = |id| Some((state.catalog(set).get(id)?, is_pinned(id)));
        let mut found: Vec<_> = in_use.filter_map(with_flag).collect();
        found.sort_by_key(|(_, is_pinned)| !is_pinned);
        found
    }

    /// Watches the ConfigMaps of the revisions in use, and records what becomes of them if
    /// `may_write`. Those of `latest` are recorded too, since Helm edits them before the template.
    pub(super) fn watch_config_maps(&mut self, may_write: bool) {
        let known = self.engine.course.config_maps.clone();
        let (mut contents, mut news) = (BTreeMap::new(), Vec::new());
        for set in
            self.plan.members.keys().filter(|set| self.pass.state.daemon_sets.contains_key(*set))
        {
            for (revision, is_pinned) in self.in_use(set) {
                for (name, need) in template::config_maps(&revision.template.json) {
                    let config_map = format!("{}/{name}", set.namespace());
                    self.pass.act(Action::WatchConfigMap {
                        namespace: set.namespace().into(),
                        name: name.into(),
                    });
                    let before = known.get(&config_map);
                    let seen = self.pass.state.config_maps.get(&config_map).cloned();
                    let Some(present) = seen.or_else(|| Some(before?.present.clone())) else {
                        continue;
                    };
                    let of_latest = before.and_then(|before| before.of_latest.clone());
                    let pinned =
                        before.and_then(|before| before.pinned.clone()).or(present.clone());
                    let mut content = Content { pinned, present, of_latest };
                    if !is_pinned {
                        if content.of_latest.replace(revision.id.clone()).as_ref()
                            != Some(&revision.id)
                        {
                            content.pinned = content.present.clone();
                        }
                        contents.entry(config_map).or_insert(content);
                        continue;
                    }
                    let (name, revision) = (config_map.clone(), revision.name().into());
                    let warning = match &content.present {
                        None if need.is_required => {
                            Some(Reason::ConfigMapMissing { config_map, revision })
                        }
                        present if *present != content.pinned => {
                            Some(Reason::ConfigMapChanged { config_map, revision })
                        }
                        _ => None,
                    };
                    news.extend(
                        warning
                            .iter()
                            .filter(|_| before != Some(&content))
                            .map(ToString::to_string),
                    );
                    self.status.warnings.extend(warning);
                    contents.insert(name, content);
                }
            }
        }
        let has_started = self.engine.entry.rollout.course.is_some();
        if may_write && has_started && self.unprepared.is_none() && contents != known {
            let (action, message) = match news.is_empty() {
                true => (
                    "ConfigMapsRecorded",
                    format!("its revisions use {} ConfigMaps", contents.len()),
                ),
                false => ("ConfigMapChanged", news.join("; ")),
            };
            let course = Course { config_maps: contents, ..self.engine.course.clone() };
            self.engine.write(self.pass, course, action, message);
        }
    }
}
