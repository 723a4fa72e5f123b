#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| byteps_core::fuzz::node_lists(bytes));
