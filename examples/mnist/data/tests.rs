use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::TempDir;

use super::*;

const IMAGES: &str = "train-images-idx3-ubyte";
const LABELS: &str = "train-labels-idx1-ubyte";
const AREA: usize = MNIST_SIDE * MNIST_SIDE;

fn idx(shape: &[u32], elements: &[u8]) -> Vec<u8> {
    let mut file = vec![0, 0, 8, shape.len() as u8];
    file.extend(shape.iter().flat_map(|length| length.to_be_bytes()));
    file.extend(elements);
    file
}

fn pixels(images: usize) -> Vec<u8> {
    (0..images * AREA).map(|at| (at % 251) as u8).collect()
}

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

/// Writes a data set of three training images and two test images.
fn write_set(spell: impl Fn(&str) -> String, encode: impl Fn(&[u8]) -> Vec<u8>) -> TempDir {
    let directory = TempDir::new().unwrap();
    for (name, content) in [
        (IMAGES, idx(&[3, 28, 28], &pixels(3))),
        (LABELS, idx(&[3], &[7, 0, 9])),
        ("t10k-images-idx3-ubyte", idx(&[2, 28, 28], &pixels(2))),
        ("t10k-labels-idx1-ubyte", idx(&[2], &[1, 2])),
    ] {
        let path = directory.path().join(spell(name));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, encode(&content)).unwrap();
    }
    directory
}

fn refusal(directory: &Path) -> String {
    format!("{:#}", DataSet::mnist(directory).err().expect("the set was accepted"))
}

#[test]
fn every_usual_spelling_reads_alike_gzipped_or_not() {
    let spellings: [fn(&str) -> String; 9] = [
        str::to_owned,
        |name| format!("{name}.gz"),
        |name| name.replace("-idx", ".idx"),
        |name| name.replace('-', "_") + ".gz",
        |name| name.to_uppercase() + ".GZ",
        |name| name.replace("t10k", "test"),
        |name| format!("raw/{name}"),
        |name| format!("MNIST/raw/{name}.gz"),
        |name| format!("{name}/{}", name.replace("-idx", ".idx")),
    ];
    let in_two_members = |plain: &[u8]| [gzip(&plain[..5]), gzip(&plain[5..])].concat();
    for spell in spellings {
        for encode in [<[u8]>::to_vec, gzip, in_two_members] {
            let set = DataSet::mnist(write_set(spell, encode).path());
            let DataSet { train, test } =
                set.unwrap_or_else(|e| panic!("{}: {e:#}", spell(IMAGES)));
            assert_eq!((train.pixels, train.labels), (pixels(3), vec![7, 0, 9]));
            assert_eq!((test.pixels, test.labels), (pixels(2), vec![1, 2]));
        }
    }
}

#[test]
fn a_damaged_file_is_an_error_that_names_it() {
    let images = idx(&[3, 28, 28], &pixels(3));
    let packed = gzip(&images);
    let mut wrong_checksum = packed.clone();
    wrong_checksum[packed.len() - 6] ^= 1;
    for (name, content, problem) in [
        (IMAGES, vec![], "header is cut off"),
        (IMAGES, images[..10].to_vec(), "header is cut off"),
        (IMAGES, images[..116].to_vec(), "cut off after 100 of 2352 bytes"),
        (IMAGES, [&images[..], b"\n"].concat(), "goes on after the 2352 bytes"),
        (IMAGES, b"<!DOCTYPE html>".to_vec(), "not an IDX file: it starts with \"<!DO\""),
        (IMAGES, [&[0, 0, 0x0d], &images[3..]].concat(), "type 0x0d"),
        (IMAGES, idx(&[3], &[1, 2, 3]), "1 dimension(s), not 3"),
        (IMAGES, idx(&[u32::MAX; 3], &[1]), "cut off after 1 of"),
        (IMAGES, idx(&[0, 28, 28], &[]), "no images"),
        (IMAGES, idx(&[3, 14, 56], &pixels(3)), "14×56"),
        (IMAGES, packed[..packed.len() / 2].to_vec(), "cannot read"),
        (IMAGES, wrong_checksum, "checksum"),
        (LABELS, idx(&[2], &[1, 2]), "holds 2 labels"),
        (LABELS, idx(&[3], &[1, 10, 3]), "label 1 is 10"),
    ] {
        let directory = write_set(str::to_owned, <[u8]>::to_vec);
        let path = directory.path().join(name);
        fs::write(&path, content).unwrap();
        let message = refusal(directory.path());
        assert!(message.contains(path.to_str().unwrap()), "{message}");
        assert!(message.contains(problem), "{message}");
    }
}

#[test]
fn a_missing_file_or_directory_is_named() {
    let directory = write_set(str::to_owned, gzip);
    fs::remove_file(directory.path().join(LABELS)).unwrap();
    assert!(refusal(directory.path()).contains(&format!("holds no {LABELS}")));
    assert!(refusal(&directory.path().join("absent")).contains("absent"));
}

#[test]
fn the_embedded_set_holds_every_image_once() {
    let DataSet { train, test } = DataSet::embedded().unwrap();
    assert_eq!((train.len(), test.len()), (1438, 359));
    let (images, labels) = train.batch(&[0, 1, 2, 3, 4], &Device::Cpu).unwrap();
    assert_eq!(labels.to_vec1::<u32>().unwrap(), [0, 1, 2, 3, 5]);
    assert_eq!(images.dims(), [5, 64]);
    assert_eq!(images.max_all().unwrap().to_scalar::<f32>().unwrap(), 1.0);
}
