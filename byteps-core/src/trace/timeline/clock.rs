//! Converts times from this machine's clock to the coordinator's.
//!
//! The *offset* is the coordinator's clock minus ours. The coordinator reads its clock after we ask
//! and before its answer arrives, so each round trip gives a lower and an upper bound on the
//! offset. The estimate is the middle of the range that all round trips allow, so the quickest
//! request and the quickest answer decide it. Clocks drift, so bounds loosen with age, and between
//! two estimates the offset is interpolated.

use std::time::SystemTime;

use rustix::time::{ClockId, clock_gettime};

use crate::wire::control::ClockReading;

pub(super) type Nanoseconds = i64;

/// Two clocks are taken to drift apart by at most one part in this many: 100 ppm.
const DRIFT_PARTS: i64 = 10_000;

/// Reads the monotonic clock. Unlike an `Instant`, the result can be sent to another process.
pub(crate) fn now() -> Nanoseconds {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

/// The coordinator's start, which is time zero of its job's timelines (profiling traces).
pub(crate) struct TimeZero {
    at: Nanoseconds,
    job: u64,
}

impl TimeZero {
    pub fn now() -> Self {
        Self {
            at: now(),
            job: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
        }
    }

    /// Reads the coordinator's clock, to answer a rank's request for the time. `asked_at` is when
    /// the rank asked, on the rank's own clock.
    pub fn read(&self, asked_at: Nanoseconds) -> ClockReading {
        ClockReading { asked_at, read_at: now(), origin: self.at, job: self.job }
    }
}

/// Bounds on the offset, which is the coordinator's clock minus ours, at our time `at`. The
/// arithmetic saturates, since it uses numbers that a peer has sent.
#[derive(Clone, Copy)]
struct OffsetBounds {
    at: Nanoseconds,
    low: Nanoseconds,
    high: Nanoseconds,
}

impl OffsetBounds {
    fn of(reading: &ClockReading, answered_at: Nanoseconds) -> Self {
        let less = |ours| reading.read_at.saturating_sub(ours);
        Self { at: answered_at, low: less(answered_at), high: less(reading.asked_at) }
    }

    fn moved_to(self, at: Nanoseconds) -> Self {
        let drift = (at - self.at).abs() / DRIFT_PARTS;
        Self { at, low: self.low.saturating_sub(drift), high: self.high.saturating_add(drift) }
    }

    /// The best guess of the coordinator's clock minus ours. It is zero if the bounds allow that,
    /// so that times are exact for ranks on the coordinator's machine.
    fn offset(self) -> Nanoseconds {
        if self.low <= 0 && 0 <= self.high { 0 } else { self.low.midpoint(self.high) }
    }

    fn error(self) -> Nanoseconds {
        self.high.saturating_sub(self.offset()).max(self.offset().saturating_sub(self.low))
    }
}

/// An estimate of the coordinator's clock. Give it readings with `handle_reading`, `advance` it to
/// the latest time that is to be converted, and then `convert` the times.
pub(super) struct ClockEstimate {
    origin: Nanoseconds,
    latest: OffsetBounds,
    /// Bounds on the coordinator's clock minus ours, at the start and at the end of the interval
    /// that `convert` covers.
    from: OffsetBounds,
    to: OffsetBounds,
}

impl ClockEstimate {
    pub fn new(reading: &ClockReading, answered_at: Nanoseconds) -> Self {
        let latest = OffsetBounds::of(reading, answered_at);
        Self { origin: reading.origin, latest, from: latest, to: latest }
    }

    pub fn handle_reading(&mut self, reading: &ClockReading, answered_at: Nanoseconds) {
        let (old, new) =
            (self.latest.moved_to(answered_at), OffsetBounds::of(reading, answered_at));
        let both = OffsetBounds { low: old.low.max(new.low), high: old.high.min(new.high), ..new };
        // Narrow the bounds on the clocks' difference. If the old and the new bounds contradict
        // each other, a clock has stood still, as in a suspended machine, so keep only the new
        // bounds.
        self.latest = if both.low <= both.high { both } else { new };
    }

    /// Moves on the interval of our clock's times that `convert` accepts. The new interval ends at
    /// `until`, and begins where the last interval ended, so that converted times never jump.
    pub fn advance(&mut self, until: Nanoseconds) {
        self.from = std::mem::replace(&mut self.to, self.latest.moved_to(until));
    }

    /// Converts a time on our clock to the time since the coordinator's start. `ours` must lie in
    /// the interval that the last `advance` has set.
    pub fn convert(&self, ours: Nanoseconds) -> Nanoseconds {
        let (first, last) = (self.from.offset(), self.to.offset());
        let passed = (ours - self.from.at) as f64 / (self.to.at - self.from.at).max(1) as f64;
        let drift = (last.saturating_sub(first) as f64 * passed) as Nanoseconds;
        // Saturate and clamp, so that an absurd time from the coordinator cannot overflow later
        // arithmetic.
        let theirs = ours.saturating_add(first).saturating_add(drift);
        theirs.saturating_sub(self.origin).clamp(0, Nanoseconds::MAX / 2)
    }

    /// The most by which a time that was converted to the coordinator's clock can be wrong, within
    /// the interval that the last `advance` has set.
    pub fn error(&self) -> Nanoseconds {
        self.from.error().max(self.to.error())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICROSECOND: i64 = 1000;
    const SECOND: i64 = 1_000_000_000;
    const HOUR: i64 = 3600 * SECOND;

    /// The coordinator's clock, as a function of ours.
    type Theirs = fn(i64) -> i64;

    /// A round trip that begins at `at`, and takes `out` microseconds to the coordinator and `back`
    /// to return.
    fn trip(theirs: Theirs, at: i64, (out, back): (i64, i64)) -> (ClockReading, i64) {
        let read_at = theirs(at + out * MICROSECOND);
        (ClockReading { asked_at: at, read_at, origin: 0, job: 0 }, at + (out + back) * MICROSECOND)
    }

    fn compare(clock: &mut ClockEstimate, theirs: Theirs, at: i64, delays: &[(i64, i64)]) {
        delays.iter().fold(at, |at, &delay| {
            let (reading, answered_at) = trip(theirs, at, delay);
            clock.handle_reading(&reading, answered_at);
            answered_at
        });
        clock.advance(at);
    }

    fn started(theirs: Theirs, delays: &[(i64, i64)]) -> ClockEstimate {
        let (reading, answered_at) = trip(theirs, HOUR, (5000, 5000));
        let mut clock = ClockEstimate::new(&reading, answered_at);
        compare(&mut clock, theirs, answered_at, delays);
        clock
    }

    #[track_caller]
    fn assert_within(clock: &ClockEstimate, theirs: Theirs, at: i64, microseconds: i64) {
        let wrong = (clock.convert(at) - theirs(at)).abs();
        assert!(wrong <= microseconds * MICROSECOND && wrong <= clock.error(), "{wrong} ns off");
    }

    #[test]
    fn the_quickest_way_out_and_back_decide() {
        let clocks: [Theirs; 2] = [|ours| ours + 400 * HOUR, |ours| ours - HOUR / 2];
        for theirs in clocks {
            let mut clock = started(theirs, &[(900, 3000), (50, 2000), (4000, 50), (700, 90)]);
            clock.advance(HOUR + SECOND / 10);
            assert_within(&clock, theirs, HOUR + SECOND / 20, 1);
        }
    }

    #[test]
    fn a_shared_clock_is_exact_however_lopsided_the_round_trips() {
        let mut clock = started(|ours| ours, &[(10, 900)]);
        compare(&mut clock, |ours| ours, 2 * HOUR, &[(7000, 20)]);
        assert_within(&clock, |ours| ours, HOUR + SECOND, 0);
    }

    #[test]
    fn drift_is_followed_for_a_day() {
        let clocks: [Theirs; 2] = [|t| 9 * HOUR + t + t / 12_500, |t| 9 * HOUR + t - t / 12_500];
        for theirs in clocks {
            let mut clock = started(theirs, &[(50, 50)]);
            compare(&mut clock, theirs, 25 * HOUR, &[(60, 40)]);
            for at in [2 * HOUR, 13 * HOUR, 25 * HOUR - SECOND] {
                assert_within(&clock, theirs, at, 11);
            }
        }
    }

    #[test]
    fn a_congested_link_does_not_undo_a_recent_good_estimate() {
        let theirs: Theirs = |ours| ours + HOUR;
        let mut clock = started(theirs, &[(50, 50)]);
        compare(&mut clock, theirs, HOUR + SECOND / 5, &[(20_000, 1000); 8]);
        assert_within(&clock, theirs, HOUR + SECOND / 5, 1);
    }

    #[test]
    fn a_clock_that_stood_still_is_found_again() {
        let mut clock = started(|ours| ours + HOUR, &[(50, 50)]);
        let theirs: Theirs = |ours| ours + 2 * HOUR;
        compare(&mut clock, theirs, HOUR + SECOND, &[(50, 50)]);
        assert_within(&clock, theirs, HOUR + SECOND, 1);
    }

    #[test]
    fn senseless_readings_give_times_that_can_be_added_to() {
        let mut clock = started(|_| i64::MIN, &[(1, 1)]);
        compare(&mut clock, |_| i64::MAX, 2 * HOUR, &[(1, 1)]);
        for at in [HOUR, 2 * HOUR] {
            assert!((0..=i64::MAX / 2).contains(&clock.convert(at)) && clock.error() >= 0);
        }
    }
}
