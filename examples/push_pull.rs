//! Averages a gradient over all ranks.
//!
//! Run it alone, or as `byteps run -n 3 target/release/examples/push_pull`.

use byteps::Op;

fn main() -> byteps::Result<()> {
    let bps = byteps::init()?;
    let rank = bps.rank();

    // In place: the mean of all ranks' gradients, each weighted by its batch size.
    let mut gradient = [rank as f32; 4];
    bps.push_pull("gradient", &mut gradient, Op::Average.weight(32.0))?;

    // In the background: the buffer comes back with the result.
    let pending = bps.push_pull_async("samples", 32_i64, Op::Sum)?;
    let (samples, _) = pending.wait()?;
    println!("rank {rank} of {}: gradient={gradient:?} samples={samples}", bps.size());
    Ok(())
}
