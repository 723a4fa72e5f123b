//! The calls of a `KVStore` that push and pull in one trip.

use super::key_state::KeyState;
use super::local_sum::{LocalSum, sum_whole};
use super::operands::{InputValues, Inputs, Outputs, StoreInputs, borrow_outputs};
use super::pull::{Pull, StartedItem, check_outputs};
use super::{KVStore, StoreKey, first_error};
use crate::store_client::PushOptions;
use crate::tensor::values::OnHost;
use crate::{Batch, Memory, Op, Result};

impl KVStore {
    /// A [`push`](Self::push) and then a [`pull`](Self::pull), in one round trip and with fewer
    /// copies. With [`InPlace`](super::InPlace) as the `values`, the outputs are pushed.
    ///
    /// # Errors
    ///
    /// Those of `push` and `pull`. If the outputs do not fit, the push is refused too. If another
    /// worker's push is refused, the outputs may be overwritten with the key's unchanged value.
    pub fn pushpull<'a, 'b>(
        &self,
        key: impl Into<StoreKey>,
        values: impl Inputs<'a>,
        outputs: impl Outputs<'b>,
    ) -> Result<()> {
        self.pushpull_all([(key, values, outputs)])
    }

    /// [`pushpull`](Self::pushpull) for a list of keys, whose transfers overlap.
    ///
    /// # Errors
    ///
    /// The first error of any `pushpull`. The other keys are still done.
    pub fn pushpull_all<'a, 'b>(
        &self,
        all_keys: impl IntoIterator<Item = (impl Into<StoreKey>, impl Inputs<'a>, impl Outputs<'b>)>,
    ) -> Result<()> {
        self.check_may_push()?;
        let mut items: Vec<_> = all_keys
            .into_iter()
            .map(|(key, values, outputs)| {
                PushPullItem::new(key.into(), StoreInputs::of(values), outputs)
            })
            .collect();
        let mut keys: Vec<_> = items.iter().map(|item| &item.key).collect();
        keys.sort_unstable();
        // A request that works in place in its output starts only when the batch runs, after all
        // other requests. That would reorder the requests on a key that is listed twice, so in that
        // case all requests work on copies. So do those that a loss may interrupt.
        let may_use_outputs =
            !self.survives_losses() && keys.windows(2).all(|pair| pair[0] != pair[1]);
        let mut batch = self.runtime().batch();
        let mut started = Vec::new();
        for item in &mut items {
            started.push(self.start_item(item, may_use_outputs.then_some(&mut batch)));
        }
        let mut outcomes = if may_use_outputs { batch.run()? } else { Vec::new() }.into_iter();
        first_error(items.into_iter().zip(started).map(|(mut item, started)| match started? {
            StartedItem::InBackground(pull) => pull.deliver(item.outputs),
            StartedItem::InFirstOutput(rounds) => {
                let outcome = outcomes.next();
                // Another thread may have pulled the key before the batch ran. Later pulls must not
                // reuse that older value.
                self.with_key(&item.key, |key_state| {
                    key_state.invalidate_value();
                    Ok(())
                })?;
                self.copy_from_first_output(&mut item.outputs)?;
                rounds.check(outcome)
            }
        }))
    }

    /// Starts one key's `pushpull`. If it can, it adds the request to `batch`, with the first
    /// output as the request's buffer. Otherwise the request runs in the background, on a copy of
    /// the data.
    fn start_item<'a>(
        &self,
        item: &'a mut PushPullItem<'_, '_>,
        batch: Option<&mut Batch<'a>>,
    ) -> Result<StartedItem> {
        let PushPullItem { key, inputs, outputs, source } = item;
        let mut inputs = std::mem::take(inputs);
        let (priority, copier) = (self.priority, self.runtime().copier());
        let works_on_devices = self.works_on_devices();
        self.with_key(key, |key_state| {
            if let Err(cause) = check_outputs(outputs, key_state.tensor.layout, false) {
                inputs.failure.get_or_insert(cause);
            }
            let is_in_place = inputs.is_in_place && inputs.by_device.is_empty() && !inputs.has_rows;
            let is_summed = is_in_place && outputs.len() == 1;
            let batch = batch.filter(|_| {
                !inputs.has_rows
                    && inputs.failure.is_none()
                    && (is_summed || suits_output(&inputs, &outputs[0], works_on_devices))
            });
            inputs.is_in_place &= !is_in_place;
            if is_in_place && !is_summed {
                for output in outputs.iter_mut() {
                    let copy = copier.read(output.relend()).and_then(OnHost::into_owned);
                    inputs.add(copy.map(|copy| InputValues::OnHost(OnHost::Owned(copy))));
                }
            }
            let Some(batch) = batch else {
                // The new binding has a shorter lifetime, so that it can borrow an output.
                let mut inputs: StoreInputs<'_> = inputs;
                if is_summed {
                    inputs.add(Ok(InputValues::Lent(outputs[0].relend())));
                }
                let pushed = key_state.push(inputs, true, priority)?;
                return key_state.pull(pushed, priority).map(StartedItem::InBackground);
            };
            let inputs = (!is_summed).then_some(inputs);
            let options = sum_into(key_state, inputs, &mut outputs[0], source, priority)
                .map_err(|cause| key_state.refuse_push(cause, false))?;
            key_state.count_push()?;
            key_state.invalidate_value();
            let source = source.as_ref().map(|source| source.as_values().as_bytes());
            let mut output = outputs[0].relend();
            if let Some(on_device) = &mut output.device {
                on_device.needs_cpu_bits = !works_on_devices;
            }
            key_state.tensor.push_pull_in(batch, options, source, Ok(output))?;
            Ok(StartedItem::InFirstOutput(key_state.take_rounds()?))
        })
    }

    /// Starts a [`pushpull`](Self::pushpull). It waits only when a [`push`](Self::push) would.
    ///
    /// # Errors
    ///
    /// As for `push`.
    pub fn pushpull_async<'a>(
        &self,
        key: impl Into<StoreKey>,
        values: impl Inputs<'a>,
    ) -> Result<Pull> {
        self.check_may_push()?;
        let inputs = StoreInputs::of(values);
        let (pull, overdue) = self.with_key(&key.into(), |key_state| {
            let pushed = key_state.push(inputs, true, self.priority)?;
            Ok((key_state.pull(pushed, self.priority)?, key_state.push_to_wait_for()))
        })?;
        if let Some(push) = overdue {
            push.wait()?;
        }
        Ok(pull)
    }
}

/// The inputs and outputs of one key in a `pushpull`.
struct PushPullItem<'a, 'b> {
    key: StoreKey,
    inputs: StoreInputs<'a>,
    outputs: Vec<Memory<'b>>,
    /// The input, if there is only one and it is pushed straight from its own memory. Several
    /// inputs are summed into the first output instead.
    source: Option<OnHost<'a>>,
}

impl<'a, 'b> PushPullItem<'a, 'b> {
    fn new(key: StoreKey, mut inputs: StoreInputs<'a>, outputs: impl Outputs<'b>) -> Self {
        let outputs = borrow_outputs(outputs).unwrap_or_else(|cause| {
            inputs.failure = Some(cause);
            Vec::new()
        });
        Self { key, inputs, outputs, source: None }
    }
}

/// Whether a `pushpull` of `inputs` should work in `output`, and not on a copy of the data.
///
/// The request takes the route of the memory that it works in. So an input on a device goes to an
/// output elsewhere only if it has to pass through the CPU anyway, and inputs that are on the CPU or
/// are summed there do not go to a device.
fn suits_output(inputs: &StoreInputs<'_>, output: &Memory<'_>, works_on_devices: bool) -> bool {
    match (inputs.only_device(), output.device_id()) {
        (Some(_), None) => !works_on_devices,
        (input, output) => input == output,
    }
}

/// Sums the `inputs` into `output`, which must suit them (`suits_output`), and returns the options
/// for pushing the sum. Without `inputs`, `output` already holds the sum. A single input in CPU
/// memory is moved to `source` instead, which spares a copy.
fn sum_into<'a>(
    key_state: &KeyState,
    inputs: Option<StoreInputs<'a>>,
    output: &mut Memory<'_>,
    source: &mut Option<OnHost<'a>>,
    priority: i32,
) -> Result<PushOptions> {
    key_state.check_settings()?;
    let layout = key_state.tensor.layout;
    let mut overflow = Vec::new();
    let copier = key_state.tensor.runtime().copier();
    match inputs.map(|inputs| LocalSum::new(inputs, layout, copier)).transpose()? {
        Some(LocalSum::Whole(mut values)) if values.len() == 1 => *source = values.pop(),
        Some(LocalSum::Whole(values)) => {
            overflow = sum_whole(&values, layout.dtype, output.on_host().unwrap_or_default());
        }
        Some(LocalSum::OnDevice(mut value)) => copier.copy(&mut value, output)?,
        Some(LocalSum::Rows(..)) | None => {}
    }
    key_state.tensor.options_for_sum(Op::Sum.priority(priority), overflow)
}
