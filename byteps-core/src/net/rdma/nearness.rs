//! How near an adapter is to a process's GPU or cores, as the kernel's files say.
//!
//! A rank joins its job before it has shown byteps a tensor. So its GPU is taken to be the one that nearly
//! all programs pick: the visible GPU whose number is the local rank, with the GPUs in the order of the PCI bus.

use std::fs;
use std::path::{Path, PathBuf};

/// The greater of two values is the nearer. The fields are compared in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Nearness {
    /// How many PCI bridges lie on the way to both the adapter and the GPU.
    pub shared_bridges: usize,
    pub shares_node_with_gpu: bool,
    /// How many of the process's cores are on the adapter's NUMA node.
    pub shared_cores: usize,
}

/// Where a process runs within its machine.
pub(super) struct Position<'a> {
    /// The folder that holds `sys` and `proc`.
    root: &'a Path,
    /// The folder of the process's GPU, under `/sys/devices`.
    gpu: Option<PathBuf>,
    processors: &'a [u16],
}

impl<'a> Position<'a> {
    /// `visible_gpus` is the value of `CUDA_VISIBLE_DEVICES`. `local_rank` is `None` for a server.
    pub fn new(
        root: &'a Path,
        visible_gpus: Option<&str>,
        local_rank: Option<usize>,
        processors: &'a [u16],
    ) -> Self {
        let gpu = local_rank.and_then(|local_rank| gpu_of(root, visible_gpus, local_rank));
        Self { root, gpu, processors }
    }

    pub fn nearness_of(&self, device: &str) -> Nearness {
        let link = self.root.join("sys/class/infiniband").join(device).join("device");
        let Ok(adapter) = link.canonicalize() else { return Nearness::default() };
        let node = numa_node_of(&adapter);
        let is_on_node = |processor: &&u16| {
            let folder = |node| format!("sys/devices/system/node/node{node}/cpu{processor}");
            node.is_some_and(|node| self.root.join(folder(node)).exists())
        };
        let shared_bridges = |gpu: &PathBuf| {
            gpu.components()
                .zip(adapter.components())
                .take_while(|(one, other)| one == other)
                .count()
        };
        Nearness {
            shared_bridges: self.gpu.as_ref().map_or(0, shared_bridges),
            shares_node_with_gpu: self.gpu.as_ref().is_some_and(|gpu| numa_node_of(gpu) == node),
            shared_cores: self.processors.iter().filter(is_on_node).count(),
        }
    }
}

fn numa_node_of(device: &Path) -> Option<usize> {
    fs::read_to_string(device.join("numa_node")).ok()?.trim().parse().ok()
}

/// Finds a rank's GPU. NVIDIA's driver has a folder for each, which is named by the GPU's PCI address.
fn gpu_of(root: &Path, visible: Option<&str>, local_rank: usize) -> Option<PathBuf> {
    let entries = fs::read_dir(root.join("proc/driver/nvidia/gpus")).ok()?;
    let mut all = Vec::from_iter(entries.flatten().map(|entry| entry.path()));
    all.sort();
    let find = |name: &str| match name.parse::<usize>() {
        Ok(index) => all.get(index),
        Err(_) => all.iter().find(|folder| {
            let information = fs::read_to_string(folder.join("information"));
            name.starts_with("GPU-") && information.is_ok_and(|text| text.contains(name))
        }),
    };
    let visible: Vec<_> = match visible {
        Some(names) => names.split(',').map(str::trim).map_while(find).collect(),
        None => all.iter().collect(),
    };
    let address = visible[local_rank.checked_rem(visible.len())?].file_name()?;
    root.join("sys/bus/pci/devices").join(address).canonicalize().ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// Makes a machine with two NUMA nodes of one core each. The GPUs 0 and 1 each share a switch with an
    /// adapter on node 0. On node 1, GPU 2 and an adapter share no bridge.
    fn make_machine(root: &Path) {
        let make = |path: String| {
            fs::create_dir_all(root.join(&path)).unwrap();
            root.join(path)
        };
        let ways = [["0/a", "0/a"], ["0/b", "0/b"], ["8", "9"]];
        for (index, [way_to_gpu, way_to_adapter]) in ways.into_iter().enumerate() {
            let (address, node) = (format!("0000:0{index}:00.0"), index / 2);
            let gpu = make(format!("sys/devices/pci{way_to_gpu}/{address}"));
            let adapter = make(format!("sys/devices/pci{way_to_adapter}/adapter"));
            for device in [&gpu, &adapter] {
                fs::write(device.join("numa_node"), format!("{node}\n")).unwrap();
            }
            symlink(gpu, make("sys/bus/pci/devices".into()).join(&address)).unwrap();
            symlink(adapter, make(format!("sys/class/infiniband/{index}")).join("device")).unwrap();
            let information =
                make(format!("proc/driver/nvidia/gpus/{address}")).join("information");
            fs::write(information, format!("GPU UUID: \t GPU-{index}abc\n")).unwrap();
            make(format!("sys/devices/system/node/node{node}/cpu{node}"));
        }
    }

    #[test]
    fn the_nearest_adapter_is_that_of_the_gpu_or_else_of_the_cores() {
        let root = tempfile::tempdir().unwrap();
        make_machine(root.path());
        let nearest = |visible, local_rank, processors: &[u16]| {
            let position = Position::new(root.path(), visible, local_rank, processors);
            ["2", "1", "0"].into_iter().max_by_key(|name| position.nearness_of(name)).unwrap()
        };
        assert_eq!([0, 1, 2, 4].map(|rank| nearest(None, Some(rank), &[0])), ["0", "1", "2", "1"]);
        assert_eq!(nearest(Some("2, 1"), Some(1), &[1]), "1");
        assert_eq!(nearest(Some("GPU-2a"), Some(0), &[0]), "2");
        assert_eq!(nearest(Some(""), Some(0), &[1]), "2");
        assert_eq!(nearest(None, None, &[1]), "2");
    }
}
