//! Detecting NVIDIA's Multi-Process Service (MPS).

use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::driver::{self as cu, Driver, output};

/// The name of the control daemon.
pub const CONTROL: &str = "nvidia-cuda-mps-control";
/// The variable that names the daemon's folder.
pub const PIPES: &str = "CUDA_MPS_PIPE_DIRECTORY";

/// The folder of the daemon that CUDA programs with this environment use, if one is running.
pub fn running_daemon() -> Option<PathBuf> {
    Some(PathBuf::from(env::var_os(PIPES).unwrap_or("/tmp/nvidia-mps".into())))
        .filter(|pipes| is_running(pipes))
}

/// Whether a daemon is running in the folder `pipes`.
fn is_running(pipes: &Path) -> bool {
    let pid = fs::read_to_string(pipes.join(format!("{CONTROL}.pid"))).unwrap_or_default();
    // A process that has ended but was not reaped has an empty command line.
    fs::read(format!("/proc/{}/cmdline", pid.trim().parse::<u32>().unwrap_or(0)))
        .is_ok_and(|line| !line.is_empty())
}

/// Whether this process uses `device` as a client of MPS. Drivers before CUDA 12.3 cannot say, but they
/// connect to any daemon that is running.
pub(super) fn is_enabled(driver: &Driver, device: c_int) -> bool {
    // SAFETY: the call writes one integer to `value`.
    output(|value| unsafe { driver.cuDeviceGetAttribute(value, cu::DEVICE_MPS_ENABLED, device) })
        .map_or_else(|_| running_daemon().is_some(), |value| value != 0)
}
