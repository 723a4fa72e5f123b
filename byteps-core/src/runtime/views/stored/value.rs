//! What a rank holds of one stored value that outlives its views.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::lock;
use crate::plan::{Action, CopyId, MemberId, Partition, Rule, Signature};
use crate::runtime::handle::Runtime;
use crate::store::{HeldChunks, StoredPiece};
use crate::tensor::values::{Layout, Values};

/// A stored value's name, which is the same in all views.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ValueName {
    pub namespaces: Vec<String>,
    pub name: String,
}

impl ValueName {
    pub fn new(bps: &Runtime, name: &str) -> Self {
        Self { namespaces: bps.namespace.path.clone(), name: name.into() }
    }

    /// Returns a handle to the value's namespace in `view`.
    pub fn namespace_in(&self, view: &Runtime) -> Runtime {
        let root = Runtime::at_root(view.inner.clone(), view.membership.clone());
        self.namespaces.iter().fold(root, |parent, name| parent.namespace(name))
    }

    pub fn first_copy(&self) -> CopyId {
        CopyId::first(xxh3_64(format!("{}.{}", self.namespaces.join("."), self.name).as_bytes()))
    }
}

/// Which ranks hold a value.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Holders {
    /// Every rank holds the whole value, as one chunk. This is for values that all ranks update together.
    All,
    /// Two ranks hold each chunk. This is for values that each rank updates by itself.
    Two,
}

/// A rank that holds a chunk, and the index of the copy that the chunk belongs to there.
#[derive(Clone, Copy)]
pub(super) struct Holder {
    pub rank: MemberId,
    pub copy: usize,
}

/// How new some chunks are. The higher version wins when a view's values are restored.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Version {
    /// For `Holders::Two`, the view in which the chunks were served.
    pub view: u32,
    /// For `Holders::All`, how many rounds of pushes have ended.
    pub rounds: u64,
    /// Whether the last of those rounds was skipped, because a rank's push was refused.
    pub was_skipped: bool,
}

#[derive(Clone)]
pub(crate) struct Holding {
    pub version: Version,
    pub chunks: Arc<Mutex<HeldChunks>>,
}

/// One rank's part of a stored value.
pub(crate) struct SurvivingValue {
    pub name: ValueName,
    pub layout: Layout,
    pub holders: Holders,
    /// The chunks that this rank holds, the newest last. It keeps older ones until all ranks are known to
    /// have theirs for the new view. The list is empty until the value has been set, and once it is lost.
    pub(super) holdings: Vec<Holding>,
    partition: Partition,
}

impl SurvivingValue {
    pub fn new(bps: &Runtime, name: ValueName, layout: Layout, holders: Holders) -> Self {
        let rule = Rule::Store { action: Action::Load, check: 0 };
        let signature = Signature::new(layout.bytes() as u64, layout.dtype, rule);
        let partition = Partition::new(signature, bps.view().chunk_bytes, 1);
        Self { name, layout, holders, holdings: Vec::new(), partition }
    }

    pub(super) fn parts(&self) -> usize {
        if self.holders == Holders::All { 1 } else { self.partition.parts() }
    }

    /// The bytes of the value that are in chunk `part`.
    pub(super) fn range(&self, part: usize) -> Range<usize> {
        match self.holders {
            Holders::All => 0..self.layout.bytes(),
            Holders::Two => self.partition.range(part),
        }
    }

    /// For each chunk, the ranks that hold it in `view`.
    pub(super) fn holders_in(&self, view: &Runtime) -> Vec<Vec<Holder>> {
        let (first, roster) = (self.name.first_copy(), &view.view().roster);
        match self.holders {
            Holders::All => vec![(0..view.size()).map(|rank| Holder { rank, copy: 0 }).collect()],
            Holders::Two => {
                let copies = [first].into_iter().chain(first.second(roster));
                let holder = |copy: CopyId, part| Holder {
                    rank: copy.owner(roster, part),
                    copy: copy.index(),
                };
                let of_part = |part| copies.clone().map(|copy| holder(copy, part)).collect();
                (0..self.parts()).map(of_part).collect()
            }
        }
    }

    /// The chunks that this rank holds now. Fails if the value has been lost.
    pub fn holding(&mut self) -> Result<&mut Holding> {
        let ValueName { namespaces, name } = &self.name;
        self.holdings.last_mut().ok_or_else(|| {
            let name = format!("{}.{name}", namespaces.join("."));
            let message = format_args!(
                "every copy of a part of the stored value {name:?} is lost; start the job again, from a \
                 checkpoint"
            );
            Error::loss(&[], message)
        })
    }

    /// Makes an empty set of chunks. For `Holders::Two`, the lanes of `view` serve it from now on, and this
    /// rank must have used the value's name in that view.
    pub(super) fn new_chunks(&self, view: &Runtime) -> Result<Arc<Mutex<HeldChunks>>> {
        if self.holders == Holders::All {
            return Ok(Arc::new(HeldChunks::new(0, self.layout).into()));
        }
        let entry = self.name.namespace_in(view).name_entry(&self.name.name)?;
        let declaration = entry.declaration.get().expect("the caller has used the name");
        let chunks = Arc::new(HeldChunks::new(declaration.key, self.layout).into());
        view.node().shards.serve(declaration.key, &chunks);
        Ok(chunks)
    }

    /// Takes this rank's chunks of the first `value`, whose name it must have used in `view`.
    pub fn set(&mut self, view: &Runtime, value: Values<'_>) -> Result<()> {
        let chunks = self.new_chunks(view)?;
        for (part, holders) in self.holders_in(view).into_iter().enumerate() {
            if let Some(holder) = holders.iter().find(|holder| holder.rank == view.rank()) {
                lock(&chunks).add(holder.copy, part, &value.as_bytes()[self.range(part)])?;
            }
        }
        let version = match self.holders {
            Holders::All => Version::default(),
            Holders::Two => Version { view: view.view_number(), ..Version::default() },
        };
        self.holdings = vec![Holding { version, chunks }];
        Ok(())
    }

    /// Replaces this rank's chunks of one array, such as an optimizer's moment, by those of `whole`.
    pub fn load(&mut self, piece: StoredPiece, updates: i64, whole: &[u8]) -> Result<()> {
        let chunks = self.holding()?.chunks.clone();
        let mut chunks = lock(&chunks);
        let mut parts = chunks.parts().into_iter();
        parts.try_for_each(|part| chunks.load(part, piece, updates, &whole[self.range(part)]))
    }
}
