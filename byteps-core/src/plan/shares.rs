//! How many chunks each host owns when the hosts' links are unequal.
//!
//! With `n` worker hosts, a server host that owns the part `x` of the bytes carries `n·x` of them each way,
//! and a worker host `1 + (n−2)·x`. The shares are those with which the busiest link ends soonest.

/// After about this many chunks, the order of the owners repeats.
const PERIOD: f64 = 256.0;

/// The order in which hosts own chunks. The workers' hosts are numbered first, and then the servers'.
#[derive(Clone, Debug)]
pub(super) struct UnequalShares {
    /// How many chunks each host owns in a period.
    pub counts: Vec<u64>,
    /// For each chunk of a period, its host and how many earlier ones that host has.
    order: Vec<(usize, u64)>,
}

impl UnequalShares {
    /// `rates` are those of the hosts' links, each above 0 and at most 1.
    pub fn new(workers: usize, rates: &[f64]) -> Self {
        let shares = best_shares(workers, rates);
        let scale = PERIOD.max(8.0 * rates.len() as f64) / shares.iter().sum::<f64>();
        let counts = Vec::from_iter(shares.iter().map(|share| (share * scale).round() as u64));
        let turns = |(host, &count): (usize, &u64)| (0..count).map(move |turn| (host, turn));
        let mut order = Vec::from_iter(counts.iter().enumerate().flat_map(turns));
        // Each host's chunks are spread evenly over the period.
        let place = |&(host, turn): &(usize, u64)| (turn as f64 + 0.5) / counts[host] as f64;
        order.sort_by(|one, other| place(one).total_cmp(&place(other)));
        Self { counts, order }
    }

    /// Returns the host of the chunk at `position`, and how many earlier chunks that host has.
    pub fn host_and_turn(&self, position: u64) -> (usize, u64) {
        let period = self.order.len() as u64;
        let (host, turn) = self.order[(position % period) as usize];
        (host, position / period * self.counts[host] + turn)
    }
}

/// Returns each host's share. Their sum may be above 1, if a slow worker leaves the others time to spare.
fn best_shares(workers: usize, rates: &[f64]) -> Vec<f64> {
    if workers <= 2 {
        // Each of two workers carries every byte once, whoever owns it.
        return (0..rates.len()).map(|host| f64::from(host < workers)).collect();
    }
    let shares_within = |time: f64| {
        let share = move |(host, rate): (usize, &f64)| match host < workers {
            true => ((time * rate - 1.0) / (workers - 2) as f64).max(0.0),
            false => time * rate / workers as f64,
        };
        rates.iter().enumerate().map(share)
    };
    // No exchange ends before the slowest worker has sent its own bytes, or needs twice that time.
    let mut too_short = 1.0 / rates[..workers].iter().copied().fold(1.0, f64::min).max(1e-9);
    let mut enough = 2.0 * too_short;
    for _ in 0..40 {
        let time = f64::midpoint(too_short, enough);
        if shares_within(time).sum::<f64>() < 1.0 {
            too_short = time;
        } else {
            enough = time;
        }
    }
    shares_within(enough).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How long the busiest link needs, as a multiple of the time to send a tensor at the rate 1.
    fn time_of(workers: usize, rates: &[f64]) -> f64 {
        let (shares, chunks) = (UnequalShares::new(workers, rates), 10_000);
        let mut owned = vec![0; rates.len()];
        for (host, turn) in (0..chunks).map(|position| shares.host_and_turn(position)) {
            assert_eq!(turn, owned[host]);
            owned[host] += 1;
        }
        let time = |host: usize| {
            let (n, x) = (workers as f64, owned[host] as f64 / chunks as f64);
            (if host < workers { 1.0 + (n - 2.0) * x } else { n * x }) / rates[host]
        };
        (0..rates.len()).map(time).fold(0.0, f64::max)
    }

    #[test]
    fn the_busiest_link_ends_as_soon_as_it_can() {
        for (workers, rates, least) in [
            (4, &[1.0, 1.0, 1.0, 1.0, 1.0, 0.1][..], 3.0 / 2.275),
            (4, &[1.0, 1.0, 1.0, 0.1], 10.0),
            (3, &[1.0, 1.0, 1.0, 0.001, 0.001, 0.001], 4.0 / 3.0),
            (2, &[1.0, 1.0, 0.1, 0.1], 1.0),
        ] {
            let time = time_of(workers, rates);
            assert!((0.99..1.07).contains(&(time / least)), "{rates:?} take {time}");
        }
    }
}
