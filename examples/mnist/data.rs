//! The data sets: MNIST from a directory, or the embedded digits.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{Device, Tensor};

use crate::idx::{self, Array};

pub const CLASSES: usize = 10;
pub const MNIST_SIDE: usize = 28;

/// Square images, and the digit that each shows.
pub struct Digits {
    side: usize,
    pixels: Vec<u8>,
    labels: Vec<u8>,
    /// The value of a fully inked pixel.
    ink: f32,
}

pub struct DataSet {
    pub train: Digits,
    pub test: Digits,
}

impl DataSet {
    /// The UCI handwritten digits of E. Alpaydin and C. Kaynak (CC BY 4.0; see `digits/README.md`).
    /// Every fifth image is held out for the test.
    pub fn embedded() -> Result<Self> {
        let images: Array<3> = idx::read(&include_bytes!("digits/images-idx3-ubyte.gz")[..])?;
        let labels: Array<1> = idx::read(&include_bytes!("digits/labels-idx1-ubyte.gz")[..])?;
        let side = images.shape[1];
        let empty = || Digits { side, pixels: Vec::new(), labels: Vec::new(), ink: 16.0 };
        let mut train = empty();
        let mut test = empty();
        for (at, (image, label)) in images.bytes.chunks(side * side).zip(labels.bytes).enumerate() {
            let part = if at % 5 == 4 { &mut test } else { &mut train };
            part.pixels.extend_from_slice(image);
            part.labels.push(label);
        }
        Ok(Self { train, test })
    }

    /// Reads MNIST, or a set laid out like it, such as Fashion-MNIST.
    pub fn mnist(directory: &Path) -> Result<Self> {
        let files = list_files(directory)?;
        let find = |name| {
            find(&files, name)
                .with_context(|| format!("{} holds no {name}, gzipped or not", directory.display()))
        };
        let read = |images, labels| Digits::read(find(images)?, find(labels)?);
        Ok(Self {
            train: read("train-images-idx3-ubyte", "train-labels-idx1-ubyte")?,
            test: read("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")?,
        })
    }
}

impl Digits {
    fn read(images_path: &Path, labels_path: &Path) -> Result<Self> {
        let Array { shape: [count, height, width], bytes: pixels } = read_file(images_path)?;
        let Array { shape: [label_count], bytes: labels } = read_file(labels_path)?;
        let (images_path, labels_path) = (images_path.display(), labels_path.display());
        ensure!(count > 0, "{images_path} holds no images");
        ensure!(
            [height, width] == [MNIST_SIDE; 2],
            "{images_path} holds images of {height}×{width} pixels, not {MNIST_SIDE}×{MNIST_SIDE}"
        );
        ensure!(
            count == label_count,
            "{images_path} holds {count} images, but {labels_path} holds {label_count} labels"
        );
        if let Some(at) = labels.iter().position(|&label| usize::from(label) >= CLASSES) {
            bail!("{labels_path}: label {at} is {}, which is not a digit", labels[at]);
        }
        Ok(Self { side: MNIST_SIDE, pixels, labels, ink: 255.0 })
    }

    pub fn len(&self) -> usize {
        self.labels.len()
    }

    pub fn side(&self) -> usize {
        self.side
    }

    /// Returns the images at `indices`, as `[batch, pixels]` from 0 to 1, and their labels.
    pub fn batch(
        &self,
        indices: &[usize],
        device: &Device,
    ) -> candle_core::Result<(Tensor, Tensor)> {
        let area = self.side * self.side;
        let pixels = indices.iter().flat_map(|&at| &self.pixels[at * area..][..area]);
        let pixels = pixels.map(|&pixel| f32::from(pixel) / self.ink).collect();
        let labels = indices.iter().map(|&at| u32::from(self.labels[at]));
        Ok((
            Tensor::from_vec(pixels, (indices.len(), area), device)?,
            Tensor::from_iter(labels, device)?,
        ))
    }
}

fn read_file<const N: usize>(path: &Path) -> Result<Array<N>> {
    let read = || idx::read(BufReader::new(File::open(path)?));
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Lists the files of `directory`, then those of the folders in it where torchvision and Kaggle's
/// archives put them. They are sorted, so that all ranks choose alike.
fn list_files(directory: &Path) -> Result<Vec<PathBuf>> {
    let list = |directory: &Path| -> std::io::Result<Vec<PathBuf>> {
        let paths = fs::read_dir(directory)?.map(|entry| Ok(entry?.path()));
        let mut paths = paths.collect::<std::io::Result<Vec<_>>>()?;
        paths.sort();
        Ok(paths)
    };
    let mut paths =
        list(directory).with_context(|| format!("cannot list {}", directory.display()))?;
    let mut folders = vec![directory.join("raw"), directory.join("MNIST/raw")];
    folders.extend(paths.iter().filter(|path| plain_name(path).ends_with("-ubyte")).cloned());
    paths.extend(folders.iter().flat_map(|folder| list(folder).unwrap_or_default()));
    paths.retain(|path| !path.is_dir());
    Ok(paths)
}

fn find<'a>(files: &'a [PathBuf], name: &str) -> Option<&'a Path> {
    files.iter().map(PathBuf::as_path).find(|path| plain_name(path) == name)
}

/// Normalises a file's name to the spelling of MNIST's site, with no `.gz`.
fn plain_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.strip_suffix(".gz").unwrap_or(&name).replace(['.', '_'], "-").replace("test-", "t10k-")
}

#[cfg(test)]
mod tests;
