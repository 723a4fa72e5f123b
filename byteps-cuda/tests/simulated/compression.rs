//! Compressed tensors in GPU memory, which the codecs meet on the host.

use byteps_core::{Compression, InPlace, KVStore, Op, StoreType};

use crate::cases::Place;
use crate::job::*;
use crate::rank::as_rank;

#[test]
fn a_tensor_on_a_gpu_gets_the_same_as_one_on_the_host() {
    as_rank(|bps, device| {
        // Small whole numbers and equal weights, so that NCCL's order of additions does not matter.
        let given = |round: usize| -> Vec<f32> {
            (0..50_000).map(|at| ((at * (3 + bps.rank()) + round) % 17) as f32 - 8.0).collect()
        };
        for text in ["f16", "topk:0.1", "onebit,momentum=0.5"] {
            for (round, op) in (0..).zip([Op::Sum, Op::Sum, Op::Average, Op::Average]) {
                let how = op.weight(4.0).compression(text.parse().unwrap());
                let (mut got, mut want) = (device.put(given(round)), given(round));
                bps.push_pull("on the GPU", &mut got, how).unwrap();
                bps.push_pull("on the host", &mut want, how).unwrap();
                assert!(device.take(got) == want, "{text}, round {round}");
            }
        }
        let kv = KVStore::new(bps, StoreType::DistDeviceSync).unwrap();
        kv.init(0, &[0_f32; 2])
            .and_then(|()| kv.set_gradient_compression(Compression::two_bit(1.0)))
            .unwrap();
        let mut values = device.put(vec![0.5_f32, -3.0]);
        kv.pushpull(0, InPlace, &mut values).unwrap();
        assert_eq!(device.take(values), [0.0, -(bps.size() as f32)]);
    });
    let without_nccl = Job { env: &[("BYTEPS_NCCL", "0")], ..TWO_BY_TWO };
    for (seed, job) in
        (0..).zip([ONE_HOST, Job { servers: 1, ..TWO_BY_TWO }, LONE_GPUS, without_nccl])
    {
        Job { seed, ..job }.run();
    }
}
