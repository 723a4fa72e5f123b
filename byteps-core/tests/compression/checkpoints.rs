//! Residuals, momentum and the random codecs' counts are part of a checkpoint.

use std::path::{Path, PathBuf};

use byteps_core::{Adam, Config, Element, KVStore, Result, Runtime, Sgd, StoreType, f16};

use crate::job::*;
use crate::processes::{Processes, as_member};
use crate::support::{adder, noise, pulled};
use crate::toy::Trainer;
use crate::trainer::{gradients, model};
use crate::*;

/// The trainers to test: where the optimizer runs, and the compression.
const TRAINERS: [(&str, &str); 6] = [
    ("ranks", "topk:0.05,momentum=0.5"),
    ("ranks", "dithering:3"),
    ("ranks", "2bit:0.2"),
    ("store", "onebit"),
    ("store", "randomk:0.2"),
    ("store", "2bit:0.2,momentum=0.5"),
];

/// Returns the model's hash after 6 steps, resuming from `from` if there is such a file. It saves
/// to `to` after 3.
fn train(
    bps: &Runtime,
    (place, text): (&str, &str),
    len: usize,
    [from, to]: [Option<&Path>; 2],
) -> Result<u64> {
    let builder = Trainer::builder(bps, model(len)).compression(codec(text));
    let store = KVStore::new(bps, StoreType::DistSync)?;
    let mut trainer =
        if place == "store" { builder.kvstore(&store) } else { builder }.build(Adam::new(0.1))?;
    if let Some(from) = from {
        // The load must discard the residuals of these steps.
        trainer.step(gradients(bps, trainer.model()), 1)?;
        trainer.load(from)?;
    }
    while trainer.steps() < 6 {
        trainer.step(gradients(bps, trainer.model()), 1 + bps.rank())?;
        to.filter(|_| trainer.steps() == 3).map_or(Ok(()), |to| trainer.save(to))?;
    }
    trainer.parameter_hash()
}

#[test]
fn a_trainer_resumes_with_the_same_bits_under_other_chunks_and_servers() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (trainer, job) in
        TRAINERS.into_iter().flat_map(|t| [ONE_HOST, THREE_AND_ONE].map(|job| (t, job)))
    {
        let run =
            |job: Job, files| same(job.run(|bps| train(&bps, trainer, 3 * LEN, files))).unwrap();
        let want = run(job, [None; 2]);
        assert_eq!(
            run(job, [None, Some(file.path())]),
            want,
            "{trainer:?}: a save changes nothing"
        );
        let other = Job { chunk_bytes: 16 << 10, servers: 2, lanes: &[1, 2], ..job };
        assert_eq!(run(other, [Some(file.path()), None]), want, "{trainer:?}");
    }
}

#[test]
fn a_store_resumes_with_the_same_bits_in_every_type() {
    fn run<T: Element>(
        kv: &KVStore,
        of: fn(f32) -> T,
        text: &str,
        path: &Path,
        resumes: bool,
    ) -> Result<Vec<u8>> {
        kv.set_gradient_compression(codec(text))?;
        kv.init_all(
            [0, 1].map(|key| (key, vec![of(0.0); LEN])).iter().map(|(key, value)| (key, value)),
        )?;
        kv.set_optimizer_for([1], Sgd::new(0.1).momentum(0.5))?;
        for round in if resumes { kv.load(path).map(|()| 2..4)? } else { 0..4 } {
            let given = Vec::from_iter(noise(10 * round + kv.rank(), LEN).into_iter().map(of));
            kv.push_all([(0, &given), (1, &given)])?;
            (round == 1).then(|| kv.save(path)).transpose()?;
        }
        Ok(bytemuck::cast_slice(&[pulled::<T>(kv, 0, LEN)?, pulled(kv, 1, LEN)?].concat()).to_vec())
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    for text in ["topk:0.05", "natural:3,feedback,momentum=0.5", "2bit"] {
        for dtype in ["f32", "f64", "f16"] {
            let [want, got] = [false, true].map(|resumes| {
                same(Job { servers: resumes.into(), ..TWO_BY_TWO }.with_store(
                    StoreType::DistSync,
                    |kv| match dtype {
                        "f32" => run(kv, |x| x, text, file.path(), resumes),
                        "f64" => run(kv, f64::from, text, file.path(), resumes),
                        _ => run(kv, f16::from_f32, text, file.path(), resumes),
                    },
                ))
            });
            assert!(got == want, "{text} {dtype}");
        }
    }
}

#[test]
fn what_asynchronous_workers_had_kept_back_arrives_after_a_load() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let [_, got] = [false, true].map(|resumes| {
        same(TWO_BY_TWO.with_store(StoreType::DistAsync, |kv| {
            kv.init(0, &vec![0_f32; LEN]).and_then(|()| kv.set_optimizer(adder()))?;
            kv.set_gradient_compression(codec("topk:0.3"))?;
            match resumes {
                false => {
                    kv.push(0, &vec![kv.rank() as f32; LEN]).and_then(|()| kv.save(file.path()))?
                }
                true => kv.load(file.path())?,
            }
            (0..4).try_for_each(|_| kv.push(0, &vec![0_f32; LEN]))?;
            kv.barrier().and_then(|()| pulled::<f32>(kv, 0, LEN))
        }))
    });
    assert_eq!(same(got), 6.0);
}

#[test]
fn other_hosts_or_another_compression_load_all_else_with_one_warning() {
    as_member(|bps, argument| {
        let [text, verb, path] = Vec::from_iter(argument.splitn(3, ' '))[..] else { panic!() };
        let mut files = [None; 2];
        files[usize::from(verb == "save")] = Some(Path::new(path));
        train(bps, ("ranks", text), LEN, files).unwrap();
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    let warnings = |hosts: &[usize], words: &str| {
        let job =
            Processes::start(hosts, 0, 1 << 16, &format!("{words} {}", file.path().display()));
        job.succeed().matches("residuals or momentum start from zero").count()
    };
    assert_eq!(warnings(&[0, 1, 1], "onebit save"), 0);
    assert_eq!(warnings(&[0, 1, 1], "onebit load"), 0);
    assert_eq!(warnings(&[0, 1, 1], "topk:0.1 load"), 0);
    assert_eq!(warnings(&[0, 1, 1], "none load"), 1);
    assert_eq!(warnings(&[0, 0, 1], "onebit load"), 1);
    assert_eq!(warnings(&[0], "onebit load"), 1);
    assert_eq!(warnings(&[0, 1], "none save"), 0);
    assert_eq!(warnings(&[0, 1], "onebit load"), 0);
}

#[test]
fn format_version_1_with_residuals_opens() {
    let apart =
        |rank: usize, config: Config| config.host_id((rank / 2).to_string()).min_compress_bytes(0);
    for (name, trainer) in [("topk", TRAINERS[0]), ("randomk", TRAINERS[4]), ("2bit", TRAINERS[5])]
    {
        let path = PathBuf::from(env!("CARGO_MANIFEST_DIR"))
            .join(format!("tests/data/checkpoints/v1-trainer-{name}.safetensors"));
        let compare = |bps| {
            assert_eq!(
                train(&bps, trainer, 40, [Some(&path), None]),
                train(&bps, trainer, 40, [None; 2])
            );
        };
        Runtime::threads_with(3, apart, compare).unwrap();
    }
}
