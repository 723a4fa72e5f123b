//! A rank's side of the bound on staleness.
//!
//! A rank that cannot push, because it waits for the others or has ended, says so, and then no one
//! waits for it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::{PendingRequest, RequestBuffers, StoreRequest};
use crate::plan::Action;
use crate::store::{Tick, UpdateConfig, UpdateKind};
use crate::{Op, Result, Runtime, lock};

/// Periods count the meetings of all ranks in their high half, and pauses since in the low one. So
/// ranks that paused unequally often are level again after a meeting.
const MEETING: u64 = 1 << 32;

/// The clocks of one store's keys and trainers. A rank that waits in a meeting for any of them
/// cannot push to the others either.
#[derive(Clone)]
pub(crate) struct Clocks(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    staleness: u64,
    meetings: u64,
    /// Whether any has advanced since the last meeting.
    has_run: bool,
    hands: BTreeMap<u64, Hand>,
    added: u64,
}

struct Hand {
    bps: Runtime,
    name: String,
    now: Tick,
}

impl Hand {
    fn order(&self, tick: Tick) -> StoreRequest<'_> {
        let update_config = Some(UpdateConfig::new(None, UpdateKind::Clock(tick)));
        // It holds up a push, and costs nothing.
        let how = Op::Sum.without_data().priority(i32::MAX);
        StoreRequest { name: &self.name, action: Action::Clock, update_config, how, overflow: None }
    }

    fn announce(&self) -> Result<PendingRequest> {
        self.bps.send(self.order(self.now), RequestBuffers::NONE)
    }
}

impl Clocks {
    pub fn new(staleness: u64) -> Self {
        Self(Arc::new(Table { staleness, ..Table::default() }.into()))
    }

    /// A clock for this rank's pushes under `name`.
    pub fn add(&self, bps: &Runtime, name: String) -> Result<Clock> {
        let table = &mut *lock(&self.0);
        let now = Tick { period: table.meetings * MEETING, count: 0, staleness: table.staleness };
        let hand = Hand { bps: bps.clone(), name, now };
        bps.send_when_parting(hand.order(Tick { period: u64::MAX, ..now }))?;
        table.added += 1;
        table.hands.insert(table.added, hand);
        Ok(Clock { clocks: self.clone(), id: table.added })
    }

    /// Starts all counts anew, before a call that waits for all ranks.
    pub fn meet(&self) -> Result<()> {
        self.meet_quietly();
        self.announce()
    }

    /// The same, but until `announce` others may wait for this rank. Returns whether it has pushed
    /// since the last meeting.
    pub fn meet_quietly(&self) -> bool {
        let table = &mut *lock(&self.0);
        table.meetings += 1;
        for Hand { now, .. } in table.hands.values_mut() {
            (now.period, now.count) = (table.meetings * MEETING, 0);
        }
        std::mem::take(&mut table.has_run)
    }

    pub fn announce(&self) -> Result<()> {
        lock(&self.0).hands.values().try_for_each(|hand| hand.announce().map(drop))
    }
}

pub(crate) struct Clock {
    clocks: Clocks,
    id: u64,
}

impl Clock {
    fn set(&self, change: impl FnOnce(&mut Tick)) -> Result<PendingRequest> {
        let table = &mut *lock(&self.clocks.0);
        let hand = table.hands.get_mut(&self.id).expect("a clock has its hand until it is dropped");
        change(&mut hand.now);
        table.has_run |= hand.now.count > 0;
        hand.announce()
    }

    /// Announces a push. The errand, and all that follows it under this name, waits for the others.
    pub fn advance(&self) -> Result<PendingRequest> {
        self.set(|now| now.count += 1)
    }

    /// Starts the count anew, as every other rank will when it comes to this point.
    pub fn pause(&self) -> Result<()> {
        self.set(|now| (now.period, now.count) = (now.period + 1, 0)).map(drop)
    }

    /// [`Clocks::meet`] for the store that it belongs to.
    pub fn meet(&self) -> Result<()> {
        self.clocks.meet()
    }
}

impl Drop for Clock {
    fn drop(&mut self) {
        // It fails only once the job has ended, and then no one waits.
        let _ = self.set(|now| (now.period, now.count) = (u64::MAX, 0));
        // The hand may hold the last handle to the job, whose end must not wait under the lock.
        let hand = lock(&self.clocks.0).hands.remove(&self.id);
        drop(hand);
    }
}
