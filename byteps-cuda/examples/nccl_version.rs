//! Prints the version of the NCCL that byteps would use, or why there is none. It needs no GPU.

fn main() -> byteps_core::Result<()> {
    println!("{}", byteps_cuda::nccl_version()?);
    Ok(())
}
