//! The timed loop, and the check of its result.

use std::ops::DerefMut;
use std::time::Instant;

use byteps::cuda::cudarc::driver::DeviceRepr;
use byteps::{Element, Op, Runtime, Tensor};

use super::memory;
use super::setup::Setup;
use super::workload::{Workload, format_size};
use crate::place::Buffer;
use crate::{Failure, Result};

/// The data repeats after this many elements. It is prime, so that a misplaced chunk changes the
/// result.
const PERIOD: usize = 113;

/// Tensors in a shared buffer start at multiples of this, as they would from an allocator.
const CACHE_LINE_BYTES: usize = 64;

pub trait Number: Element + DeviceRepr + PartialEq + TryFrom<u8> {}

impl<T: Element + DeviceRepr + PartialEq + TryFrom<u8>> Number for T {}

/// Each time is the slowest rank's.
pub struct Times {
    pub median_us: f64,
    pub min_us: f64,
    pub p90_us: f64,
}

pub struct Measurement {
    pub times: Times,
    pub baseline: Option<Times>,
    pub iters: usize,
    /// The process's peak resident memory, less the tensors; the largest over the ranks.
    pub extra_rss_bytes: u64,
}

/// Every rank must call this, with the same workload and `iters`.
pub fn measure<T: Number>(
    setup: &Setup,
    workload: &Workload,
    iters: Option<usize>,
) -> Result<Measurement> {
    let iters = iters.unwrap_or_else(|| ((512 << 20) / workload.bytes).clamp(9, 1000));
    let lens = workload.tensors.iter().map(|&(_, len)| len);
    memory::reset_peak(&setup.bps)?;
    if !setup.is_shared {
        let buffers = lens.map(|len| setup.place.hold(allocate::<T>(len)?));
        return measure_buffers(setup, workload, buffers.collect::<Result<_>>()?, iters);
    }

    // One buffer for all, since a process may have fewer mappings than a model has tensors.
    let room = |len: usize| len.checked_next_multiple_of(CACHE_LINE_BYTES / size_of::<T>());
    let total = lens.clone().try_fold(0_usize, |sum, len| sum.checked_add(room(len)?));
    let mut whole = setup.bps.shared::<T>(total.unwrap_or(usize::MAX))?;
    let mut rest = &mut whole[..];
    let parts = lens.filter_map(|len| rest.split_off_mut(..room(len)?)?.get_mut(..len));
    measure_buffers(setup, workload, parts.map(Buffer::on_cpu).collect(), iters)
}

fn measure_buffers<T: Number, H: DerefMut<Target = [T]>>(
    setup: &Setup,
    workload: &Workload,
    buffers: Vec<Buffer<T, H>>,
    iters: usize,
) -> Result<Measurement> {
    let bps = &setup.bps;
    let mut timed = Timed { bps, workload, buffers, iters };
    let times = timed.run("the benchmark", |buffers| Ok(sum(bps, workload, buffers)?))?;
    let extra_rss_bytes = memory::extra_bytes(setup, workload.bytes)?;

    let baseline = setup.baseline().map(|baseline| {
        timed.run("ncclAllReduce", |buffers| {
            Ok(baseline.sum(buffers.iter_mut().filter_map(Buffer::on_gpu))?)
        })
    });
    Ok(Measurement { times, baseline: baseline.transpose()?, iters, extra_rss_bytes })
}

/// The loop that times byteps and the baseline alike.
struct Timed<'a, T, H> {
    bps: &'a Runtime,
    workload: &'a Workload,
    buffers: Vec<Buffer<T, H>>,
    iters: usize,
}

impl<T: Number, H: DerefMut<Target = [T]>> Timed<'_, T, H> {
    fn run(&mut self, who: &str, sum: impl Fn(&mut [Buffer<T, H>]) -> Result) -> Result<Times> {
        let (bps, iters, warmup) = (self.bps, self.iters, 1 + self.iters / 10);
        let contribution = Pattern::<T>::new(|i| share(i, bps.rank(), bps.size()));
        let mut times_us = Vec::with_capacity(warmup + iters);
        for _ in 0..warmup + iters {
            for (index, buffer) in self.buffers.iter_mut().enumerate() {
                buffer.write(|elements| contribution.fill(index, elements))?;
            }
            bps.barrier()?;
            let start = Instant::now();
            sum(&mut self.buffers)?;
            times_us.push(start.elapsed().as_secs_f64() * 1e6);
            // Keeps an early rank's refill from taking the CPU of a late one.
            bps.barrier()?;
        }

        let expected = Pattern::<T>::new(total);
        for (index, buffer) in self.buffers.iter_mut().enumerate() {
            if !expected.matches(index, buffer.read()?) {
                let name = &self.workload.tensors[index].0;
                return Err(bps.abort(&format!("{who} got a wrong sum for {name:?}")).into());
            }
        }

        let times_us = &mut times_us[warmup..];
        // The tensors' names hold no space, so ours cannot be among them.
        bps.push_pull("bench times", times_us, Op::Max)?;
        times_us.sort_by(f64::total_cmp);
        let (median_us, p90_us) = (times_us[iters / 2], times_us[iters * 9 / 10]);
        Ok(Times { median_us, min_us: times_us[0], p90_us })
    }
}

fn sum(bps: &Runtime, workload: &Workload, buffers: &mut [impl Tensor]) -> byteps::Result<()> {
    if let [buffer] = buffers {
        return bps.push_pull(&workload.tensors[0].0, buffer, Op::Sum).map(drop);
    }
    let mut batch = bps.batch();
    for ((name, _), buffer) in workload.tensors.iter().zip(buffers) {
        batch.push_pull(name, buffer, Op::Sum)?;
    }
    batch.run().map(drop)
}

fn allocate<T: Element>(len: usize) -> Result<Vec<T>> {
    let mut buffer = Vec::new();
    buffer.try_reserve_exact(len).map_err(|_| {
        Failure::new(format_args!(
            "no memory for a tensor of {}",
            format_size(len * size_of::<T>())
        ))
    })?;
    buffer.resize(len, T::zeroed());
    Ok(buffer)
}

/// The sum at place `i` of the period: 15 to 127, which every type holds exactly, as it does every
/// partial sum.
fn total(i: usize) -> usize {
    i8::MAX as usize - i
}

/// What `rank` contributes to [`total`]. For any `t`, `(t + r) / n` rounded down and summed over
/// `r` in `0..n` is `t`; the ranks take turns at the larger shares.
fn share(i: usize, rank: usize, ranks: usize) -> usize {
    (total(i) + (rank + i) % ranks) / ranks
}

/// Many periods of data, so that filling a tensor is a few long copies.
struct Pattern<T>(Vec<T>);

impl<T: Number> Pattern<T> {
    const BLOCK: usize = 8 * PERIOD;

    fn new(value_at: impl Fn(usize) -> usize) -> Self {
        let element = |i| T::try_from(value_at(i % PERIOD) as u8).ok().expect("at most 127");
        Self((0..Self::BLOCK + PERIOD).map(element).collect())
    }

    /// Each tensor starts at another place, so that tensors that are mixed up change the result.
    fn block(&self, tensor: usize) -> &[T] {
        &self.0[tensor % PERIOD..][..Self::BLOCK]
    }

    fn fill(&self, tensor: usize, buffer: &mut [T]) {
        for part in buffer.chunks_mut(Self::BLOCK) {
            part.copy_from_slice(&self.block(tensor)[..part.len()]);
        }
    }

    fn matches(&self, tensor: usize, buffer: &[T]) -> bool {
        buffer.chunks(Self::BLOCK).all(|part| self.block(tensor).starts_with(part))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_add_up_for_any_number_of_ranks() {
        for ranks in [1, 2, 3, 7, 128, 1000] {
            for i in 0..PERIOD {
                let sum: usize = (0..ranks).map(|rank| share(i, rank, ranks)).sum();
                assert_eq!(sum, total(i), "place {i} of {ranks} ranks");
            }
        }
    }

    #[test]
    fn the_check_sees_a_wrong_element_a_misplaced_chunk_and_a_wrong_tensor() {
        let pattern = Pattern::<i8>::new(total);
        let mut buffer = vec![0; 4096];
        pattern.fill(3, &mut buffer);
        assert!(pattern.matches(3, &buffer));
        assert!(!pattern.matches(4, &buffer));

        let mut swapped = buffer.clone();
        swapped[2048..].rotate_left(1024);
        assert!(!pattern.matches(3, &swapped));
        buffer[4095] -= 1;
        assert!(!pattern.matches(3, &buffer));
    }
}
