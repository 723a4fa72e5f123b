//! Bad settings are refused, and ranks that disagree get a verdict.

use byteps_core::{Compression, Config, Elastic, ErrorKind, KVStore, Op, Runtime, Sgd, StoreType};

use crate::job::*;
use crate::support::{PAIR, TWO_HOSTS, assert_fails, pulled};
use crate::toy::{Toy, Trainer, is};
use crate::*;

#[test]
fn text_survives_a_round_trip_and_may_be_typed_loosely() {
    let options = ["none", "int8,feedback", "topk:1e-5,no-feedback,momentum=0.9,seed=7"];
    for text in CODECS.map(|(text, _)| text).into_iter().chain(options) {
        assert_eq!(codec(text).to_string(), text);
    }
    for (text, want) in [
        (" FP16 ", Compression::f16()),
        ("one-bit, Momentum = .9", Compression::one_bit().momentum(0.9)),
        ("top_k=1%", Compression::top_k(0.01)),
        ("2bit", Compression::two_bit(0.5)),
    ] {
        assert_eq!(codec(text), want);
    }
}

#[test]
fn bad_text_is_refused_with_what_is_accepted() {
    for (text, phrase) in [
        ("", "the codecs are none, f16"),
        ("zip\n", "\"zip\\n\" is no compression"),
        ("f16:3", "takes no parameter"),
        ("topk", "as in topk:0.01"),
        ("topk:0,01", "the options are"),
        ("topk:3", "above 0 and under 1"),
        ("randomk:0", "above 0 and under 1"),
        ("topk:nan", "above 0 and under 1"),
        ("2bit:-1", "needs a threshold"),
        ("2bit:inf", "needs a threshold"),
        ("dithering:0", "1 to 127 levels"),
        ("natural:300", "1 to 127 levels"),
        ("dithering:1,feedback", "two levels or more"),
        ("onebit,momentum=1", "at least 0 and under 1"),
        ("onebit,momentum", "as in momentum=0.9"),
        ("onebit,seed=-1", "as in seed=7"),
        ("onebit,feedback=0", "the options are"),
        ("none,momentum=0.9", "no codec"),
    ] {
        assert_fails(text.parse::<Compression>(), ErrorKind::Input, &[phrase]);
    }
}

#[test]
fn bad_parameters_integers_and_extremes_are_refused_and_the_job_goes_on() {
    let check = |bps: Runtime| {
        let (good, bad) = (Compression::int8(), Compression::top_k(2.0));
        fn refused<T: std::fmt::Debug>(result: byteps_core::Result<T>, phrase: &str) {
            assert_fails(result, ErrorKind::Input, &[phrase]);
        }
        refused(
            bps.push_pull("x", &mut [1_f32], Op::Sum.compression(bad)),
            "topk:2.0 needs the fraction",
        );
        refused(
            bps.push_pull("x", &mut [1_i32], Op::Sum.compression(good)),
            "\"x\" is the sum of 1 x i32",
        );
        refused(
            bps.push_pull_async("x", [1_f32], Op::Max.compression(good)),
            "needs a sum or an average",
        );

        let kv = KVStore::new(&bps, StoreType::DistSync).unwrap();
        refused(kv.set_gradient_compression(bad), "needs the fraction");
        kv.init("count", &[7_i64]).and_then(|()| kv.set_gradient_compression(good)).unwrap();
        refused(kv.push("count", &[1_i64]), "is of i64, but the compression int8 needs floating");
        refused(kv.pushpull("count", &[1_i64], &mut [0_i64]), "keep integers in another store");
        assert_eq!(pulled::<i64>(&kv, "count", 1).unwrap(), [7]);

        let builder = || Trainer::builder(&bps, Toy::new(&[("table", &[0_f32; 4])]));
        for (builder, phrase) in [
            (builder().compression(bad), "needs the fraction"),
            (builder().compression_for(is("tabel"), good), "compression_for selects no parameter"),
            (builder().compression(good).elastic(Elastic::easgd()), "cannot go with compression"),
            (
                builder()
                    .kvstore(&kv)
                    .sparse_gradients(is("table"))
                    .compression_for(is("table"), good),
                "rows are not compressed",
            ),
        ] {
            refused(builder.build(Sgd::new(0.1)), phrase);
        }
        bps.barrier().unwrap();
    };
    check(Runtime::start(Config::new()).unwrap());
    TWO_HOSTS.run(check);
}

#[test]
fn ranks_that_disagree_get_a_verdict_on_any_route_and_at_any_size() {
    for job in [PAIR, TWO_HOSTS, Job { servers: 1, ..THREE_AND_ONE }] {
        for len in [3, 20 * LEN] {
            for (usual, odd, phrases) in [
                ("none", "f16", ["no compression", "the compression f16"]),
                ("topk:0.01", "topk:0.02", ["topk:0.01", "topk:0.02"]),
                ("onebit", "onebit,no-feedback", ["onebit", "onebit,no-feedback"]),
                ("int8", "int8,momentum=0.9", ["int8", "another momentum or seed"]),
                ("randomk:0.1", "randomk:0.1,seed=1", ["randomk:0.1", "another momentum or seed"]),
            ] {
                let error = same(job.run(|bps| {
                    let how = Op::Sum.compression(codec(if bps.rank() == 1 { odd } else { usual }));
                    bps.push_pull("fc", &mut vec![1_f32; len], how).map(drop)
                }));
                assert_fails(
                    error,
                    ErrorKind::Mismatch,
                    &[&phrases[..], &["\"fc\"", "rank 1"]].concat(),
                );
            }
        }
    }
}

#[test]
fn so_do_stores_and_trainers_before_anything_is_pushed() {
    let own = |bps: &Runtime| codec(["f16", "onebit"][bps.rank()]);
    for result in PAIR
        .run(|bps| KVStore::new(&bps, StoreType::DistAsync)?.set_gradient_compression(own(&bps)))
    {
        assert_fails(result, ErrorKind::Mismatch, &["set different compressions"]);
    }
    let build = |bps: Runtime| {
        let builder = Trainer::builder(&bps, Toy::new(&[("w", &[0_f32])]));
        builder.compression(own(&bps)).build(Sgd::new(0.1)).map(drop)
    };
    let phrases = ["parameter 'w'", "compression f16 on rank 0", "compression onebit on rank 1"];
    assert_fails(same(PAIR.run(build)), ErrorKind::Mismatch, &phrases);
}
