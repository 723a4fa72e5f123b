//! What compression has kept back, in a checkpoint.
//!
//! It is never needed: what a job cannot use, because its compression or its hosts have changed, is
//! left out with a warning.

use super::{Contents, HOST, Loaded, Saved, Tensors};
use crate::compute::codec::StepSize;
use crate::log::warning;
use crate::runtime::{Holder, Kept, Residuals};
use crate::tensor::values::{Layout, OwnedValues, Values};
use crate::{DType, Result, Runtime};

pub(super) const COMPRESSION: &str = "byteps/compression/";

fn name_of(tensor: &str, part: &str) -> String {
    format!("{COMPRESSION}{tensor}/{part}")
}

/// Adds those of `tensor` to what [`save`](super::save) is given.
pub(crate) fn gather_residuals(
    bps: &Runtime,
    (tensor, residuals): (&str, &Residuals<'_>),
    shared: &mut Tensors,
    own: &mut Option<Tensors>,
) -> Result<()> {
    let mut add_shared =
        |name, values: OwnedValues| shared.extend((bps.rank() == 0).then(|| (name, values.into())));
    let turns = residuals.read(|holder, part, values| match (holder, name_of(tensor, part)) {
        (Holder::Owners, name) => add_shared(name, values),
        (Holder::Host(host), name) => add_shared(format!("{HOST}{host}/{name}"), values),
        (Holder::Rank, name) => drop(own.get_or_insert_default().insert(name, Saved::from(values))),
    })?;
    add_shared(name_of(tensor, "turns"), OwnedValues::new(Values::new(&[turns as i64]))?);
    if let Some(StepSize { learning_rate, gradient_scale, .. }) = residuals.step_size() {
        let rates = OwnedValues::new(Values::new(&[learning_rate, gradient_scale]))?;
        add_shared(name_of(tensor, "rates"), rates);
    }
    Ok(())
}

impl Contents {
    fn take_if_there(
        &mut self,
        name: &str,
        Layout { dtype, len }: Layout,
    ) -> Result<Option<OwnedValues>> {
        self.tensors.contains_key(name).then(|| self.take(name, dtype, &[len])).transpose()
    }
}

impl Loaded {
    pub fn take_residuals(&mut self, tensor: &str, residuals: &Residuals<'_>) -> Result<Kept> {
        let (layout, name) = (residuals.layout(), |part| name_of(tensor, part));
        let turns = self.shared.take_if_there(&name("turns"), Layout::COUNT)?;
        let rates = Layout { dtype: DType::F32, len: 2 };
        let step_size = self.shared.take_if_there(&name("rates"), rates)?.map(|rates| {
            let [learning_rate, gradient_scale] = bytemuck::pod_read_unaligned(rates.bytes());
            StepSize { learning_rate, gradient_scale, is_linear: false }
        });
        let owners =
            residuals.owners_part().map(|part| self.shared.take_if_there(&name(part), layout));
        let sender = if residuals.is_per_host() { &mut self.host } else { &mut self.own };
        let senders = residuals.parts().map(|part| sender.take_if_there(&name(part), layout));
        Ok(Kept {
            turns: turns.map_or(0, |turns| bytemuck::pod_read_unaligned(turns.bytes())),
            step_size,
            senders: senders.collect::<Result<_>>()?,
            owners: owners.transpose()?.flatten(),
        })
    }

    /// Fails if anything has not been taken, other than residuals.
    pub fn finish(mut self) -> Result<Leftovers> {
        let is_residual = |name: &String, _: &mut Saved| name.starts_with(COMPRESSION);
        for contents in [&mut self.shared, &mut self.own, &mut self.host] {
            let left = contents.tensors.extract_if(.., is_residual);
            let is_bookkeeping = |name: &str| name.ends_with("/turns") || name.ends_with("/rates");
            self.lacks_residuals |= left.filter(|(name, _)| !is_bookkeeping(name)).count() > 0;
            contents.finish()?;
        }
        Ok(Leftovers(self.lacks_residuals))
    }
}

/// Whether a checkpoint has residuals that are not used.
#[must_use]
pub(crate) struct Leftovers(bool);

impl Leftovers {
    /// Once the load is sure to succeed. `who` loads.
    pub fn warn(self, bps: &Runtime, who: &str) {
        if self.0 && bps.rank() == 0 {
            warning!(
                "{who}: the compression or the hosts have changed since the checkpoint, so some of its \
                 residuals or momentum start from zero"
            );
        }
    }
}
