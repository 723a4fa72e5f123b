//! Arithmetic on tensors: the reduction kernels, the codecs and the optimizers.

pub(crate) mod codec;
pub(crate) mod kernels;
pub(crate) mod optim;
