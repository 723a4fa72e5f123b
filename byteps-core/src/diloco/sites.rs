//! Which ranks form a site, and the groups in which they exchange.

use crate::runtime::ResidualsGuard;
use crate::{Result, Runtime};

/// The ranks of one view, grouped into sites.
pub(super) struct Sites {
    /// This rank's site, unless the rank is alone there. Its first rank is its *leader*.
    pub own: Option<Runtime>,
    /// The leaders of all sites, if this rank is one. Only they send to other sites.
    pub leaders: Option<Runtime>,
    /// Whether every rank is a site by itself.
    pub are_single: bool,
    _residuals: Vec<ResidualsGuard>,
}

/// The name of the all-reduce of a fragment's change.
pub(super) fn change_name(fragment: usize) -> String {
    format!("change.{fragment}")
}

impl Sites {
    /// Groups the ranks of `view`, given the name of this rank's site. All ranks must call it.
    pub fn form(view: &Runtime, name: Option<&str>, fragments: usize) -> Result<Self> {
        let names = view.all_gather_values("sites", &name.map(String::from))?;
        let leader_of = |rank: usize| {
            let is_same = |other: &Option<String>| other.is_some() && *other == names[rank];
            names.iter().position(is_same).unwrap_or(rank)
        };
        let leaders = Vec::from_iter((0..view.size()).map(leader_of));
        let ranks_where = |is_in: &dyn Fn(usize) -> bool| {
            Vec::from_iter((0..view.size()).filter(|&rank| is_in(rank)))
        };
        let mates = ranks_where(&|rank| leaders[rank] == leaders[view.rank()]);
        let all_leaders = ranks_where(&|rank| leaders[rank] == rank);
        // A joiner has not made the earlier views' groups, so each view's have names of their own.
        let group =
            |kind, ranks| view.group(&format!("{kind} in view {}", view.view_number()), ranks);
        let own = (mates.len() > 1).then(|| group("site", &mates)).transpose()?;
        let leaders =
            (mates[0] == view.rank()).then(|| group("sites", &all_leaders)).transpose()?;
        let guards = leaders.iter().flat_map(|leaders| {
            (0..fragments).map(|fragment| leaders.guard_residuals(&change_name(fragment)))
        });
        let _residuals = guards.collect::<Result<_>>()?;
        Ok(Self { own, leaders, are_single: all_leaders.len() == view.size(), _residuals })
    }
}
