//! The whole pipeline of a job of one. It has no threads: an operation has ended when `submit`
//! returns.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::operation::{NameId, Submission};
use super::operations::Operations;
use super::stages::network::Setting;
use crate::collective::owner::Owner;
use crate::error::{Error, ErrorKind, Result};
use crate::tensor::values::{Layout, OwnedValues};
use crate::trace::meter::Meter;
use crate::wire::control::Declaration;
use crate::wire::fault::Fault;

pub(crate) struct Alone {
    /// Refers to the buffers of `operations` only within `submit`, and is not used after an error.
    owner: Owner,
    operations: Operations,
    declared: u32,
    /// What calls return after the end.
    pub ended: Option<Error>,
}

impl Alone {
    pub fn new(setting: &Setting) -> Self {
        let meter = Arc::new(Meter::new(1, 0, setting.chunk_bytes));
        let operations = Operations::new(0, 1, meter, None);
        Self { owner: setting.new_owner(0), operations, declared: 0, ended: None }
    }

    /// Runs an operation to its end, and never unwinds. It leaves no callback, because the caller has
    /// had no time to await the operation or to drop its handle.
    pub fn submit(&mut self, submission: Submission) {
        let (share, callbacks) = (submission.share, &mut self.operations.callbacks);
        if let Some(error) = &self.ended {
            return submission.finish(Err(error.clone()), callbacks);
        }
        if !submission.signature.needs_owner() {
            return submission.finish(Ok(share), callbacks);
        }
        // An operation that a panic left in the queue would outlive the tensor that it borrows.
        let acted = catch_unwind(AssertUnwindSafe(|| self.act(submission)));
        if let Err(fault) = acted.unwrap_or_else(|_| Err(Fault::bug())) {
            let error = match fault {
                Fault::Failed { kind, what } => Error::new(kind, format_args!("rank 0 {what}")),
                other => Error::new(ErrorKind::Protocol, format_args!("{other:?}")),
            };
            self.operations.fail_all(self.ended.insert(error));
        }
    }

    fn act(&mut self, mut submission: Submission) -> Result<(), Fault> {
        submission.take_turn();
        self.operations.submit(submission)?;
        if self.operations.poll_declare().is_some() {
            self.declared += 1;
            self.operations
                .handle_declared(vec![Declaration { key: self.declared, position: 0 }])?;
        }
        let Some(id) = self.operations.poll_started() else { return Ok(()) };
        let mut mirror = self.download(id).map_err(Fault::device)?;
        let operation = &mut self.operations[id];
        mirror.iter_mut().for_each(|mirror| operation.submission.data = mirror.span());
        for part in operation.parts() {
            let (header, cargo) = operation.frame(part, operation.share(part), false, 0);
            // SAFETY: the operation is running, and an owner with one rank answers at once.
            unsafe { self.owner.handle_own(header, cargo)? };
        }
        while let Some(header) = self.owner.poll_own_result() {
            operation.result = header.share;
        }
        if let Some((mirror, device)) = mirror.zip(operation.submission.device.as_mut()) {
            device.upload(mirror.bytes()).map_err(Fault::device)?;
        }
        let parts = operation.parts_left;
        self.operations.finish_parts(id, parts);
        Ok(())
    }

    /// A copy of a tensor that is on a device.
    fn download(&mut self, id: NameId) -> Result<Option<OwnedValues>> {
        let Submission { signature, device, .. } = &mut self.operations[id].submission;
        let Some(device) = device else { return Ok(None) };
        let mut mirror = OwnedValues::zeros(Layout::of_bytes(signature.dtype, device.bytes))?;
        device.download(mirror.bytes_mut()).map(|()| Some(mirror))
    }
}
