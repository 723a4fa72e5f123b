//! Streams and events.

use super::{Code, NOT_READY, Outcome, call};
use crate::machine::{Event, Mark, Out, Span, Work, machine, require, violation, wait_until};

const NON_BLOCKING: u32 = 1;

pub(super) fn wait_for(mark: Mark) -> Outcome {
    wait_until(|machine| machine.reach(mark));
    Ok(())
}

fn end_of(stream: usize) -> Mark {
    let mut machine = machine();
    let stream = machine.stream(stream);
    machine.mark(stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) -> Code {
    call("cuCtxGetStreamPriorityRange", || {
        machine().current();
        let answers = [(least, 0), (greatest, -5)].into_iter();
        answers.filter(|(out, _)| out.is_wanted()).try_for_each(|(out, value)| out.set(value))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<usize>, flags: u32) -> Code {
    call("cuStreamCreate", || stream.set(machine().create_stream(flags != NON_BLOCKING, false)))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(stream: Out<usize>, flags: u32, _priority: i32) -> Code {
    call("cuStreamCreateWithPriority", || {
        stream.set(machine().create_stream(flags != NON_BLOCKING, true))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: usize) -> Code {
    call("cuStreamDestroy_v2", || {
        require!(stream > 2, "a default stream cannot be destroyed");
        let mut machine = machine();
        let stream = machine.stream(stream);
        machine.streams[stream].is_destroyed = true;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: usize) -> Code {
    call("cuStreamQuery", || {
        let mark = end_of(stream);
        if machine().reach(mark) { Ok(()) } else { Err(NOT_READY) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: usize) -> Code {
    call("cuStreamSynchronize", || wait_for(end_of(stream)))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: usize, event: usize, _flags: u32) -> Code {
    call("cuStreamWaitEvent", || {
        let mut machine = machine();
        let stream = machine.stream(stream);
        if let Some(mark) = machine.event(event).mark {
            machine.enqueue(stream, Work::Wait(mark));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitValue32_v2(stream: usize, at: usize, value: u32, flags: u32) -> Code {
    call("cuStreamWaitValue32_v2", || {
        let is_met: fn(u32, u32) -> bool = match flags {
            0 => |found, value| found.wrapping_sub(value) as i32 >= 0,
            1 => |found, value| found == value,
            2 => |found, value| found & value != 0,
            _ => violation!("not every GPU supports the flags {flags:#x}"),
        };
        require!(at.is_multiple_of(4), "{at:#x} is not aligned");
        let mut machine = machine();
        let stream = machine.stream(stream);
        let at = machine.memory.unmap(machine.current(), Span::new(at, 4));
        machine.enqueue(stream, Work::WaitValue { at, value, is_met });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<usize>, _flags: u32) -> Code {
    call("cuEventCreate", || {
        let mut machine = machine();
        let context = machine.current();
        let handle = machine.new_handle();
        machine.events.insert(handle, Event { context, mark: None, not_ready_polls: 0 });
        event.set(handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: usize, stream: usize) -> Code {
    call("cuEventRecord", || {
        let mark = Some(end_of(stream));
        let mut machine = machine();
        let not_ready_polls = machine.not_ready_polls();
        let event = machine.own_event(event);
        event.mark = mark;
        event.not_ready_polls = not_ready_polls;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: usize) -> Code {
    call("cuEventQuery", || {
        let mut machine = machine();
        let event = machine.own_event(event);
        if event.not_ready_polls > 0 {
            event.not_ready_polls -= 1;
            return Err(NOT_READY);
        }
        if event.mark.is_none_or(|mark| machine.reach(mark)) { Ok(()) } else { Err(NOT_READY) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: usize) -> Code {
    call("cuEventSynchronize", || {
        let mut machine = machine();
        let event = machine.own_event(event);
        event.not_ready_polls = 0;
        let mark = event.mark;
        drop(machine);
        mark.map_or(Ok(()), wait_for)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: usize) -> Code {
    call("cuEventDestroy_v2", || {
        let mut machine = machine();
        machine.own_event(event);
        machine.events.remove(&event);
        Ok(())
    })
}
