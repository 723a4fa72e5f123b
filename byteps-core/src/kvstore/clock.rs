//! A rank's side of the bound on staleness.

use crate::plan::Action;
use crate::protocol::store::{Clause, Terms, Tick};
use crate::runtime::{Errand, Freight, Order};
use crate::{Op, Result, Runtime};

/// Periods count the meetings of all ranks in their high half, and pauses since in the low one. So
/// ranks that paused unequally often are level again after a meeting.
const MEETING: u64 = 1 << 32;

/// Counts this rank's pushes under one name. A rank that cannot push, because it waits for the
/// others or has ended, says so, and then no one waits for it.
pub(crate) struct Clock {
    bps: Runtime,
    name: String,
    now: Tick,
}

impl Clock {
    pub fn new(bps: &Runtime, name: String, staleness: u64) -> Result<Self> {
        let clock = Self { bps: bps.clone(), name, now: Tick { period: 0, count: 0, staleness } };
        bps.send_when_parting(clock.order(Tick { period: u64::MAX, ..clock.now })).map(|()| clock)
    }

    fn order(&self, tick: Tick) -> Order<'_> {
        let terms = Some(Terms::new(None, Clause::Clock(tick)));
        // It holds up a push, and costs nothing.
        let how = Op::Sum.without_data().priority(i32::MAX);
        Order { name: &self.name, action: Action::Clock, terms, how }
    }

    fn set(&mut self, period: u64, count: u64) -> Result<Errand> {
        self.now = Tick { period, count, ..self.now };
        self.bps.send(self.order(self.now), Freight::NONE)
    }

    /// Announces a push. The errand, and all that follows it under this name, waits for the others.
    pub fn advance(&mut self) -> Result<Errand> {
        self.set(self.now.period, self.now.count + 1)
    }

    /// Starts the count anew, as every other rank will when it comes to this point.
    pub fn pause(&mut self) -> Result<()> {
        self.set(self.now.period + 1, 0).map(drop)
    }

    /// The same before a call that waits for all ranks.
    pub fn meet(&mut self) -> Result<()> {
        self.skip_to(self.now.period / MEETING + 1);
        self.announce()
    }

    /// Goes on to the period after this meeting. Until `announce`, others may wait for this rank.
    pub fn skip_to(&mut self, meeting: u64) {
        (self.now.period, self.now.count) = (meeting * MEETING, 0);
    }

    pub fn announce(&mut self) -> Result<()> {
        self.set(self.now.period, self.now.count).map(drop)
    }
}

impl Drop for Clock {
    fn drop(&mut self) {
        // It fails only once the job has ended, and then no one waits.
        let _ = self.set(u64::MAX, 0);
    }
}
