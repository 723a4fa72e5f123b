//! Gives the shared library the real one's name. Once it has been loaded, the loader looks for no other.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libibverbs.so.1,-z,nodelete");
}
