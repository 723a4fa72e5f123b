//! Gives the shared library the name under which `install` puts it.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libbyteps.so.0");
}
