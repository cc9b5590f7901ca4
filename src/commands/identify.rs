//! Decides which process in one container is which session's command. It reads nothing itself.
//!
//! The runtime does not say, and the order in which processes start proves nothing. So there are two ways:
//!
//! - **A match.** It is the only process that started soon after the session and could be its command,
//!   and no other session could be its owner. A second such process, even a later one, puts that in doubt.
//! - **A tag.** Where no match is clear, a terminal is sent two random window sizes in turn, and its
//!   process is the one whose terminal takes both.
//!
//! Identical commands with no terminal cannot be told apart. But where there are exactly as many candidates as
//! sessions that could own them, they are those sessions' [`Twins`].

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use crate::host::argv;
use crate::host::process::ProcessId;
use crate::model::{Fate, Tag, WindowSize};

/// How long after its request a command may start, and still be matched.
const WINDOW: Duration = Duration::from_secs(30);
/// A process is matched only at this age, when every session that could own the process has been reported.
const MIN_AGE: Duration = Duration::from_millis(300);
/// A match may be acted on this long after the request, once the runtime is starting nothing. Until then
/// it could be an exec probe, with the session's own process still to come.
const SETTLING: Duration = Duration::from_secs(2);
/// A tag can be overwritten by a size of the client's, so one that is not seen is replaced.
const TAG_PATIENCE: Duration = Duration::from_secs(1);
const MAX_LOST_TAGS: u8 = 5;
/// How many candidates one search remembers, and so how many twins there can be.
const MAX_SEEN: usize = 64;

/// One look at the container. All times are since boot.
#[derive(Default)]
pub struct ContainerSnapshot {
    pub now: Duration,
    pub execs: Vec<Exec>,
    /// The runtime is starting another.
    pub starting: bool,
    /// When those processes started whose session leader has gone. Their exec may still be open.
    pub leaderless: Vec<Duration>,
}

/// A process that the runtime has started in the container's pod, other than the container's first.
pub struct Exec {
    pub id: ProcessId,
    /// The process is in the container's mount namespace.
    pub inside: bool,
    pub argv: Vec<String>,
    pub tty: bool,
    /// Read only while a tag is out.
    pub window: Option<WindowSize>,
}

/// Each of the processes is the command of one of the sessions, and nothing shows of which.
pub struct Twins {
    pub sessions: Vec<u64>,
    pub processes: Vec<ProcessId>,
}

#[derive(Default)]
pub struct Searches {
    by_session: BTreeMap<u64, ProcessSearch>,
    /// Live processes whose session is known.
    taken: HashSet<ProcessId>,
}

struct ProcessSearch {
    command: Vec<String>,
    tty: bool,
    requested: Duration,
    /// Other than the match, every process that has been seen and could be this session's.
    seen: Vec<ProcessId>,
    /// Some process that could be this session's was also another's to claim.
    contested: bool,
    /// `seen` lacks a candidate, because there were too many or the search began late.
    incomplete: bool,
    /// The session's own process may be an earlier one that has changed its command line, or has ended.
    may_have_missed: bool,
    session_ended: bool,
    matched: Option<ProcessId>,
    settled: bool,
    window_over: bool,
    tagging: TagProgress,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TagProgress {
    NotNeeded,
    /// A tag has been sent. `bearer` is the process whose terminal took the previous tag.
    Out {
        tag: WindowSize,
        at: Duration,
        bearer: Option<ProcessId>,
        lost: u8,
    },
    Proven(ProcessId),
    /// There is no terminal, the session has ended, or too many tags were lost.
    Impossible,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identification {
    Pending,
    /// A process matches, but is too young for the match to be final.
    Likely,
    Found(ProcessId),
    Failed(Fate),
}

impl Searches {
    pub fn add(&mut self, session: u64, command: Vec<String>, tty: bool, requested: Duration) {
        // A search that begins late had no say in the matches made meanwhile, and one may be its own process.
        let incomplete = self.taken.iter().any(|id| (requested..=requested + WINDOW).contains(&id.started));
        let search = ProcessSearch {
            command,
            tty,
            requested,
            seen: Vec::new(),
            contested: false,
            incomplete,
            may_have_missed: false,
            session_ended: false,
            matched: None,
            settled: false,
            window_over: false,
            tagging: if tty { TagProgress::NotNeeded } else { TagProgress::Impossible },
        };
        self.by_session.insert(session, search);
    }

    pub fn remove(&mut self, session: u64) {
        self.by_session.remove(&session);
    }

    pub fn is_empty(&self) -> bool {
        self.by_session.is_empty()
    }

    /// No further tag can reach this session's terminal.
    pub fn session_ended(&mut self, session: u64) {
        let Some(search) = self.by_session.get_mut(&session) else { return };
        search.session_ended = true;
        if !matches!(search.tagging, TagProgress::Proven(_)) {
            search.tagging = TagProgress::Impossible;
        }
    }

    pub fn has_tag_out(&self) -> bool {
        self.by_session.values().any(ProcessSearch::has_tag_out)
    }

    /// When the youngest session that needs another look was requested.
    pub fn youngest_in_need(&self) -> Option<Duration> {
        let in_need = |search: &&ProcessSearch| search.is_watching() || search.has_tag_out();
        self.by_session.values().filter(in_need).map(|search| search.requested).max()
    }

    pub fn answer(&self, session: u64) -> Identification {
        let Some(search) = self.by_session.get(&session) else {
            return Identification::Failed(Fate::NotFound);
        };
        // The command of a younger twin may be yet to start.
        if search.session_ended && self.rivals(session).is_some_and(|rivals| !self.have_settled(&rivals)) {
            return Identification::Pending;
        }
        search.answer()
    }

    /// Ends the searches of `session` and its twins, if it has any.
    pub fn take_twins(&mut self, session: u64) -> Option<Twins> {
        let twins = self.rivals(session).filter(|it| it.sessions.len() == it.processes.len())?;
        if !self.have_settled(&twins) || twins.sessions.iter().any(|it| self.by_session[it].may_have_missed) {
            return None;
        }
        twins.sessions.iter().for_each(|twin| self.remove(*twin));
        self.taken.extend(&twins.processes);
        Some(twins)
    }

    /// The sessions that share a candidate with an ambiguous one or with each other, and all their candidates.
    fn rivals(&self, session: u64) -> Option<Twins> {
        let ambiguous = Identification::Failed(Fate::Ambiguous);
        self.by_session.get(&session).filter(|search| !search.tty && search.answer() == ambiguous)?;
        let (mut sessions, mut processes) = (Vec::new(), HashSet::new());
        let mut next = Some(session);
        while let Some(rival) = next {
            let search = &self.by_session[&rival];
            sessions.push(rival);
            processes.extend(search.candidates());
            if search.incomplete || sessions.len().max(processes.len()) > MAX_SEEN {
                return None;
            }
            let mut others = self.by_session.iter().filter(|(other, _)| !sessions.contains(other));
            next = others
                .find(|(_, it)| it.candidates().any(|id| processes.contains(&id)))
                .map(|(other, _)| *other);
        }
        Some(Twins { sessions, processes: processes.into_iter().collect() })
    }

    fn have_settled(&self, rivals: &Twins) -> bool {
        rivals.sessions.iter().all(|session| self.by_session[session].settled)
    }

    /// Returns the tags to send, by session.
    pub fn look(&mut self, scene: &ContainerSnapshot, random: fn() -> u32) -> Vec<(u64, Tag)> {
        self.taken.retain(|id| scene.execs.iter().any(|exec| exec.id == *id));
        let tags = self.follow_tags(scene, random);
        for search in self.by_session.values_mut().filter(|search| search.is_watching()) {
            search.watch(scene, &self.taken);
        }
        self.make_matches(scene);
        [tags, self.first_tags(scene, random)].concat()
    }

    fn make_matches(&mut self, scene: &ContainerSnapshot) {
        let mut suitors: BTreeMap<ProcessId, usize> = BTreeMap::new();
        let unmatched = |search: &&mut ProcessSearch| search.is_watching() && search.matched.is_none();
        for search in self.by_session.values_mut().filter(unmatched) {
            search.seen.iter().for_each(|id| *suitors.entry(*id).or_default() += 1);
        }
        let mut matches = Vec::new();
        for search in self.by_session.values_mut().filter(unmatched) {
            search.contested |= search.seen.iter().any(|id| suitors[id] > 1);
            search.matched = search.sole_candidate(scene);
            matches.extend(search.matched);
        }
        for search in self.by_session.values_mut() {
            search.window_over |= scene.now > search.requested + WINDOW;
            search.settled |=
                search.window_over || (scene.now >= search.requested + SETTLING && !scene.starting);
        }
        matches.into_iter().for_each(|id| self.take(id));
    }

    fn take(&mut self, id: ProcessId) {
        self.taken.insert(id);
        self.by_session.values_mut().for_each(|search| search.seen.retain(|other| *other != id));
    }

    fn first_tags(&mut self, scene: &ContainerSnapshot, random: fn() -> u32) -> Vec<(u64, Tag)> {
        let needy = self.by_session.iter().filter(|(_, search)| search.needs_tag(scene.now));
        let sessions: Vec<u64> = needy.map(|(session, _)| *session).collect();
        sessions.into_iter().map(|session| self.send_tag(session, None, 0, scene, random)).collect()
    }

    fn follow_tags(&mut self, scene: &ContainerSnapshot, random: fn() -> u32) -> Vec<(u64, Tag)> {
        let mut tags = Vec::new();
        for session in Vec::from_iter(self.by_session.keys().copied()) {
            let search = &self.by_session[&session];
            let TagProgress::Out { tag, at, bearer, lost } = search.tagging else { continue };
            let bears = |exec: &&Exec| exec.window == Some(tag) && exec.id.started >= search.requested;
            let bearers: Vec<ProcessId> = scene.execs.iter().filter(bears).map(|exec| exec.id).collect();
            // The runtime keeps a tag for a process that it has yet to start.
            let overdue = scene.now >= at + TAG_PATIENCE && (!scene.starting || scene.now >= at + WINDOW);
            tags.push(match bearers[..] {
                [only] if bearer == Some(only) => self.end_tagging(session, TagProgress::Proven(only)),
                [only] if bearer.is_none() => self.send_tag(session, Some(only), lost, scene, random),
                _ if !overdue => continue,
                _ if lost + 1 < MAX_LOST_TAGS => self.send_tag(session, None, lost + 1, scene, random),
                _ => self.end_tagging(session, TagProgress::Impossible),
            });
        }
        tags
    }

    fn send_tag(
        &mut self,
        session: u64,
        bearer: Option<ProcessId>,
        lost: u8,
        scene: &ContainerSnapshot,
        random: fn() -> u32,
    ) -> (u64, Tag) {
        // 14 bits, in sizes that any program can draw.
        let draw = || {
            let bits = random();
            WindowSize { columns: 100 + (bits & 0xff) as u16, rows: 60 + (bits >> 8 & 0x3f) as u16 }
        };
        let in_use = |size: WindowSize| {
            let is_out = |search: &ProcessSearch| matches!(search.tagging, TagProgress::Out { tag, .. } if tag == size);
            self.by_session.values().any(is_out) || scene.execs.iter().any(|exec| exec.window == Some(size))
        };
        let tag = std::iter::repeat_with(draw).take(64).find(|size| !in_use(*size));
        let Some(tag) = tag else { return self.end_tagging(session, TagProgress::Impossible) };
        self.set_tagging(session, TagProgress::Out { tag, at: scene.now, bearer, lost });
        (session, Tag::Set(tag))
    }

    fn end_tagging(&mut self, session: u64, tagging: TagProgress) -> (u64, Tag) {
        if let TagProgress::Proven(id) = tagging {
            self.take(id);
            for search in self.by_session.values_mut().filter(|search| search.matched == Some(id)) {
                (search.matched, search.contested) = (None, true);
            }
        }
        self.set_tagging(session, tagging);
        (session, Tag::Remove)
    }

    fn set_tagging(&mut self, session: u64, tagging: TagProgress) {
        self.by_session.entry(session).and_modify(|search| search.tagging = tagging);
    }
}

impl ProcessSearch {
    fn is_watching(&self) -> bool {
        !self.window_over && !matches!(self.tagging, TagProgress::Proven(_))
    }

    fn has_tag_out(&self) -> bool {
        matches!(self.tagging, TagProgress::Out { .. })
    }

    fn in_window(&self, started: Duration) -> bool {
        (self.requested..=self.requested + WINDOW).contains(&started)
    }

    /// Whether `exec` could be this session's, if it has changed its command line.
    fn could_own(&self, exec: &Exec, taken: &HashSet<ProcessId>) -> bool {
        exec.tty == self.tty && self.in_window(exec.id.started) && !taken.contains(&exec.id)
    }

    fn watch(&mut self, scene: &ContainerSnapshot, taken: &HashSet<ProcessId>) {
        for exec in &scene.execs {
            // Without a terminal there is no tag to fall back on, and any probe would spoil every match.
            let counts = self.tty || (exec.inside && argv::fits(&self.command, &exec.argv));
            if !counts || !self.could_own(exec, taken) || self.seen.contains(&exec.id) {
                continue;
            }
            if self.seen.len() < MAX_SEEN {
                self.seen.push(exec.id);
            } else {
                self.incomplete = true;
            }
        }
        let last = self.candidates().max();
        let unseen = scene.execs.iter().filter(|exec| Some(exec.id) < last && exec.inside);
        self.may_have_missed =
            unseen.filter(|it| self.could_own(it, taken)).any(|it| !self.seen.contains(&it.id))
                || scene.leaderless.iter().any(|started| self.in_window(*started));
    }

    fn candidates(&self) -> impl Iterator<Item = ProcessId> {
        self.seen.iter().copied().chain(self.matched)
    }

    fn is_unclear(&self) -> bool {
        self.contested || self.incomplete
    }

    fn sole_candidate(&self, scene: &ContainerSnapshot) -> Option<ProcessId> {
        let [only] = self.seen[..] else { return None };
        let exec = scene.execs.iter().find(|exec| exec.id == only)?;
        let clear = !self.is_unclear() && !self.may_have_missed && scene.now >= only.started + MIN_AGE;
        (clear && exec.inside && argv::fits(&self.command, &exec.argv)).then_some(only)
    }

    fn needs_tag(&self, now: Duration) -> bool {
        // A process that is about to be matched with another session is no reason to send a tag.
        let patience = if self.matched.is_some() { TAG_PATIENCE } else { MIN_AGE };
        let unclear = self.seen.iter().any(|id| now >= id.started + patience) || self.is_unclear();
        self.tagging == TagProgress::NotNeeded && unclear
    }

    fn answer(&self) -> Identification {
        let in_doubt = self.is_unclear() || !self.seen.is_empty();
        match (self.tagging, self.matched) {
            (TagProgress::Proven(id), _) => Identification::Found(id),
            (TagProgress::Out { .. }, _) => Identification::Pending,
            // No probe has a terminal.
            (_, Some(id)) if !in_doubt && (self.settled || self.tty) => Identification::Found(id),
            (_, Some(_)) if !in_doubt => Identification::Likely,
            _ if !self.settled => Identification::Pending,
            _ if in_doubt => Identification::Failed(Fate::Ambiguous),
            _ => Identification::Failed(Fate::NotFound),
        }
    }
}

#[cfg(test)]
mod tests;
