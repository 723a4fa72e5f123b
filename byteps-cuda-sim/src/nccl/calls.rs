//! The functions of `libnccl` that make groups, operators and collectives.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::slice;

use super::arithmetic::DataType;
use super::collective::{Collective, CollectiveKind, Group};
use super::{Code, Communicator, Outcome, SYSTEM_ERROR, call, call_or_fail, finish_call};
use crate::machine::{Machine, Out, Span, machine, require, violation};

const SUM: u32 = 0;
const HOST_IMMEDIATE: u32 = 1;

/// A thread's calls since its outermost `ncclGroupStart`.
struct OpenGroup {
    depth: usize,
    group: Option<Group>,
    error: Option<Code>,
}

thread_local! {
    /// The thread's open group. It has no destructor, so that it still works in exit handlers.
    static OPEN: ManuallyDrop<RefCell<OpenGroup>> =
        const { ManuallyDrop::new(RefCell::new(OpenGroup { depth: 0, group: None, error: None })) };
}

fn with_open<R>(change: impl FnOnce(&mut OpenGroup) -> R) -> R {
    OPEN.with(|open| change(&mut open.borrow_mut()))
}

pub(super) fn is_in_group() -> bool {
    with_open(|open| open.depth > 0)
}

/// Leaves one level of grouping, and keeps the group's first error. Leaving the last level launches
/// the group.
fn end_group(outcome: Outcome) -> Outcome {
    let ended = with_open(|open| {
        require!(open.depth > 0, "no group is open");
        open.depth -= 1;
        open.error = open.error.or(outcome.err());
        (open.depth == 0).then(|| (open.group.take(), open.error.take()))
    });
    match ended {
        None => outcome,
        Some((None, error)) => error.map_or(Ok(()), Err),
        Some((Some(group), Some(error))) => {
            machine().communicator(group.communicator).error.get_or_insert(error);
            Err(error)
        }
        Some((Some(group), None)) => {
            let comm = group.communicator;
            machine().launch(group)?;
            finish_call(comm)
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Code {
    call("ncclGroupStart", || {
        with_open(|open| open.depth += 1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Code {
    call_or_fail("ncclGroupEnd", |fails| end_group(if fails { Err(SYSTEM_ERROR) } else { Ok(()) }))
}

#[unsafe(no_mangle)]
extern "C" fn ncclRedOpCreatePreMulSum(
    operator: Out<u32>,
    scalar: usize,
    data_type: u32,
    residence: u32,
    comm: usize,
) -> Code {
    call("ncclRedOpCreatePreMulSum", || {
        require!(residence == HOST_IMMEDIATE, "a scalar on the device is not simulated");
        // SAFETY: the caller passes one readable value of this type.
        let scalar =
            unsafe { slice::from_raw_parts(scalar as *const u8, DataType::of(data_type).size) };
        let mut machine = machine();
        let handle = machine.new_handle() as u32;
        machine.ready(comm)?.operators.insert(handle, (data_type, scalar.to_vec()));
        operator.set(handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclRedOpDestroy(operator: u32, comm: usize) -> Code {
    call("ncclRedOpDestroy", || {
        let known = machine().ready(comm)?.operators.remove(&operator);
        require!(known.is_some(), "operator {operator} is destroyed or unknown");
        Ok(())
    })
}

/// The arguments that all collectives have.
struct Arguments {
    send: usize,
    receive: usize,
    count: usize,
    data_type: u32,
    operator: u32,
    comm: usize,
    stream: usize,
}

impl Arguments {
    fn call(self, function: &'static str, kind: CollectiveKind) -> Code {
        call_or_fail(function, |fails| {
            with_open(|open| open.depth += 1);
            let added = if fails { Err(SYSTEM_ERROR) } else { self.add_to_group(kind) };
            end_group(added)
        })
    }

    fn add_to_group(&self, kind: CollectiveKind) -> Outcome {
        let mut machine = machine();
        let context = machine.ready(self.comm)?.context;
        machine.require_current(context, "communicator");
        let stream = machine.stream(self.stream);
        // NCCL drops an empty collective before it looks at its buffers.
        if self.count == 0 {
            return Ok(());
        }
        let call = self.checked(&mut machine, kind);
        with_open(|open| {
            let empty = Group { communicator: self.comm, stream, number: 0, calls: Vec::new() };
            let group = open.group.get_or_insert(empty);
            let is_plain = (group.communicator, group.stream) == (self.comm, stream);
            require!(is_plain, "a group over several communicators or streams is not simulated");
            let is_apart = !group.calls.iter().any(|other| call.conflicts_with(other));
            require!(is_apart, "two calls of one group overlap in memory");
            group.calls.push(call);
        });
        Ok(())
    }

    fn checked(&self, machine: &mut Machine, kind: CollectiveKind) -> Collective {
        let comm = machine.communicator(self.comm);
        let Communicator { context, rank, size, .. } = *comm;
        let factor = match comm.operators.get(&self.operator) {
            _ if self.operator == SUM => None,
            Some((data_type, scalar)) if *data_type == self.data_type => Some(scalar.clone()),
            Some(_) => violation!("the operator was made for another data type"),
            None => violation!("operator {} is destroyed or not simulated", self.operator),
        };
        let data_type = DataType::of(self.data_type);
        let len = self.count * data_type.size;
        // Whether this rank sends and receives, how many pieces it gets, and which is its own.
        let (sends, receives, pieces, own) = match kind {
            CollectiveKind::Reduce { root } | CollectiveKind::Broadcast { root }
                if root >= size =>
            {
                violation!("the root is {root}, among {size} ranks")
            }
            CollectiveKind::AllReduce => (true, true, 1, 0),
            CollectiveKind::Reduce { root } => (true, rank == root, 1, 0),
            CollectiveKind::Broadcast { root } => (rank == root, true, 1, 0),
            CollectiveKind::AllGather => (true, true, size, rank),
        };
        let send = sends.then(|| Span::new(self.send, len));
        let receive = receives.then(|| Span::new(self.receive, pieces * len));
        for span in [send, receive].into_iter().flatten() {
            machine.memory.require_on(context, span);
            require!(span.address % data_type.size == 0, "{span:x?} is not aligned");
        }
        if let (Some(send), Some(receive)) = (send, receive) {
            let is_in_place = send.address == receive.address + own * len;
            require!(is_in_place || !send.overlaps(receive), "the buffers overlap, out of place");
        }
        Collective { kind, count: self.count, data_type, factor, send, receive }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllReduce(
    send: usize,
    receive: usize,
    count: usize,
    data_type: u32,
    operator: u32,
    comm: usize,
    stream: usize,
) -> Code {
    Arguments { send, receive, count, data_type, operator, comm, stream }
        .call("ncclAllReduce", CollectiveKind::AllReduce)
}

#[unsafe(no_mangle)]
extern "C" fn ncclReduce(
    send: usize,
    receive: usize,
    count: usize,
    data_type: u32,
    operator: u32,
    root: i32,
    comm: usize,
    stream: usize,
) -> Code {
    Arguments { send, receive, count, data_type, operator, comm, stream }
        .call("ncclReduce", CollectiveKind::Reduce { root: root as usize })
}

#[unsafe(no_mangle)]
extern "C" fn ncclBroadcast(
    send: usize,
    receive: usize,
    count: usize,
    data_type: u32,
    root: i32,
    comm: usize,
    stream: usize,
) -> Code {
    Arguments { send, receive, count, data_type, operator: SUM, comm, stream }
        .call("ncclBroadcast", CollectiveKind::Broadcast { root: root as usize })
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllGather(
    send: usize,
    receive: usize,
    count: usize,
    data_type: u32,
    comm: usize,
    stream: usize,
) -> Code {
    Arguments { send, receive, count, data_type, operator: SUM, comm, stream }
        .call("ncclAllGather", CollectiveKind::AllGather)
}
