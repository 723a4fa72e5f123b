//! Fuzzes the signals that a host's leader receives from its ranks.

use super::forger;
use super::input::FuzzInput;
use crate::collective::host_log::{HostLog, Signal};

pub(super) fn signals(input: &mut FuzzInput) {
    let ranks = 1 + input.below(3);
    let mut log = HostLog::new(ranks, ranks + input.below(2), input.pick(&[64, 1 << 16]), 1 << 16);
    while !input.is_empty() {
        let mut words = bytemuck::cast(input.array::<56>());
        if input.one_in(2) {
            let layout = forger::layout(input);
            let signature = forger::signature(input, layout);
            words =
                Signal::Ready { declared: 0, signature, priority: 0, device_info: None }.encode();
            input.damage(bytemuck::bytes_of_mut(&mut words));
        }
        let Some(signal) = Signal::decode(words) else { continue };
        for rank in 0..=input.below(ranks) {
            if log.handle_signal(rank, signal.clone()).is_err() {
                return;
            }
        }
        for entry in std::iter::from_fn(|| log.poll_entry()).take(input.below(8)) {
            assert!(Signal::decode(Signal::Log(entry).encode()).is_some());
        }
    }
}
