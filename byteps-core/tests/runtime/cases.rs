//! Seeded operations of every kind, and the plain reference that they are compared with. The
//! tests of `byteps-cuda` include this file too.

use byteps_core::{DType, Element, Op, Outcome, Runtime, Tensor, bf16, f16};
use fastrand::Rng;

const DTYPES: [DType; 8] = {
    use DType::*;
    [F32, F64, F16, BF16, U8, I8, I32, I64]
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Reduce(Op),
    Broadcast,
    Gather,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub kind: Kind,
    pub dtype: DType,
    len: usize,
    seed: u64,
    root: usize,
    /// Each rank's weight, and whether it has data.
    shares: Vec<(f64, bool)>,
}

pub trait Number: Element {
    /// The relative error of one rounding; zero for integers.
    const EPSILON: f64;
    /// The value that fills a tensor which must not be read: a NaN, if the type has one.
    fn poison() -> Self;
    fn random(rng: &mut Rng) -> Self;
    fn exact(self) -> f64;
    fn sum(values: &[Self]) -> f64;
}

macro_rules! floats {
    ($($float:ty, $epsilon:expr, $from:expr;)*) => {$(
        impl Number for $float {
            const EPSILON: f64 = $epsilon;
            fn poison() -> Self { Self::NAN }
            fn random(rng: &mut Rng) -> Self { $from((rng.f64() - 0.5) * 200.0) }
            fn exact(self) -> f64 { self.into() }
            fn sum(values: &[Self]) -> f64 { values.iter().map(|x| x.exact()).sum() }
        }
    )*};
}
floats! {
    f32, 1.2e-7, |x| x as f32;
    f64, 2.3e-16, |x| x;
    f16, 4.9e-4, f16::from_f64;
    bf16, 4e-3, bf16::from_f64;
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Number for $integer {
            const EPSILON: f64 = 0.0;
            fn poison() -> Self { Self::MAX }
            // The values cover the type's whole range, except that an i64 must stay exact in the
            // reference's f64.
            fn random(rng: &mut Rng) -> Self { (rng.i64(..) >> 20) as Self }
            fn exact(self) -> f64 { self as f64 }
            fn sum(values: &[Self]) -> f64 {
                values.iter().fold(0, |sum: Self, &x| sum.wrapping_add(x)) as f64
            }
        }
    )*};
}
integers!(u8, i8, i32, i64);

/// Makes a case of every operation on every dtype, `each` times, with lengths around the edges of
/// `chunk_bytes`.
pub fn cases(seed: u64, ranks: usize, chunk_bytes: usize, each: usize) -> Vec<Case> {
    let rng = &mut Rng::with_seed(seed);
    let kinds = [Op::Sum, Op::Average, Op::Min, Op::Max].map(Kind::Reduce);
    let mut cases = Vec::new();
    for kind in kinds.into_iter().chain([Kind::Broadcast, Kind::Gather]) {
        for dtype in DTYPES.repeat(each) {
            let edge = rng.choice([0, 1, 1, 2, 3, 5]).unwrap() * chunk_bytes / dtype.size();
            let len = (edge + rng.usize(0..3)).saturating_sub(1);
            let odds_of_data = rng.choice([1.0, 1.0, 0.7, 0.2]).unwrap();
            let weights = [0.0, 0.3, 1.0, 1.0, 7.0, 64.0];
            let shares =
                (0..ranks).map(|_| (rng.choice(weights).unwrap(), rng.f64() < odds_of_data));
            let shares = shares.collect();
            cases.push(Case {
                kind,
                dtype,
                len,
                seed: rng.u64(..),
                root: rng.usize(..ranks),
                shares,
            });
        }
    }
    cases
}

/// Where tensors of one type live.
pub trait Place<T> {
    type Tensor: Tensor + Send + 'static;
    fn put(&self, values: Vec<T>) -> Self::Tensor;
    fn take(&self, tensor: Self::Tensor) -> Vec<T>;
}

pub struct Heap;

impl<T: Element> Place<T> for Heap {
    type Tensor = Vec<T>;

    fn put(&self, values: Vec<T>) -> Vec<T> {
        values
    }

    fn take(&self, tensor: Vec<T>) -> Vec<T> {
        tensor
    }
}

/// Waits for an operation, checks its result, and returns its bytes if all ranks must share them.
pub type Finish<'a> = Box<dyn FnOnce() -> Vec<u8> + 'a>;

/// Runs `count` cases, in another order and with other priorities on each rank, and returns their
/// results. Half of the names are used twice, with both uses in flight. `submit` is given a case's
/// index, its name and its priority.
pub fn run_shuffled<'a>(
    count: usize,
    seed: u64,
    rank: usize,
    submit: impl Fn(usize, &str, i32) -> Finish<'a>,
) -> Vec<Vec<u8>> {
    let names = count * 2 / 3;
    let mut rng = Rng::with_seed(seed * 100 + rank as u64);
    let mut order: Vec<_> = (0..names).collect();
    rng.shuffle(&mut order);
    let uses = order.into_iter().flat_map(|name| (name..count).step_by(names));
    let submit = |i: usize| (i, submit(i, &format!("t{}", i % names), rng.i32(-2..3)));
    let mut pending: Vec<_> = uses.map(submit).collect();
    rng.shuffle(&mut pending);
    let mut results = vec![Vec::new(); count];
    pending.into_iter().for_each(|(i, finish)| results[i] = finish());
    results
}

impl Case {
    pub fn submit<'a, P>(
        &'a self,
        bps: &Runtime,
        at: &'a P,
        name: &str,
        priority: i32,
    ) -> Finish<'a>
    where
        P: Place<f32> + Place<f64> + Place<f16> + Place<bf16>,
        P: Place<u8> + Place<i8> + Place<i32> + Place<i64>,
    {
        match self.dtype {
            DType::F32 => self.submit_as::<f32>(bps, at, name, priority),
            DType::F64 => self.submit_as::<f64>(bps, at, name, priority),
            DType::F16 => self.submit_as::<f16>(bps, at, name, priority),
            DType::BF16 => self.submit_as::<bf16>(bps, at, name, priority),
            DType::U8 => self.submit_as::<u8>(bps, at, name, priority),
            DType::I8 => self.submit_as::<i8>(bps, at, name, priority),
            DType::I32 => self.submit_as::<i32>(bps, at, name, priority),
            _ => self.submit_as::<i64>(bps, at, name, priority),
        }
    }

    fn input<T: Number>(&self, rank: usize) -> Vec<T> {
        let (weight, has_data) = self.shares[rank];
        if matches!(self.kind, Kind::Reduce(_)) && (weight == 0.0 || !has_data) {
            return vec![T::poison(); self.len];
        }
        let mut rng = Rng::with_seed(self.seed.wrapping_add(rank as u64));
        (0..self.len).map(|_| T::random(&mut rng)).collect()
    }

    fn submit_as<'a, T: Number>(
        &'a self,
        bps: &Runtime,
        place: &'a impl Place<T>,
        name: &str,
        priority: i32,
    ) -> Finish<'a> {
        let (rank, input) = (bps.rank(), self.input::<T>(bps.rank()));
        let pending = match self.kind {
            Kind::Broadcast => bps.broadcast_async(name, place.put(input), self.root),
            Kind::Gather => {
                let mut all = vec![T::poison(); bps.size() * self.len];
                all[rank * self.len..][..self.len].copy_from_slice(&input);
                bps.all_gather_in_place_async(name, place.put(all))
            }
            Kind::Reduce(op) => {
                let (weight, has_data) = self.shares[rank];
                let op = op.weight(weight).priority(priority);
                let op = if has_data { op } else { op.without_data() };
                bps.push_pull_async(name, place.put(input), op)
            }
        }
        .unwrap();
        Box::new(move || {
            let (tensor, outcome) = pending.wait().unwrap();
            let result = place.take(tensor);
            let inputs: Vec<Vec<T>> = (0..self.shares.len()).map(|rank| self.input(rank)).collect();
            let bytes = |values: &[T]| bytemuck::cast_slice::<T, u8>(values).to_vec();
            match self.kind {
                Kind::Broadcast => assert!(bytes(&result) == bytes(&inputs[self.root]), "{self:?}"),
                Kind::Gather => assert!(bytes(&result) == bytes(&inputs.concat()), "{self:?}"),
                Kind::Reduce(op) if self.check(op, &inputs, &result, outcome) => {}
                Kind::Reduce(_) => {
                    assert!(bytes(&result) == bytes(&inputs[rank]), "touched: {self:?}");
                    return Vec::new();
                }
            }
            bytes(&result)
        })
    }

    /// Returns whether any rank had data.
    fn check<T: Number>(&self, op: Op, inputs: &[Vec<T>], result: &[T], outcome: Outcome) -> bool {
        let total: f64 = self.shares.iter().map(|share| share.0).sum();
        let present = self.shares.iter().zip(inputs).filter(|(share, _)| share.0 > 0.0 && share.1);
        let (weights, inputs): (Vec<f64>, Vec<_>) = present.map(|(share, x)| (share.0, x)).unzip();
        assert_eq!((outcome.contributors(), result.len()), (inputs.len(), self.len), "{self:?}");
        assert!((outcome.weight() - total).abs() < 1e-12, "{self:?}");
        let mut column = Vec::new();
        for (index, got) in result.iter().enumerate().filter(|_| !inputs.is_empty()) {
            column.splice(.., inputs.iter().map(|input| input[index]));
            let values = || column.iter().map(|x| x.exact());
            let roundings = 4.0 * T::EPSILON * values().map(f64::abs).sum::<f64>();
            let (expected, tolerance) = match op {
                Op::Sum => (T::sum(&column), roundings),
                Op::Min => (values().fold(f64::INFINITY, f64::min), 0.0),
                Op::Max => (values().fold(f64::NEG_INFINITY, f64::max), 0.0),
                _ => {
                    let mean = values().zip(&weights).map(|(x, w)| x * w).sum::<f64>() / total;
                    // An integer is rounded twice. A small f16 loses digits as a subnormal.
                    let floor = if T::EPSILON == 0.0 { 1.01 } else { T::EPSILON * 1e-3 };
                    (mean, roundings + floor)
                }
            };
            let got = got.exact();
            assert!(
                (got - expected).abs() <= tolerance,
                "{got} for {expected} at {index}: {self:?}"
            );
        }
        !inputs.is_empty()
    }
}
