#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| hangup::fuzzing::raw_target(data));
