//! Flow control: how many bytes a lane may have sent to owners without having their results back.
//!
//! A few chunks per owner keep a link of low latency busy. With higher latency the window must also
//! cover what is on the wire, so it adds twice the bytes that come back in one round trip. While
//! the window is what limits the rate, this rule doubles the window. Once the link limits the rate,
//! the window stays as it is.
//!
//! The round trip is the shortest that the network has shown. The time from push to pull includes
//! the queues that the window itself fills, so a window based on that time would grow without end.

use std::time::{Duration, Instant};

const BYTES_MAX: usize = 256 << 20;

/// A lane's limit on bytes in flight. A chunk counts against the limit from when it is sent until
/// its owner returns the result, or says that the chunk must wait for other hosts.
pub(crate) struct Window {
    /// The smallest value that the adaptive `limit` may shrink to. It is `None` if the user has
    /// fixed the limit.
    floor: Option<usize>,
    limit: usize,
    used: usize,
    /// When the current measurement of the link's rate began, and the bytes whose results have come
    /// back since.
    sample: Option<(Instant, usize)>,
}

impl Window {
    pub fn fixed(bytes: usize) -> Self {
        Self { floor: None, limit: bytes, used: 0, sample: None }
    }

    pub fn growing_from(bytes: usize) -> Self {
        Self { floor: Some(bytes), ..Self::fixed(bytes) }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Counts a chunk as in flight if the window has room, and returns whether it had. An empty
    /// window has room for any chunk.
    pub fn take(&mut self, bytes: usize) -> bool {
        let fits = self.used == 0 || self.used + bytes <= self.limit;
        self.used += if fits { bytes } else { 0 };
        fits
    }

    /// Stops counting a chunk as in flight, because its owner has said that the chunk must wait for
    /// other hosts. That wait says nothing about the link, so the current measurement of the link's
    /// rate is discarded.
    pub fn handle_held(&mut self, bytes: usize) {
        self.used -= bytes;
        self.sample = None;
    }

    /// Stops counting a chunk as in flight, because its result has come back.
    pub fn handle_pulled(&mut self, bytes: usize) {
        self.used -= bytes;
        if let Some((_, pulled)) = &mut self.sample {
            *pulled += bytes;
        }
    }

    /// Discards the current measurement of the link's rate. Call this when no chunk waits for room
    /// in the window, since the program then limits the rate, and not the link.
    pub fn handle_idle(&mut self) {
        self.sample = None;
    }

    /// Whether a measurement of the link's rate should begin or end. If so, and a chunk waits for
    /// room in the window, call `handle_full`.
    pub fn is_due(&self) -> bool {
        self.floor.is_some() && self.sample.is_none_or(|(_, pulled)| pulled >= self.limit)
    }

    /// Ends one measurement of the link's rate, adapts the limit on bytes in flight to that rate,
    /// and begins the next measurement.
    pub fn handle_full(&mut self, now: Instant, round_trip: Duration) {
        let Some((since, pulled)) = self.sample.replace((now, 0)) else { return };
        let Some(floor) = self.floor else { return };
        let on_the_wire = pulled as f64 * round_trip.div_duration_f64(now - since).min(1.0);
        let wanted = floor + (2.0 * on_the_wire) as usize;
        // The limit shrinks slowly, since one late rank makes a link look slow.
        self.limit = wanted.max(self.limit - self.limit / 8).min(BYTES_MAX.max(floor));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const CHUNK: usize = 64 << 10;

    /// Simulates sending 5,000 chunks over a link. Returns the fraction of the time for which the
    /// link was busy, over the second half of the simulation.
    fn simulate(window: &mut Window, rate: f64, round_trip: Duration) -> f64 {
        let chunk_time = Duration::from_secs_f64(CHUNK as f64 / rate);
        let start = Instant::now();
        let (mut now, mut free_at, mut halfway) = (start, start, start);
        let mut reply_times = VecDeque::new();
        for pulled in 0..5000 {
            while window.take(CHUNK) {
                free_at = free_at.max(now) + chunk_time;
                reply_times.push_back(free_at + round_trip);
            }
            if window.is_due() {
                window.handle_full(now, round_trip);
            }
            now = reply_times.pop_front().unwrap();
            window.handle_pulled(CHUNK);
            halfway = if pulled < 2500 { now } else { halfway };
        }
        (chunk_time * 2500).div_duration_f64(now - halfway)
    }

    #[test]
    fn a_window_fills_any_link_and_queues_at_most_one_more_round_trip() {
        for (rate, micros) in [(5e7, 50), (5e7, 50_000), (1.25e9, 20_000), (1.25e10, 500)] {
            let (round_trip, floor) = (Duration::from_micros(micros), 4 * CHUNK);
            let mut window = Window::growing_from(floor);
            assert!(simulate(&mut window, rate, round_trip) > 0.99, "{rate} and {micros}");
            let most = floor as f64 + 2.1 * rate * round_trip.as_secs_f64();
            assert!(window.limit() as f64 <= most, "{rate} and {micros}: {}", window.limit());
        }
    }

    #[test]
    fn a_fixed_window_keeps_its_limit() {
        let mut window = Window::fixed(4 * CHUNK);
        assert!(simulate(&mut window, 1.25e9, Duration::from_millis(20)) < 0.02);
        assert_eq!(window.limit(), 4 * CHUNK);
    }
}
