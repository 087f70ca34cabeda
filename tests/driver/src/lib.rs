//! A stand-in for `libcuda.so.1` and `libnvidia-ml.so.1`, with the calls that symheap makes.
//!
//! It models a machine of several GPUs, and records each call or access that breaks one of
//! CUDA's rules. Device memory is memory files, and all work runs on the emulator that the
//! program lends to it. CONTRIBUTING.md says what it can and cannot show.

#![allow(non_snake_case)]

#[macro_use]
mod rules;

mod access;
mod context;
mod device;
mod gpudirect;
mod handles;
mod host_access;
mod machine;
mod memory;
mod module;
mod nvml;
mod ptx;
mod stream;
