//! Gives every stored chunk to the ranks that hold it in a new view.
//!
//! The ranks tell each other what they hold. From that, each works out the same list of moves, and one
//! all-to-all carries the chunks. A rank drops its older chunks only after a barrier, so a further loss
//! meanwhile finds each chunk in either its old place or its new one.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::value::{Holder, Holders, Holding, SurvivingValue, ValueName, Version};
use crate::error::Result;
use crate::runtime::handle::Runtime;
use crate::tensor::values::Layout;
use crate::{Op, lock};

/// What one rank holds of one value.
#[derive(Serialize, Deserialize)]
struct Inventory {
    name: ValueName,
    layout: Layout,
    holders: Holders,
    /// The version of each holding, and the indices of its chunks.
    holdings: Vec<(Version, Vec<usize>)>,
}

/// Where the newest version of a chunk is.
#[derive(Clone)]
struct Source {
    version: Version,
    /// The ranks that have that version.
    ranks: Vec<usize>,
}

/// One chunk's way from a rank that has its newest version to a rank that must hold it.
struct Move {
    part: usize,
    version: Version,
    from: usize,
    to: Holder,
}

/// The restoring of one value on this rank.
struct Restoration {
    value: Arc<Mutex<SurvivingValue>>,
    /// The holdings that this rank has told the others of.
    old: Vec<Holding>,
    /// The moves from and to this rank, or `None` if no rank has some chunk.
    moves: Option<Vec<Move>>,
}

/// Restores all stored values in a `view` that has just formed. All its ranks must call it.
pub(in crate::runtime::views) fn restore(view: &Runtime) -> Result<()> {
    let catalogue = view.catalogue();
    let _only_restore = lock(&catalogue.restoring);
    if catalogue.view.fetch_max(view.view_number(), SeqCst) > view.view_number() {
        return Ok(());
    }
    let followers = lock(&catalogue.followers).clone();
    followers.iter().try_for_each(|follower| follower.leave_view(view))?;

    let values = Vec::from_iter(lock(&catalogue.values).values().cloned());
    let bps = view.namespace("restoring");
    let mut count = values.len() as i64;
    bps.push_pull("count", &mut count, Op::Max)?;
    if count > 0 {
        let restorations = plan(&bps, &values)?;
        use_names(&bps, &restorations)?;
        move_chunks(&bps, &restorations)?;
        bps.barrier()?;
        for Restoration { value, moves, .. } in restorations {
            let holdings = &mut lock(&value).holdings;
            // A value that lacks a chunk is lost as a whole. Of any other, the newest holding stays.
            let newest = holdings.pop().filter(|_| moves.is_some());
            *holdings = Vec::from_iter(newest);
        }
    }
    followers.iter().try_for_each(|follower| follower.enter_view(view))
}

/// Exchanges the ranks' inventories, and plans the restoring of every value that any rank knows of.
fn plan(bps: &Runtime, values: &[Arc<Mutex<SurvivingValue>>]) -> Result<Vec<Restoration>> {
    let (mut own, mut old) = (Vec::new(), BTreeMap::new());
    for value in values {
        let SurvivingValue { name, layout, holders, holdings, .. } = &*lock(value);
        old.insert(name.clone(), holdings.clone());
        let holdings =
            holdings.iter().map(|one| (one.version, lock(&one.chunks).parts())).collect();
        own.push(Inventory { name: name.clone(), layout: *layout, holders: *holders, holdings });
    }
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for (rank, inventories) in bps.all_gather_values("inventories", &own)?.into_iter().enumerate() {
        for inventory in inventories {
            by_name.entry(inventory.name.clone()).or_default().push((rank, inventory));
        }
    }
    let mut restorations = Vec::new();
    for (index, (name, inventories)) in by_name.into_iter().enumerate() {
        let (_, Inventory { layout, holders, .. }) = inventories[0];
        let old = old.remove(&name).unwrap_or_default();
        let value = bps.add_surviving_value(SurvivingValue::new(bps, name, layout, holders));
        let moves = plan_moves(bps, &lock(&value), &inventories, index);
        restorations.push(Restoration { value, old, moves });
    }
    Ok(restorations)
}

/// Lists the moves of a value's chunks from and to this rank, or returns `None` if no rank has some chunk.
/// `turn` spreads the sending over the ranks that have the same version.
fn plan_moves(
    bps: &Runtime,
    value: &SurvivingValue,
    inventories: &[(usize, Inventory)],
    turn: usize,
) -> Option<Vec<Move>> {
    let mut sources: Vec<Option<Source>> = vec![None; value.parts()];
    for (rank, inventory) in inventories {
        for (version, parts) in &inventory.holdings {
            for &part in parts {
                match sources.get_mut(part)? {
                    Some(known) if known.version > *version => {}
                    Some(known) if known.version == *version => known.ranks.push(*rank),
                    source => *source = Some(Source { version: *version, ranks: vec![*rank] }),
                }
            }
        }
    }
    let mut moves = Vec::new();
    for (part, (source, holders)) in sources.into_iter().zip(value.holders_in(bps)).enumerate() {
        let Source { version, ranks } = source?;
        for to in holders {
            let from = match value.holders {
                Holders::All if ranks.contains(&to.rank) => continue,
                Holders::All => ranks[(turn + to.rank) % ranks.len()],
                // The two old copies may differ by the pushes that were under way, and the new ones
                // must not.
                Holders::Two => ranks[(turn + part) % ranks.len()],
            };
            if [from, to.rank].contains(&bps.rank()) {
                moves.push(Move { part, version, from, to });
            }
        }
    }
    Some(moves)
}

/// Makes an empty operation on the name of each value that lanes serve, which gives the name its number.
fn use_names(bps: &Runtime, restorations: &[Restoration]) -> Result<()> {
    let mut operations = Vec::new();
    for Restoration { value, .. } in restorations {
        let value = lock(value);
        if value.holders == Holders::Two {
            let namespace = value.name.namespace_in(bps);
            operations.push(namespace.push_pull_async(&value.name.name, [0_u8; 0], Op::Max)?);
        }
    }
    operations.into_iter().try_for_each(|operation| operation.wait().map(drop))
}

/// Sends and receives the chunks, and adds those that have come to this rank's holdings.
fn move_chunks(bps: &Runtime, restorations: &[Restoration]) -> Result<()> {
    let mut outgoing = vec![Vec::new(); bps.size()];
    for Restoration { old, moves, .. } in restorations {
        for one in moves.iter().flatten().filter(|one| one.from == bps.rank()) {
            if let Some(holding) = old.iter().find(|holding| holding.version == one.version) {
                lock(&holding.chunks).encode(one.part, &mut outgoing[one.to.rank])?;
            }
        }
    }
    let incoming = all_to_all_bytes(bps, outgoing)?;
    let mut unread: Vec<&[u8]> = incoming.iter().map(Vec::as_slice).collect();
    for Restoration { value, moves, .. } in restorations {
        let Some(moves) = moves else { continue };
        let value = &mut *lock(value);
        let arrived = Vec::from_iter(moves.iter().filter(|one| one.to.rank == bps.rank()));
        let version = match (value.holders, arrived.first()) {
            (Holders::All, None) => continue,
            (Holders::All, Some(whole)) => whole.version,
            (Holders::Two, _) => Version { view: bps.view_number(), ..Version::default() },
        };
        let chunks = value.new_chunks(bps)?;
        for one in arrived {
            let len = value.range(one.part).len() / value.layout.dtype.size();
            lock(&chunks).decode(one.to.copy, one.part, len, &mut unread[one.from])?;
        }
        value.holdings.push(Holding { version, chunks });
    }
    Ok(())
}

/// Sends `outgoing[r]` to rank `r`, and returns what each rank has sent to this one.
fn all_to_all_bytes(bps: &Runtime, mut outgoing: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
    let own = std::mem::take(&mut outgoing[bps.rank()]);
    let lengths: Vec<_> = outgoing.iter().map(|bytes| bytes.len() as i64).collect();
    let all_lengths = bps.all_gather("lengths", &lengths)?;
    let to_this_rank = all_lengths.iter().skip(bps.rank()).step_by(bps.size());
    let mut incoming: Vec<Vec<u8>> = to_this_rank.map(|&len| vec![0; len as usize]).collect();
    let mut batch = bps.batch();
    for (rank, (out, back)) in outgoing.iter().zip(&mut incoming).enumerate() {
        if !out.is_empty() {
            batch.send(&out[..], rank, 0)?;
        }
        if !back.is_empty() {
            batch.recv(back, rank, 0)?;
        }
    }
    batch.run()?;
    incoming[bps.rank()] = own;
    Ok(incoming)
}
