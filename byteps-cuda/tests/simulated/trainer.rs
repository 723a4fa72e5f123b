//! The trainer, with its gradients and buffers in GPU memory.

use byteps_core::{DistributedTrainer, Result, Runtime, Sgd};
use byteps_cuda::Gpu;
use byteps_cuda::cudarc::driver::CudaSlice;

use crate::cases::Place;
use crate::job::*;
use crate::rank::as_rank;
use crate::remote::{OnDevice, Remote, Store};

/// New values are only on their way, as the result of a kernel would be.
impl Store for Gpu<CudaSlice<f32>> {
    fn read(&self) -> Vec<f32> {
        self.0.stream().clone_dtoh(&self.0).unwrap()
    }

    fn beside(&self, values: Vec<f32>) -> Self {
        Gpu(self.0.stream().clone_htod(&values).unwrap())
    }
}

/// An epoch in which ranks run out one by one, and have batches without a gradient or with an
/// infinite one. With `overlaps`, odd ranks push them. Returns the model's values.
fn train<S: Store>(bps: &Runtime, place: S, overlaps: bool) -> Result<Vec<f32>> {
    let rank = bps.rank();
    let array = |first: f32| Remote(place.beside((0..300).map(|at| first + at as f32).collect()));
    let model = OnDevice([1, 2, 3].map(|first| array((first + rank) as f32)));
    let builder = DistributedTrainer::builder(bps, model).drift_check_interval(2);
    let builder = if overlaps { builder.layer_by_layer(true) } else { builder.clip_norm(100.0) };
    let mut trainer = builder.build(Sgd::new(0.5).momentum(0.5))?;
    for batch in 0..3 + rank {
        trainer.model_mut().0[2] = array((10 * batch + rank) as f32);
        let first = if (rank, batch) == (1, 2) { f32::INFINITY } else { -50.0 * rank as f32 };
        let mut gradient = (!(rank + batch).is_multiple_of(4)).then(|| array(first));
        trainer.wait_all()?;
        if let Some(gradient) = gradient.take_if(|_| overlaps && rank % 2 == 1) {
            trainer.begin_backward(1 + rank)?;
            trainer.push_array("b", gradient.clone())?;
            trainer.push_array("a", gradient)?;
        }
        trainer.step(gradient, 1 + rank)?;
    }
    trainer.finish_epoch()?;
    assert_eq!((trainer.steps(), trainer.skipped_steps()), (2 + bps.size() as u64, 1));
    Ok(trainer.into_model().0.iter().flat_map(|array| array.0.read()).collect())
}

#[test]
fn a_model_in_gpu_memory_trains_like_one_on_the_host() {
    as_rank(|bps, device| {
        for overlaps in [false, true] {
            let got = train(bps, device.put(vec![0_f32]), overlaps).unwrap();
            let want = train(bps, Vec::new(), overlaps).unwrap();
            assert_eq!(got.len(), want.len());
            for (got, want) in got.into_iter().zip(want) {
                assert!((got - want).abs() <= 1e-4, "{got}, not {want}");
            }
        }
    });
    let without_nccl = Job { env: &[("BYTEPS_NCCL", "0")], ..TWO_BY_TWO };
    let jobs = [ONE_HOST, TWO_BY_TWO, Job { servers: 1, ..THREE_AND_ONE }, LONE_GPUS, without_nccl];
    for (seed, job) in (0..).zip(jobs) {
        Job { seed, ..job }.run();
    }
}
