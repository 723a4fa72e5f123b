//! The order of every stage: higher priority first, then older first.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;

pub(crate) struct Queue<T> {
    heap: BinaryHeap<Entry<T>>,
    pushed: u64,
}

struct Entry<T> {
    order: (i32, Reverse<u64>),
    task: T,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        Self { heap: BinaryHeap::new(), pushed: 0 }
    }

    pub fn push(&mut self, priority: i32, task: T) {
        self.pushed += 1;
        self.heap.push(Entry { order: (priority, Reverse(self.pushed)), task });
    }

    pub fn pop(&mut self) -> Option<T> {
        self.heap.pop().map(|entry| entry.task)
    }

    pub fn first(&self) -> Option<&T> {
        self.heap.peek().map(|entry| &entry.task)
    }

    /// Works on the first task, which keeps its place.
    pub fn with_first<R>(&mut self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.heap.peek_mut().map(|mut entry| work(&mut entry.task))
    }
}

impl<T> Ord for Entry<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.order.cmp(&other.order)
    }
}

impl<T> PartialOrd for Entry<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for Entry<T> {
    fn eq(&self, other: &Self) -> bool {
        self.order == other.order
    }
}

impl<T> Eq for Entry<T> {}
