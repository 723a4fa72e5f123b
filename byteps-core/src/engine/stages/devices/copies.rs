//! COPYD2H or COPYH2D for one device: chunks pass between the device and their tensor's mirror
//! through a few pinned buffers. A buffer waits only for the device, so there is always one to come.

use std::collections::VecDeque;
use std::sync::Arc;

use bytemuck::Zeroable;

use crate::collective::queue::Queue;
use crate::engine::operation::NameId;
use crate::engine::operations::Operations;
use crate::error::Result;
use crate::tensor::Span;
use crate::tensor::device::{Device, Stream};
use crate::trace::stage::Event::Starts;
use crate::trace::stage::Stage;

const BUFFERS: usize = 4;

/// Many chunks share a buffer, so that they share the driver calls for a copy and its mark.
const BUFFER_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(4096))]
struct Page([u8; 4096]);

/// A chunk, and how much of it is already in buffers.
struct Transfer {
    id: NameId,
    part: usize,
    started: usize,
}

/// What lies in a buffer, one after another.
struct Piece {
    mirror: Span,
    /// The chunk that it completes.
    completes: Option<(NameId, usize)>,
}

pub(super) struct Copies {
    /// `Stage::CopyToHost` or `Stage::CopyToDevice`.
    stage: Stage,
    device: Arc<dyn Device>,
    stream: Option<Box<dyn Stream>>,
    _pages: Vec<Page>,
    buffers: Span,
    /// Why the buffers are not pinned.
    pub refusal: Option<String>,
    queue: Queue<Transfer>,
    /// Buffers are used in turn. These count how many have been filled and emptied.
    filled: usize,
    emptied: usize,
    contents: [Vec<Piece>; BUFFERS],
    copied: VecDeque<(NameId, usize)>,
    pub bytes: u64,
}

impl Copies {
    pub fn new(stage: Stage, device: Arc<dyn Device>) -> Result<Self> {
        let stream = Some(device.stream()?);
        let mut pages = vec![Page::zeroed(); BUFFERS * BUFFER_BYTES / size_of::<Page>()];
        let buffers = Span::new(pages.as_mut_ptr().cast(), BUFFERS * BUFFER_BYTES);
        // SAFETY: `drop` unpins the pages before they are freed.
        let pinned = unsafe { device.pin(buffers.start(), buffers.len()) };
        Ok(Self {
            stage,
            device,
            stream,
            _pages: pages,
            buffers,
            refusal: pinned.err().map(|error| error.to_string()),
            queue: Queue::new(),
            filled: 0,
            emptied: 0,
            contents: Default::default(),
            copied: VecDeque::new(),
            bytes: 0,
        })
    }

    /// No other stage may use the chunk, on the device or in the mirror, until it is `copied`.
    pub fn push(&mut self, id: NameId, part: usize, priority: i32) {
        self.queue.push(priority, Transfer { id, part, started: 0 });
    }

    pub fn poll_copied(&mut self) -> Option<(NameId, usize)> {
        self.copied.pop_front()
    }

    pub fn is_busy(&self) -> bool {
        self.emptied < self.filled
    }

    /// Waits for the copies under way, and starts no more.
    pub fn drain(&mut self) {
        self.stream = None;
    }

    fn buffer(&self, turn: usize) -> Span {
        let start = turn % BUFFERS * BUFFER_BYTES;
        self.buffers.slice(start..start + BUFFER_BYTES)
    }

    fn is_download(&self) -> bool {
        matches!(self.stage, Stage::CopyToHost)
    }

    /// Returns whether a buffer was filled or emptied.
    pub fn poll(&mut self, operations: &Operations) -> Result<bool> {
        let before = (self.filled, self.emptied);
        while self.is_busy()
            && self.stream.as_mut().map_or(Ok(false), |stream| stream.poll_mark())?
        {
            self.empty();
        }
        while self.filled - self.emptied < BUFFERS && self.queue.first().is_some() {
            self.fill(operations)?;
        }
        Ok((self.filled, self.emptied) != before)
    }

    fn empty(&mut self) {
        let (buffer, is_download, mut offset) = (self.buffer(self.emptied), self.is_download(), 0);
        for Piece { mirror, completes } in self.contents[self.emptied % BUFFERS].drain(..) {
            if is_download {
                // SAFETY: the device has finished with the buffer, and the chunk is this stage's.
                unsafe { mirror.copy_from(buffer.slice(offset..offset + mirror.len())) };
            }
            offset += mirror.len();
            self.copied.extend(completes);
        }
        self.emptied += 1;
    }

    fn fill(&mut self, operations: &Operations) -> Result<()> {
        let (buffer, stage) = (self.buffer(self.filled), self.stage);
        // Pieces that are neighbours on the device make one copy: from `run_start` in the buffer.
        let (mut used, mut run_start, mut run_address) = (0, 0, 0);
        while used < BUFFER_BYTES {
            let next = self.queue.with_first(|Transfer { id, part, started }| {
                let (operation, start) = (&operations[*id], *started);
                let chunk = operation.chunk(*part);
                if start == 0 {
                    operation.trace(*part, &[Starts(stage)]);
                }
                *started = chunk.len().min(start + BUFFER_BYTES - used);
                let completes = (*started == chunk.len()).then_some((*id, *part));
                let piece = Piece { mirror: chunk.slice(start..*started), completes };
                (piece, operation.address(*part) + start as u64)
            });
            let Some((piece, address)) = next else { break };
            if piece.completes.is_some() {
                self.queue.pop();
            }
            if address != run_address + (used - run_start) as u64 {
                self.copy(buffer.slice(run_start..used), run_address)?;
                (run_start, run_address) = (used, address);
            }
            if !self.is_download() {
                // SAFETY: no copy uses this part of the buffer yet, and the chunk is this stage's.
                unsafe { buffer.slice(used..used + piece.mirror.len()).copy_from(piece.mirror) };
            }
            used += piece.mirror.len();
            self.contents[self.filled % BUFFERS].push(piece);
        }
        self.copy(buffer.slice(run_start..used), run_address)?;
        self.filled += 1;
        self.stream.as_mut().map_or(Ok(()), |stream| stream.mark())
    }

    fn copy(&mut self, host: Span, address: u64) -> Result<()> {
        let (is_download, bytes) = (self.is_download(), host.len());
        let Some(stream) = self.stream.as_mut().filter(|_| bytes > 0) else { return Ok(()) };
        self.bytes += bytes as u64;
        // SAFETY: the buffer is not used again, nor the operation ended, before the next mark is
        // passed or the stream is drained.
        unsafe {
            match is_download {
                true => stream.copy_to_host(address, host.start(), bytes),
                false => stream.copy_to_device(host.start(), address, bytes),
            }
        }
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        self.drain();
        if self.refusal.is_none() {
            // SAFETY: the buffers were pinned, and the stream is drained.
            unsafe { self.device.unpin(self.buffers.start()) };
        }
    }
}
