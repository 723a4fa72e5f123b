//! DiLoCo's outer optimizer, which the trainer and the PyTorch wrapper share.
//!
//! Each *site* trains its own copy of the model with an inner optimizer. Once in a period, the sites average
//! how far they have moved from the *shared weights*, and every rank applies that average to the shared
//! weights as a gradient, with Nesterov's momentum. The model may be cut into *fragments*, which take turns.
//!
//! | file | does |
//! |---|---|
//! | `settings` | the user's choices, and the steps and fragments that follow from them |
//! | `sites` | groups the ranks into sites |
//! | `exchange` | averages one fragment's change |
//! | `outer` | counts the steps, and makes the outer ones |
//! | `standalone` | starts the optimizer and takes in joiners, for a loop that has no trainer |

mod exchange;
mod outer;
mod settings;
mod sites;
mod standalone;

pub(crate) use self::outer::OuterProgress;
pub use self::outer::{LocalWeights, OuterOptimizer};
pub use self::settings::DiLoCo;
