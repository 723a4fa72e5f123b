//! Lists this host's RDMA ports, and chooses the one that a process uses.

use std::fmt;
use std::io;
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use super::RdmaSettings;
use super::library::{Owned, check, open_devices, verbs};
use super::nearness::Nearness;
use super::sys::*;
use crate::log::Text;

/// The most GIDs that a device may have.
const GIDS_MAX: usize = 1024;

/// One port of an RDMA adapter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Port {
    /// The adapter's name, such as `mlx5_0`.
    pub device: String,
    /// The port's number, from 1.
    pub number: u8,
    /// Whether the port is up, and on InfiniBand has been set up by the subnet manager.
    pub(super) is_active: bool,
    /// Whether the network is Ethernet (RoCE), and not InfiniBand.
    pub is_ethernet: bool,
    /// The most bytes of payload in one packet.
    pub mtu: usize,
    /// The link's nominal rate.
    pub(super) megabits_per_second: u32,
    /// The port's address within an InfiniBand subnet.
    pub(super) lid: u16,
    /// The port's address that byteps would use, if it has one.
    pub gid: Option<Gid>,
}

/// An entry of a port's table of global addresses.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gid {
    /// The entry's place in the table.
    pub index: u8,
    /// On RoCE this is an IP address of the port's Ethernet interface.
    pub address: Ipv6Addr,
    /// Whether routers pass its packets, which is so for RoCE v2 with an address that is not link-local.
    pub is_routable: bool,
}

impl Port {
    /// The port's name in `BYTEPS_RDMA_DEVICE`, such as `mlx5_0:1`.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }

    fn is_called(&self, name: &str) -> bool {
        name == self.device || name == self.name()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_ethernet { "RoCE" } else { "InfiniBand" };
        let gigabits = f64::from(self.megabits_per_second) / 1000.0;
        write!(f, "{} ({kind}, {gigabits} Gbit/s, MTU {}", self.name(), self.mtu)?;
        if let Some(Gid { index, address, .. }) = self.gid {
            write!(f, ", GID {index}: {}", address.to_canonical())?;
        }
        f.write_str(")")
    }
}

/// Lists the ports of all adapters. The error says why there is none.
pub(super) fn list(gid_index: Option<u8>) -> Result<Vec<Port>, String> {
    let verbs = verbs()?;
    let mut ports = Vec::new();
    let mut why_none =
        "this host has no InfiniBand or RoCE adapter that libibverbs can use; check \
                        ibv_devinfo, and in a container that it has /dev/infiniband"
            .to_owned();
    for (device, context) in open_devices(verbs, |_| true) {
        match context.and_then(|context| ports_of(verbs, &device, &context, gid_index, None)) {
            Ok(own) => ports.extend(own),
            Err(cause) => why_none = format!("the adapter {device} cannot be opened: {cause}"),
        }
    }
    ports.sort_by_key(Port::name);
    if ports.is_empty() { Err(why_none) } else { Ok(ports) }
}

fn query_port(
    verbs: &Functions,
    context: &Owned<ibv_context>,
    number: u8,
) -> io::Result<ibv_port_attr> {
    let mut attributes = ibv_port_attr::default();
    // SAFETY: the context is open, and `attributes` has room for all that the call writes.
    check(unsafe { (verbs.ibv_query_port)(context.as_ptr(), number, &mut attributes) })?;
    Ok(attributes)
}

/// Reads the present state of a device's ports. `gid_index` and `known` are as for `best_gid`.
pub(super) fn ports_of(
    verbs: &Functions,
    device: &str,
    context: &Owned<ibv_context>,
    gid_index: Option<u8>,
    known: Option<Ipv6Addr>,
) -> io::Result<Vec<Port>> {
    let mut gids = vec![ibv_gid_entry::default(); GIDS_MAX];
    let entry_bytes = size_of::<ibv_gid_entry>();
    // SAFETY: the context is open, and `gids` has room for `GIDS_MAX` entries of this size.
    let count = unsafe {
        (verbs._ibv_query_gid_table)(context.as_ptr(), gids.as_mut_ptr(), GIDS_MAX, 0, entry_bytes)
    };
    let count = usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(-count as i32))?;
    gids.truncate(count);
    let port = |number: u8| {
        let attributes = query_port(verbs, context, number).ok()?;
        let own_gids = gids.iter().filter(|entry| entry.port_num == u32::from(number));
        Some(Port {
            device: device.to_owned(),
            number,
            is_active: attributes.state == IBV_PORT_ACTIVE,
            is_ethernet: attributes.link_layer == IBV_LINK_LAYER_ETHERNET,
            mtu: 128 << attributes.active_mtu.clamp(IBV_MTU_256, IBV_MTU_4096),
            megabits_per_second: rate_of(&attributes),
            lid: attributes.lid,
            gid: best_gid(own_gids, gid_index, known),
        })
    };
    Ok((1..=u8::MAX).map_while(port).collect())
}

/// Decodes a port's width and the speed of one of its wires, as the InfiniBand specification numbers them.
fn rate_of(attributes: &ibv_port_attr) -> u32 {
    let wires = match attributes.active_width {
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 1,
    };
    let megabits = match attributes.active_speed {
        2 => 5_000,
        4 | 8 => 10_000,
        16 => 14_000,
        32 => 25_000,
        64 => 50_000,
        128 => 100_000,
        _ => 2_500,
    };
    wires * megabits
}

/// Returns the GID with the `wanted` index, or else the one that reaches furthest: RoCE v2 before v1, and
/// among those IPv4, then global IPv6, then a link-local address. An address that is `known` from an earlier
/// choice comes first.
fn best_gid<'a>(
    entries: impl Iterator<Item = &'a ibv_gid_entry>,
    wanted: Option<u8>,
    known: Option<Ipv6Addr>,
) -> Option<Gid> {
    let ranked = entries.filter_map(|entry| {
        let index = u8::try_from(entry.gid_index).ok()?;
        let address = Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(entry.gid));
        let is_routable =
            entry.gid_type == IBV_GID_TYPE_ROCE_V2 && !address.is_unicast_link_local();
        let is_old = entry.gid_type == IBV_GID_TYPE_ROCE_V1;
        let order = (
            known != Some(address),
            is_old,
            !is_routable,
            address.to_ipv4_mapped().is_none(),
            index,
        );
        Some((order, Gid { index, address, is_routable }))
    });
    let allowed = ranked.filter(|(_, gid)| wanted.is_none_or(|wanted| wanted == gid.index));
    allowed.min_by_key(|(order, _)| *order).map(|(_, gid)| gid)
}

/// Chooses among the active `ports` that the settings allow: the fastest, then InfiniBand before RoCE, then
/// the nearest. A host's processes take equally good ports in turn, by their `local_rank`.
pub(super) fn choose(
    ports: &[Port],
    settings: &RdmaSettings,
    local_rank: usize,
    nearness: impl Fn(&Port) -> Nearness,
) -> Result<Port, String> {
    let names = |ports: &[&Port]| Vec::from_iter(ports.iter().map(|port| port.name())).join(", ");
    let mut fitting = Vec::from_iter(ports);
    if let Some(list) = &settings.devices {
        let wanted = Vec::from_iter(list.split(',').map(str::trim).filter(|name| !name.is_empty()));
        let is_unknown = |name: &&str| !ports.iter().any(|port| port.is_called(name));
        if let Some(name) =
            wanted.iter().copied().find(is_unknown).or(wanted.is_empty().then_some(list))
        {
            let (name, known) = (Text(name), names(&fitting));
            return Err(format!("BYTEPS_RDMA_DEVICE names {name}, but this host has only {known}"));
        }
        fitting.retain(|port| wanted.iter().any(|name| port.is_called(name)));
    }
    if !fitting.iter().any(|port| port.is_active) {
        let verb = if fitting.len() == 1 { "is" } else { "are" };
        return Err(format!(
            "{} {verb} down; check the cable, and on InfiniBand the subnet manager",
            names(&fitting)
        ));
    }
    fitting.retain(|port| port.is_active);
    let merit = |port: &Port| (port.megabits_per_second, !port.is_ethernet, nearness(port));
    let addressed = fitting.iter().filter(|port| port.gid.is_some());
    let rated = Vec::from_iter(addressed.map(|&port| (merit(port), port)));
    let Some(best) = rated.iter().map(|(merit, _)| *merit).max() else {
        let names = names(&fitting);
        return Err(match settings.gid_index {
            Some(index) => format!("BYTEPS_RDMA_GID_INDEX is {index}, but {names} has no such GID"),
            None => format!("{names} has no GID; give its Ethernet interface an IP address"),
        });
    };
    let equals = Vec::from_iter(rated.iter().filter(|(merit, _)| *merit == best));
    Ok(equals[local_rank % equals.len()].1.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gid_entry(gid_index: u32, address: &str, gid_type: u32) -> ibv_gid_entry {
        let gid = bytemuck::cast(address.parse::<Ipv6Addr>().unwrap().octets());
        ibv_gid_entry { gid, gid_index, gid_type, ..Default::default() }
    }

    #[test]
    fn the_gid_that_reaches_furthest_is_taken() {
        let table = [
            gid_entry(0, "fe80::1", IBV_GID_TYPE_ROCE_V1),
            gid_entry(1, "fe80::1", IBV_GID_TYPE_ROCE_V2),
            gid_entry(2, "::ffff:10.0.0.1", IBV_GID_TYPE_ROCE_V1),
            gid_entry(3, "fd00::1", IBV_GID_TYPE_ROCE_V2),
            gid_entry(4, "::ffff:10.0.0.1", IBV_GID_TYPE_ROCE_V2),
        ];
        let best =
            |len: usize, wanted| best_gid(table[..len].iter(), wanted, None).map(|gid| gid.index);
        assert_eq!([0, 1, 2, 3, 4, 5].map(|len| best(len, None).unwrap_or(9)), [9, 0, 1, 1, 3, 4]);
        assert_eq!([best(5, Some(2)), best(5, Some(7))], [Some(2), None]);
        assert_eq!(best_gid(table.iter(), None, "fd00::1".parse().ok()).unwrap().index, 3);
    }

    #[test]
    fn ranks_spread_over_the_nearest_of_the_fastest_ports() {
        let port = |device: &str, is_ethernet, gigabits: u32| Port {
            device: device.into(),
            number: 1,
            is_active: device != "down",
            is_ethernet,
            mtu: 4096,
            megabits_per_second: 1000 * gigabits,
            lid: 0,
            gid: Some(Gid { index: 0, address: Ipv6Addr::LOCALHOST, is_routable: false }),
        };
        let ports = [
            port("down", false, 400),
            port("ethernet", true, 200),
            port("far", false, 200),
            port("near0", false, 200),
            port("near1", false, 200),
            port("near_slow", false, 100),
        ];
        let nearness = |port: &Port| Nearness {
            shared_cores: usize::from(port.device.starts_with("near")),
            ..Nearness::default()
        };
        let chosen = |devices: Option<&str>, local_rank| {
            let settings = RdmaSettings { devices: devices.map(Into::into), ..Default::default() };
            choose(&ports, &settings, local_rank, nearness).unwrap().device
        };
        assert_eq!([0, 1, 2].map(|rank| chosen(None, rank)), ["near0", "near1", "near0"]);
        assert_eq!(chosen(Some("near_slow,ethernet"), 0), "ethernet");
        assert_eq!(chosen(Some("down, far:1,ethernet,"), 1), "far");
    }
}
