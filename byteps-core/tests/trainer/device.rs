//! What the trainer asks of a device, seen through arrays that count their reads and can fail.

use std::cell::Cell;

use byteps_core::array::{Array, Elementwise};
use byteps_core::{
    Adam, DType, DistributedTrainer, Error, ErrorKind, Memory, Model, Parameter, Result, Tensor,
    Values, ValuesMut,
};

use crate::toy::{agreed, assert_close, assert_error, job};

thread_local! {
    /// How often this rank has read sums of squares, and how often whole arrays.
    static READS: Cell<[usize; 2]> = const { Cell::new([0; 2]) };
    /// How many more results this rank's device has room for.
    static ROOM: Cell<usize> = const { Cell::new(usize::MAX) };
}

#[derive(Clone)]
struct Remote(Vec<f32>);

impl Tensor for Remote {
    fn memory(&mut self) -> Result<Memory<'_>> {
        self.0.memory()
    }
}

impl Array for Remote {
    fn layout(&self) -> (DType, usize) {
        (DType::F32, self.0.len())
    }

    fn compute(&self, operation: Elementwise<'_, Self>) -> Result<Self> {
        ROOM.set(ROOM.get().checked_sub(1).ok_or_else(|| Error::device("out of memory"))?);
        let element = |(at, &x): (usize, &f32)| match operation {
            Elementwise::Zero(_) => 0.0,
            Elementwise::Convert(_) => x,
            Elementwise::Affine { factor, offset } => x * factor as f32 + offset as f32,
            Elementwise::Add(y) => x + y.0[at],
            Elementwise::Multiply(y) => x * y.0[at],
            Elementwise::Divide(y) => x / y.0[at],
            Elementwise::Sqrt => x.sqrt(),
            Elementwise::KeepWhereEqual { .. } => panic!("f32 needs no master copy"),
        };
        Ok(Self(self.0.iter().enumerate().map(element).collect()))
    }

    fn sums_of_squares(arrays: &[&Self]) -> Result<Vec<f64>> {
        READS.set([READS.get()[0] + 1, READS.get()[1]]);
        Ok(arrays.iter().map(|array| array.0.iter().map(|&x| f64::from(x).powi(2)).sum()).collect())
    }

    fn download<R>(&self, visit: impl FnOnce(Values<'_>) -> R) -> Result<R> {
        READS.set([READS.get()[0], READS.get()[1] + 1]);
        Ok(visit(Values::new(&self.0)))
    }

    fn upload(&self, _: Values<'_>) -> Result<Self> {
        panic!("only a restored state is uploaded")
    }
}

/// Two parameters and a buffer. All have the same gradient.
struct OnDevice([Remote; 3]);

impl Model for OnDevice {
    type Gradients = Remote;
    type Array = Remote;

    fn parameters(&self) -> Vec<Parameter> {
        let tensor = |name| Parameter::new(name, DType::F32, &[2]).on_device();
        vec![tensor("a"), tensor("b"), tensor("statistics").buffer()]
    }

    fn visit_values(&mut self, index: usize, _: impl FnOnce(ValuesMut<'_>)) -> Result<()> {
        panic!("tensor {index} is not on the host")
    }

    fn visit_gradient(&self, _: &Remote, index: usize, _: impl FnOnce(Values<'_>)) -> Result<()> {
        panic!("gradient {index} is not on the host")
    }

    fn collect_gradients<'a>(
        &self,
        _: impl Iterator<Item = (usize, Values<'a>)>,
    ) -> Result<Remote> {
        panic!("the optimizer is built in")
    }

    fn array(&self, index: usize) -> Result<Remote> {
        Ok(self.0[index].clone())
    }

    fn set_array(&mut self, index: usize, values: &Remote) -> Result<()> {
        self.0[index] = values.clone();
        Ok(())
    }

    fn gradient_array(&self, gradients: &Remote, _: usize) -> Result<Option<Remote>> {
        Ok(Some(gradients.clone()))
    }
}

/// So many steps of two batches each.
fn train(bps: &byteps_core::Runtime, steps: usize) -> Result<DistributedTrainer<OnDevice>> {
    let model = OnDevice([1.0, 2.0, 3.0].map(|value| Remote(vec![value + bps.rank() as f32; 2])));
    let builder = DistributedTrainer::builder(bps, model).accumulate(2).clip_norm(1.0);
    let mut trainer = builder.build(Adam::new(0.1))?;
    for _ in 0..2 * steps {
        trainer.step(Remote(vec![1.0 + bps.rank() as f32, -1.0]), 1)?;
    }
    Ok(trainer)
}

#[test]
fn a_step_reads_the_device_once_and_only_checks_and_saving_read_tensors() {
    let values = agreed(2, |bps| {
        let mut trainer = train(&bps, 5)?;
        assert_eq!(READS.take(), [5, 0]);
        trainer.finish_epoch()?;
        assert_eq!(READS.take(), [0, 2]);
        trainer.optimizer_state()?;
        assert_eq!(READS.take(), [0, 4]);
        Ok(trainer.into_model().0.map(|array| array.0).concat())
    });
    // With a constant gradient, each of Adam's steps is as long as the rate.
    assert_close(&values, &[0.5, 1.5, 1.5, 2.5, 3.0, 3.0]);
}

#[test]
fn a_device_that_fails_at_any_operation_ends_the_job_for_all_ranks() {
    let operations = agreed(2, |bps| train(&bps, 1).map(|_| usize::MAX - ROOM.get()));
    assert!(operations > 30, "{operations}");
    for room in 0..operations {
        let errors = job(2, |bps| {
            ROOM.set([usize::MAX, room][bps.rank()]);
            Ok(train(&bps, 2).unwrap_err())
        });
        for error in errors {
            assert_error(&error, ErrorKind::Device, &["out of memory"]);
            assert_eq!(error.culprit(), Some(1));
        }
    }
}
