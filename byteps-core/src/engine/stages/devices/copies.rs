//! COPYD2H or COPYH2D for one device: chunks pass between the device and their tensor's copy in
//! host memory through a few pinned buffers. A buffer waits only for the device, never for another
//! rank, so one always becomes free.

use std::collections::VecDeque;
use std::sync::Arc;

use bytemuck::Zeroable;

use crate::collective::queue::Queue;
use crate::engine::operation::NameId;
use crate::engine::operations::Operations;
use crate::error::Result;
use crate::tensor::Span;
use crate::tensor::device::{Device, Stream};
use crate::trace::stage::Stage;
use crate::trace::stage::StageEvent::Starts;

const BUFFERS: usize = 4;

/// The size of one pinned buffer. Many chunks share a buffer, so that they share the CUDA driver
/// calls for a copy and its event.
const BUFFER_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(4096))]
struct Page([u8; 4096]);

/// A chunk to copy, and how many of its bytes already have a place in pinned buffers.
struct ChunkCopy {
    id: NameId,
    part: usize,
    started: usize,
}

/// A chunk, or part of one, in a pinned buffer. The `BufferedPiece`s of one buffer lie end to end.
struct BufferedPiece {
    mirror: Span,
    /// The tensor and the index of the chunk that this `BufferedPiece` completes, if it holds a
    /// chunk's last bytes.
    completes: Option<(NameId, usize)>,
}

pub(super) struct Copies {
    /// The direction of the copies: `Stage::CopyToHost` or `Stage::CopyToDevice`.
    pub stage: Stage,
    device: Arc<dyn Device>,
    stream: Option<Box<dyn Stream>>,
    _pages: Vec<Page>,
    buffers: Span,
    /// The error from pinning (page-locking) the host buffers, if that failed.
    pub pin_error: Option<String>,
    queue: Queue<ChunkCopy>,
    /// How many pinned buffers have been filled, and how many emptied. The buffers are used
    /// round-robin.
    filled: usize,
    emptied: usize,
    contents: [Vec<BufferedPiece>; BUFFERS],
    copied: VecDeque<(NameId, usize)>,
    pub bytes: u64,
}

impl Copies {
    pub fn new(stage: Stage, device: Arc<dyn Device>) -> Result<Self> {
        let stream = Some(device.stream()?);
        let mut pages = vec![Page::zeroed(); BUFFERS * BUFFER_BYTES / size_of::<Page>()];
        let buffers = Span::new(pages.as_mut_ptr().cast(), BUFFERS * BUFFER_BYTES);
        // SAFETY: `Device::pin` requires the memory to stay allocated until it is unpinned, and
        // `Copies::drop` unpins the pages before they are freed.
        let pinned = unsafe { device.pin(buffers.start(), buffers.len()) };
        Ok(Self {
            stage,
            device,
            stream,
            _pages: pages,
            buffers,
            pin_error: pinned.err().map(|error| error.to_string()),
            queue: Queue::new(),
            filled: 0,
            emptied: 0,
            contents: Default::default(),
            copied: VecDeque::new(),
            bytes: 0,
        })
    }

    /// Queues a chunk's copy. No other stage may use the chunk, on the device or in host memory,
    /// until `poll_copied` returns it.
    pub fn push(&mut self, id: NameId, part: usize, priority: i32) {
        self.queue.push(priority, ChunkCopy { id, part, started: 0 });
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
        self.stage == Stage::CopyToHost
    }

    /// Finishes the chunks in the pinned buffers whose device copies have ended, and starts copying
    /// queued chunks through the free buffers. Returns whether it did either.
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
        let buffer = self.buffer(self.emptied);
        let is_download = self.is_download();
        let mut offset = 0;
        for BufferedPiece { mirror, completes } in self.contents[self.emptied % BUFFERS].drain(..) {
            if is_download {
                // SAFETY: `poll` has seen the device finish with the pinned buffer, and
                // `Copies::push` requires that no other stage uses the chunk until `poll_copied`
                // returns it.
                unsafe { mirror.copy_from(buffer.slice(offset..offset + mirror.len())) };
            }
            offset += mirror.len();
            if let Some(chunk) = completes {
                self.copied.push_back(chunk);
            }
        }
        self.emptied += 1;
    }

    fn fill(&mut self, operations: &Operations) -> Result<()> {
        let buffer = self.buffer(self.filled);
        let stage = self.stage;
        // Ranges that are adjacent on the device are merged into one copy, which starts at
        // `run_start` in the buffer and at `run_address` on the device.
        let (mut used, mut run_start, mut run_address) = (0, 0, 0);
        while used < BUFFER_BYTES {
            let next = self.queue.with_first(|ChunkCopy { id, part, started }| {
                let operation = &operations[*id];
                let start = *started;
                let chunk = operation.chunk(*part);
                if start == 0 {
                    operation.trace(*part, &[Starts(stage)]);
                }
                *started = chunk.len().min(start + BUFFER_BYTES - used);
                let completes = (*started == chunk.len()).then_some((*id, *part));
                let piece = BufferedPiece { mirror: chunk.slice(start..*started), completes };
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
                // SAFETY: no copy uses this part of the pinned buffer yet, and `Copies::push`
                // requires that no other stage uses the chunk until `poll_copied` returns it.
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
        let is_download = self.is_download();
        let bytes = host.len();
        let Some(stream) = self.stream.as_mut().filter(|_| bytes > 0) else { return Ok(()) };
        self.bytes += bytes as u64;
        // SAFETY: both ranges stay valid and otherwise unwritten, as `Stream` requires. The pinned
        // buffer is not reused, nor the operation ended, before the stream has passed the next
        // `Stream::mark`, or `drain` has waited for its copies.
        unsafe {
            if is_download {
                stream.copy_to_host(address, host.start(), bytes)
            } else {
                stream.copy_to_device(host.start(), address, bytes)
            }
        }
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        self.drain();
        if self.pin_error.is_none() {
            // SAFETY: `new` pinned the buffers, and `drain` has waited for every copy that used
            // them.
            unsafe { self.device.unpin(self.buffers.start()) };
        }
    }
}
