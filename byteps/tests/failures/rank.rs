//! A rank's side of a test.

use std::sync::Arc;
use std::time::Duration;
use std::{env, process, thread};

use byteps::cuda::Gpu;
use byteps::cuda::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DeviceRepr};
use byteps::{Element, ErrorKind, KVStore, Memory, Op, Result, Runtime, Sgd, StoreType, Tensor};
use byteps_cuda_sim::Simulation;

use crate::job::{WORKS, Work};
use crate::model::{Net, Trainer};

/// The length of a tensor that has several chunks.
pub const LEN: usize = 50_000;

pub fn is_rank() -> bool {
    env::var_os("TEST_WORK").is_some()
}

/// In a rank's process, joins the job, runs `part`, shuts down and exits as the command would. In the
/// test's own process it does nothing, so a test begins with it and goes on to start jobs.
pub fn as_rank(part: impl FnOnce(&Rank) -> Result<()>) {
    as_process(|| {
        let rank = Rank::new(byteps::init()?);
        part(&rank).and_then(|()| rank.shutdown()).inspect_err(|error| {
            assert!(error.job_has_ended(), "not marked as a verdict: {error}");
            assert_eq!(rank.barrier().as_ref(), Err(error), "a later call gets the verdict too");
        })
    });
}

/// Like `as_rank`, for a process that joins the job by itself.
pub fn as_process(part: impl FnOnce() -> Result<()>) {
    if is_rank() {
        let ended = part().inspect_err(|error| eprintln!("byteps: {error}"));
        process::exit(ended.is_err().into());
    }
}

#[derive(Clone)]
pub struct Rank {
    bps: Runtime,
    pub work: Work,
    pub place: Place,
}

impl std::ops::Deref for Rank {
    type Target = Runtime;

    fn deref(&self) -> &Runtime {
        &self.bps
    }
}

impl Rank {
    pub fn new(bps: Runtime) -> Self {
        let work = WORKS.into_iter().find(|work| env::var("TEST_WORK") == Ok(format!("{work:?}")));
        let open = || CudaContext::new(bps.rank()).unwrap().default_stream();
        Self { work: work.unwrap(), place: Place(Simulation::is_inside().then(open)), bps }
    }

    pub fn case(&self) -> String {
        env::var("TEST_CASE").unwrap_or_default()
    }

    pub fn is(&self, rank: usize) -> bool {
        self.rank() == rank
    }

    /// Computes, as far as byteps can tell, until the test calls `release`.
    pub fn hold(&self) {
        eprintln!("holding");
        while !is_released() {
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// Reduces these values over all ranks, and returns the result.
    pub fn reduce<T: Element + DeviceRepr>(
        &self,
        name: &str,
        values: Vec<T>,
        how: impl Into<byteps::Reduction>,
    ) -> Result<Vec<T>> {
        let mut tensor = self.place.put(values);
        self.push_pull(name, &mut tensor, how).map(|_| tensor.get())
    }

    pub fn rounds(&self, name: &'static str, len: usize) -> Result<Rounds> {
        let state = match self.work {
            Work::Operations => State::Operations,
            Work::Trainer => {
                let builder =
                    Trainer::builder(self, Net::new(&self.place, vec![(name, vec![0.0; len])]));
                State::Trainer(
                    builder.name(name).sum_over_workers(true).build(Sgd::new(1.0))?.into(),
                )
            }
            Work::Store => {
                let kv = KVStore::new(self, StoreType::DistSync.named(name))?;
                kv.init(name, &mut self.place.put(vec![0_f32; len])).map(|()| State::Store(kv))?
            }
        };
        Ok(Rounds { rank: self.clone(), name, len, made: 0, state })
    }

    /// Runs `count` rounds of the job's kind of work, or fewer if the job ends.
    pub fn work(&self, count: usize) -> Result<()> {
        self.rounds("weights", LEN)?.run(count)
    }
}

pub fn is_released() -> bool {
    std::path::Path::new("go").exists()
}

/// Sums of one tensor by the job's kind of work, each of which is checked.
pub struct Rounds {
    rank: Rank,
    name: &'static str,
    len: usize,
    made: usize,
    state: State,
}

enum State {
    Operations,
    Trainer(Box<Trainer>),
    Store(KVStore),
}

impl Rounds {
    pub fn run(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            let (made, len) = (self.made, self.len);
            let times = |factor: usize| {
                Vec::from_iter((0..len).map(|at| (factor * ((at + made) % 5)) as f32))
            };
            let sum = self.sum(times(1 + self.rank.rank()))?;
            assert!(sum == times((1..=self.rank.size()).sum()), "a wrong sum in round {made}");
            self.made += 1;
            if made == 0 {
                eprintln!("under way");
            }
        }
        Ok(())
    }

    /// Sums `values` over all ranks by the job's kind of work. A trainer needs values whose sums
    /// are exact.
    pub fn sum(&mut self, values: Vec<f32>) -> Result<Vec<f32>> {
        let Self { rank, name, .. } = self;
        match &mut self.state {
            State::Operations => rank.reduce(name, values, Op::Sum),
            State::Trainer(trainer) => {
                trainer.step(vec![(*name, values)], 1)?;
                let weights = &mut trainer.model_mut().tensors[0].1;
                Ok(weights.iter_mut().map(|weight| -std::mem::take(weight)).collect())
            }
            State::Store(kv) => {
                let mut tensor = rank.place.put(values);
                kv.pushpull(*name, byteps::InPlace, &mut tensor).map(|()| tensor.get())
            }
        }
    }
}

/// The CPU, or a stream of a simulated GPU.
#[derive(Clone)]
pub struct Place(pub Option<Arc<CudaStream>>);

impl Place {
    pub fn put<T: Element + DeviceRepr>(&self, values: Vec<T>) -> Held<T> {
        match self.0.as_ref().filter(|_| !values.is_empty()) {
            Some(stream) => Held::Gpu(Gpu(stream.clone_htod(&values).unwrap())),
            None => Held::Cpu(values),
        }
    }
}

pub enum Held<T> {
    Cpu(Vec<T>),
    Gpu(Gpu<CudaSlice<T>>),
}

impl<T: Element + DeviceRepr> Held<T> {
    pub fn get(&self) -> Vec<T> {
        match self {
            Self::Cpu(values) => values.clone(),
            Self::Gpu(Gpu(slice)) => slice.stream().clone_dtoh(slice).unwrap(),
        }
    }
}

impl<T: Element> Tensor for Held<T> {
    fn memory(&mut self) -> Result<Memory<'_>> {
        match self {
            Self::Cpu(values) => values.memory(),
            Self::Gpu(slice) => slice.memory(),
        }
    }
}

/// Asserts that a call was refused with these words, and has not ended the job.
#[track_caller]
pub fn assert_refused<T>(result: Result<T>, phrase: &str) {
    let Err(error) = result else { panic!("not refused: {phrase}") };
    assert!(error.kind() == ErrorKind::Input && error.to_string().contains(phrase), "{error}");
    assert!(!error.job_has_ended(), "{error}");
}
