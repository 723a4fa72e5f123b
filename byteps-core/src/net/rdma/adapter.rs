//! An open port of an adapter, and the memory that is registered with it.

use std::ffi::c_int;
use std::io;
use std::sync::Arc;

use rustix::mm::Advice;
use rustix::process::{Resource, getrlimit};

use super::library::{Owned, open_devices, verbs};
use super::ports::{Port, ports_of};
use super::sys::*;
use super::{LocalProcess, RdmaSettings, Unusable, choose_port};
use crate::tensor::Span;
use crate::tensor::registrable::{self, Registration};
use crate::wire::fault::Fault;

/// The number by which an adapter knows a registered range of this process's memory.
pub(crate) type LocalKey = u32;

/// The port through which all of a process's links go.
pub(crate) struct Adapter {
    /// It is dropped before the `context` that it was made from.
    pub(super) domain: Owned<ibv_pd>,
    pub(super) context: Owned<ibv_context>,
    pub(super) verbs: &'static Functions,
    /// The port as it was when it was chosen.
    pub port: Port,
    pub(super) settings: RdmaSettings,
}

impl Registration for Owned<ibv_mr> {
    fn key(&self) -> LocalKey {
        self.fields().lkey
    }
}

impl Adapter {
    /// Chooses a port for `process`, and opens it.
    pub fn open(settings: &RdmaSettings, process: LocalProcess<'_>) -> Result<Arc<Self>, Fault> {
        let port = choose_port(settings, process);
        let opened = port.and_then(|port| Self::open_port(port, settings.clone()));
        let adapter = opened.map_err(|why| Fault::from(&Unusable(why)))?;
        registrable::enable();
        Ok(Arc::new(adapter))
    }

    fn open_port(port: Port, settings: RdmaSettings) -> Result<Self, String> {
        let verbs = verbs()?;
        let unopened = |cause| format!("the adapter {} cannot be opened: {cause}", port.device);
        let opened = open_devices(verbs, |name| name == port.device).pop();
        let context = opened.map_or(Err(io::ErrorKind::NotFound.into()), |(_, context)| context);
        let context = context.map_err(unopened)?;
        // SAFETY: the context is open, and the order of the fields makes it outlive the domain.
        let domain =
            unsafe { Owned::new((verbs.ibv_alloc_pd)(context.as_ptr()), verbs.ibv_dealloc_pd) };
        Ok(Self { domain: domain.map_err(unopened)?, context, verbs, port, settings })
    }

    /// Returns the key under which the adapter can read `payload` in place. That is so only in
    /// `registrable` memory, which is registered when it is first sent from.
    pub fn key_for(&self, payload: Span) -> Result<Option<LocalKey>, Fault> {
        let register = |whole: Span| {
            // The adapter only reads the memory. Asking to write makes the kernel give every page a frame of
            // its own first, which a later write then does not change.
            // SAFETY: `registrable` drops a registration before its memory is unmapped, and `drop` has it do
            // so before the domain goes.
            let region = unsafe { self.register(whole, IBV_ACCESS_LOCAL_WRITE) };
            region.map(|region| Box::new(region) as Box<dyn Registration>)
        };
        registrable::key_for(payload, self.id(), register).map_err(|why| Fault::from(&why))
    }

    /// Registers whole pages that a fork does not copy on write.
    ///
    /// # Safety
    /// The `memory` and this adapter must outlive the result.
    pub(super) unsafe fn register(
        &self,
        memory: Span,
        access: c_int,
    ) -> Result<Owned<ibv_mr>, Unusable> {
        let (start, len) = (memory.start().cast(), memory.len());
        // SAFETY: the domain is alive, and the caller keeps it and the memory so. The advice changes
        // nothing in this process.
        unsafe {
            let region = (self.verbs.ibv_reg_mr)(self.domain.as_ptr(), start, len, access);
            let region = Owned::new(region, self.verbs.ibv_dereg_mr);
            // libibverbs may have hidden the pages from forked children, which may read a shared buffer.
            let _ = rustix::mm::madvise(start, len, Advice::LinuxDoFork);
            region.map_err(|cause| self.refusal(&format!("register {len} more bytes"), &cause))
        }
    }

    /// The error for a refusal to do `what`. Each object of an adapter takes locked memory.
    pub(super) fn refusal(&self, what: &str, cause: &io::Error) -> Unusable {
        let advice = match (cause.raw_os_error(), getrlimit(Resource::Memlock).current) {
            (Some(libc::EMFILE), _) => "; raise ulimit -n".into(),
            (Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN), Some(limit)) => {
                let limit = limit >> 10;
                format!("; ulimit -l allows {limit} KiB in all, so set it to unlimited")
            }
            _ => String::new(),
        };
        Unusable(format!("{} refuses to {what}: {cause}{advice}", self.port.name()))
    }

    /// Returns the port as it is now, or fails if it is down. A port that has been down may come back with
    /// its address at another place of the table of GIDs, or with another LID.
    pub fn current_port(&self) -> io::Result<Port> {
        let Port { device, number, gid, .. } = &self.port;
        let known = gid.map(|gid| gid.address);
        let ports = ports_of(self.verbs, device, &self.context, self.settings.gid_index, known);
        let is_usable =
            |port: &Port| port.number == *number && port.is_active && port.gid.is_some();
        let port = ports.unwrap_or_default().into_iter().find(is_usable);
        port.ok_or_else(|| io::Error::other(format!("the RDMA port {} is down", self.port)))
    }

    fn id(&self) -> usize {
        self.domain.as_ptr().addr()
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        registrable::drop_registrations_of(self.id());
    }
}
