//! A process's membership of a job that survives losses, from its first view to its last.
//!
//! A view is never repaired. Each is a job of its own, with its own coordinator, engine, links and shared
//! memory, and a loss ends it by the usual teardown. The `agent` thread then takes part in the election
//! of the next view, and forms that, whatever the program is doing meanwhile.
//!
//! | file | does |
//! |---|---|
//! | `start` | joins a job, and starts the threads below |
//! | `knocking` | asks a job that is already running to take this process in |
//! | `agent` | runs the elections, and starts each later view |
//! | `forming` | starts one view, and reports how it ends |
//! | `signpost` | keeps the job's first address pointing at its present view |
//! | `calls` | lets the program follow the job from view to view |
//! | `rounds` | runs rounds that commit on all ranks or none |
//! | `admission` | takes joiners in, and waits for them |
//! | `transfer` | gives joiners the job's state |
//! | `stored` | carries the stored values into each view |

mod admission;
mod agent;
mod calls;
mod forming;
mod knocking;
mod rounds;
mod signpost;
mod start;
mod stored;
mod transfer;

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;

pub(crate) use self::admission::Admission;
use self::agent::Event;
pub(super) use self::start::join;
pub(crate) use self::stored::{Holders, SurvivingValue, ValueName, ViewFollower};
pub(crate) use self::transfer::StateTransfer;
use super::view_parts::RuntimeInner;
use crate::config::Config;
use crate::engine::run_interrupt_hook;
use crate::error::{Error, ErrorKind, Result};
use crate::membership::election::has_room;
use crate::membership::ledger::Ledger;
use crate::sys::fork::ForkGuard;
use crate::wire::election::{Contact, NodeId, ViewChange, ViewPlan};
use crate::{lock, log};

/// How long a request to be taken in counts. A process that still waits repeats it sooner.
const KNOCK_LIFETIME: Duration = Duration::from_secs(1);

/// How many changes are kept for a program that has not asked for them.
const UNREAD_CHANGES_MAX: usize = 1024;

/// What all of a process's handles share, whichever view they are for. Dropping it shuts the process's
/// part in the job down.
pub(crate) struct Membership {
    shared: Arc<Shared>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    fork_guard: ForkGuard,
}

/// What the program's threads share with the threads of `agent` and `signpost`.
struct Shared {
    config: Config,
    me: Contact,
    /// Whether this process came to a job that was already running.
    is_joiner: bool,
    events: Sender<Event>,
    state: Mutex<State>,
    /// Signals a change of `State::view` or `State::outcome`.
    changed: Condvar,
}

struct State {
    /// The latest view that has run in this process.
    view: Option<Arc<RuntimeInner>>,
    /// Whether `view` has ended, and another is to come.
    is_changing: bool,
    /// How this process's part in the job has ended, once it has.
    outcome: Option<Result<()>>,
    /// Whether `outcome` is that of the whole job, and not of this process alone.
    has_job_ended: bool,
    ledger: Ledger,
    /// The view in which the last committed round got its result. All ranks agree on it.
    last_round: Option<Arc<ViewPlan>>,
    /// The processes that have asked to be taken in, each with the time when it last did.
    candidates: Vec<(Contact, Instant)>,
    /// A number by which joiners find the call in which this rank last waited for them.
    place_in_program: u64,
    is_leaving: bool,
    /// Whether this process has failed, so that it must not be elected into the next view.
    has_failed: bool,
    changes: Vec<ViewChange>,
}

impl State {
    fn waiting_candidates(&self) -> impl Iterator<Item = &Contact> {
        let fresh = self.candidates.iter().filter(|(_, at)| at.elapsed() < KNOCK_LIFETIME);
        fresh.map(|(candidate, _)| candidate)
    }

    /// Whether a process waits for which `plan` has a place.
    fn has_joiners(&self, plan: &ViewPlan) -> bool {
        self.waiting_candidates().any(|candidate| has_room(plan, &plan.members, candidate))
    }
}

impl Membership {
    pub fn id(&self) -> NodeId {
        self.shared.me.id
    }

    /// The latest view that has run in this process, unless this process's part in the job has ended.
    pub(super) fn latest_view(&self) -> Option<Arc<RuntimeInner>> {
        // In a forked child the lock may be held for ever.
        let state = (!self.fork_guard.is_elsewhere()).then(|| lock(&self.shared.state))?;
        state.view.clone().filter(|_| state.outcome.is_none())
    }

    /// Waits until a view runs whose number is `first` or higher, and returns that.
    pub(super) fn view_from(&self, first: u32) -> Result<Arc<RuntimeInner>> {
        self.fork_guard.check_caller()?;
        let mut state = lock(&self.shared.state);
        loop {
            if let Some(outcome) = &state.outcome {
                return Err(outcome.clone().err().unwrap_or_else(Error::shut_down));
            }
            if let Some(view) = state.view.as_ref().filter(|view| view.number() >= first)
                && !state.is_changing
            {
                return Ok(view.clone());
            }
            let waited = self.shared.changed.wait_timeout(state, Duration::from_millis(100));
            drop(waited.unwrap_or_else(PoisonError::into_inner));
            run_interrupt_hook();
            state = lock(&self.shared.state);
        }
    }

    /// Calls `end` on the running view, and again on each later one for as long as it only ends a view.
    pub(super) fn end_with(&self, mut end: impl FnMut(&RuntimeInner) -> Result<()>) -> Result<()> {
        let mut first = 0;
        let outcome = loop {
            let view = match self.view_from(first) {
                Err(ended) if ended.kind() == ErrorKind::ShutDown => break Ok(()),
                Err(verdict) => break Err(verdict),
                Ok(view) => view,
            };
            match end(&view) {
                Err(error) if error.kind() == ErrorKind::ViewChanged => first = view.number() + 1,
                outcome => break outcome,
            }
        };
        self.stop(outcome.clone());
        outcome
    }

    /// Takes this process out of the job when the program has not called `shutdown`. If `failure` says
    /// what went wrong, or the thread is panicking, the other members see a loss.
    pub(super) fn end_implicitly(&self, failure: Option<String>) {
        if self.fork_guard.check_caller().is_err() {
            return;
        }
        if let Some(what) = failure.or_else(|| std::thread::panicking().then(|| "panicked".into()))
        {
            let mut state = lock(&self.shared.state);
            state.has_failed = true;
            let view = state.view.clone();
            drop(state);
            // The view's coordinator should hear the cause before any member finds this process gone.
            if let Some(view) = &view {
                view.report_own_loss(&what);
            }
            return self
                .stop(Err(Error::new(ErrorKind::PeerLost, format_args!("this rank {what}"))));
        }
        let was_told = lock(&self.shared.state).outcome.is_some();
        if let Err(verdict) = self.end_with(|view| view.communicator.shut_down())
            && !was_told
        {
            log::error!("{}: {verdict}", self.shared.me);
        }
    }

    /// Leaves a job that goes on, and returns once the others have chosen a view without this process.
    pub fn leave(&self) {
        lock(&self.shared.state).is_leaving = true;
        let reason = format!("{} leaves after a signal", self.shared.me);
        // A process that leaves has no use for an error.
        let _ = self.end_with(|view| Err(self.end_view(view, &reason)));
    }

    /// Ends a `view` on purpose, so that its members elect the next. Returns the error of its operations.
    fn end_view(&self, view: &RuntimeInner, reason: &str) -> Error {
        let _ = self.shared.events.send(Event::EndView(view.number(), reason.into()));
        Error::loss(&[], reason).ending_view()
    }

    /// Waits until this process's part in the job has ended, as a server does.
    pub(super) fn wait_for_end(&self) -> Result<()> {
        let waited = self
            .shared
            .changed
            .wait_while(lock(&self.shared.state), |state| state.outcome.is_none());
        let outcome = waited.unwrap_or_else(PoisonError::into_inner).outcome.clone();
        self.stop(Ok(()));
        outcome.unwrap_or(Ok(()))
    }

    /// Ends the threads and the last view. This process's part ends with `outcome`, unless it has ended.
    fn stop(&self, outcome: Result<()>) {
        let _ = self.shared.events.send(Event::Stop(outcome));
        for thread in lock(&self.threads).drain(..) {
            let _ = thread.join();
        }
        let view = lock(&self.shared.state).view.take();
        if let Some(view) = view {
            let _ = view.wait_for_end();
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.end_implicitly(None);
        if self.fork_guard.is_elsewhere() {
            // A forked child does not have these threads.
            std::mem::forget(self.threads.get_mut().map(std::mem::take));
        }
    }
}
