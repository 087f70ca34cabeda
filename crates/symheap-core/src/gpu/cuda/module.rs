//! Kernels on a GPU. Each PE loads its own copy, with its own handle and constants in it.

use std::ffi::{CStr, CString, c_int, c_uint};
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};

use symheap_device::Dim3;
use symheap_device::abi::{Handle, Image};

use super::code;
use super::context::Context;
use super::driver::{self as cu, Object, output};
use super::stream::Stream;
use crate::gpu::{FunctionAttribute, LaunchConfig, Module, Queue, Resources, own};
use crate::{Error, Result, lock};

/// The shared memory that a multiprocessor is configured for while it runs a built-in kernel. That can
/// change only when it is idle, and a kernel of small blocks needs this much even if it uses none. With
/// less, such a kernel would wait for collectives that may be waiting for it.
const SPARE_SHARED_BYTES: usize = 32 << 10;

pub struct Function {
    context: Arc<Context>,
    module: Object,
    raw: Object,
    resources: Resources,
}

fn c_string(text: String) -> Result<CString> {
    CString::new(text).map_err(Error::system("pass text to the driver"))
}

/// Writes the module's variable `name`, if it has one.
///
/// # Safety
/// The module is loaded in `context`, and `queue` is idle.
unsafe fn set_variable(
    context: &Context,
    module: Object,
    name: &CStr,
    value: &[u8],
    queue: &dyn Queue,
) -> Result<()> {
    let driver = context.enter()?;
    // SAFETY: the module is loaded, as this function requires. The copy fits the variable, and ends
    // before `value` is released.
    unsafe {
        match output(|[at, bytes]: &mut [usize; 2]| {
            driver.cuModuleGetGlobal_v2(at, bytes, module, name.as_ptr())
        }) {
            Err(error) if error.code == cu::ERROR_NOT_FOUND => Ok(()),
            found => found.map_err(Error::from).and_then(|[at, bytes]| {
                queue.copy(at, value.as_ptr() as usize, bytes.min(value.len()))?;
                queue.finish()
            }),
        }
    }
}

/// Writes the PE's `handle` into the module, if that has symheap kernels.
///
/// # Safety
/// The module is loaded in `context`, and `queue` is idle.
pub unsafe fn set_handle(
    context: &Context,
    module: Object,
    handle: Handle,
    queue: &dyn Queue,
) -> Result<()> {
    // SAFETY: the module is loaded and the queue is idle, as this function requires.
    unsafe { set_variable(context, module, c"symheap_pe", &handle.0.to_ne_bytes(), queue) }
}

impl Function {
    pub fn load(
        context: &Arc<Context>,
        image: &'static Image,
        handle: Handle,
        queue: &dyn Queue,
    ) -> Result<Self> {
        let code = code::loadable(image, context.gpu.clusters)?;
        let entry = c_string(format!("{}_kernel", image.name))?;
        // Load on one thread at a time: the first compiles the PTX, and the others find it in the
        // driver's cache.
        static LOADING: Mutex<()> = Mutex::new(());
        let (_loading, driver) = (lock(&LOADING), context.enter()?);

        let mut log = [0u8; 4096];
        let (options, mut values) = (
            [cu::JIT_ERROR_LOG, cu::JIT_ERROR_LOG_BYTES],
            [log.as_mut_ptr() as usize, log.len() - 1],
        );
        // SAFETY: the driver can tell where the code ends, and the log has the size that is given.
        let module = output(|module| unsafe {
            driver.cuModuleLoadDataEx(
                module,
                code.as_ptr().cast(),
                2,
                options.as_ptr(),
                values.as_mut_ptr(),
            )
        })
        .map_err(|error| {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            Error::system(&format!("load the kernel `{}`", image.name))(format!(
                "{} {log}",
                Error::from(error)
            ))
        })?;
        let mut function = Self {
            context: Arc::clone(context),
            module,
            raw: Object::default(),
            resources: Resources::default(),
        };

        // SAFETY: the module is loaded, and each call writes a value of the type it has room for.
        unsafe {
            // Under lazy loading, this call loads the code now instead of at the first launch.
            let raw = output(|raw| driver.cuModuleGetFunction(raw, module, entry.as_ptr()))?;
            super::software::lend_kernel(&driver, raw, image);
            let has = |attribute| {
                output(|value| driver.cuFuncGetAttribute(value, attribute, raw))
                    .map(|value| value as usize)
            };
            let resources = Resources {
                max_threads: has(cu::FUNCTION_MAX_THREADS)?,
                registers: has(cu::FUNCTION_REGISTERS)?,
                local_bytes: has(cu::FUNCTION_LOCAL_BYTES)?,
                shared_bytes: has(cu::FUNCTION_SHARED_BYTES)?,
            };
            (function.raw, function.resources) = (raw, resources);
            // Grow the stacks now. If a launch had to, it would wait for the peers' kernels.
            if resources.local_bytes > output(|bytes| driver.cuCtxGetLimit(bytes, cu::LIMIT_STACK))?
            {
                driver.cuCtxSetLimit(cu::LIMIT_STACK, resources.local_bytes)?;
            }
            function.set(
                cu::FUNCTION_MAX_DYNAMIC_SHARED,
                (context.gpu.shared_bytes - resources.shared_bytes) as c_int,
            )?;
            if image.is_builtin {
                let percent = 100 * SPARE_SHARED_BYTES / context.gpu.shared_bytes;
                function.set(cu::FUNCTION_CARVEOUT, percent as c_int)?;
            }
            set_handle(context, module, handle, queue)?;
        }
        Ok(function)
    }

    fn set(&self, attribute: c_int, value: c_int) -> Result<()> {
        // SAFETY: the function is loaded.
        Ok(unsafe { self.context.enter()?.cuFuncSetAttribute(self.raw, attribute, value) }?)
    }

    /// Calls `call` with the driver's form of `launch`.
    fn configure<R>(
        &self,
        launch: &LaunchConfig,
        stream: Object,
        cooperative: bool,
        call: impl FnOnce(&cu::LaunchConfig) -> R,
    ) -> R {
        let sides = |dim: Dim3| [dim.x, dim.y, dim.z].map(|side| side as c_uint);
        let one = |value: c_uint| [value, 0, 0];
        let clustered = launch.cluster.count() > 1;
        let policy =
            |spread| one(if spread { cu::CLUSTER_SPREAD } else { cu::CLUSTER_LOAD_BALANCING });
        let wanted = [
            (cu::LAUNCH_COOPERATIVE, cooperative.then_some(one(1))),
            (cu::LAUNCH_CLUSTER, clustered.then_some(sides(launch.cluster))),
            (cu::LAUNCH_CLUSTER_POLICY, launch.spread_clusters.filter(|_| clustered).map(policy)),
            (
                cu::LAUNCH_EARLY,
                (launch.starts_early && self.context.gpu.clusters).then_some(one(1)),
            ),
            (cu::LAUNCH_PRIORITY, launch.priority.map(|priority| one(priority as c_uint))),
            (cu::LAUNCH_SYNC_DOMAIN, launch.remote_sync_domain.map(|remote| one(remote.into()))),
        ];
        let (mut attributes, mut count) = (wanted.map(|_| cu::LaunchAttribute::default()), 0);
        for (id, value) in wanted.into_iter().filter_map(|(id, value)| Some((id, value?))) {
            attributes[count].id = id;
            attributes[count].value[..3].copy_from_slice(&value);
            count += 1;
        }
        call(&cu::LaunchConfig {
            grid: sides(launch.grid),
            block: sides(launch.block),
            shared_bytes: launch.shared_bytes as c_uint,
            stream,
            attributes: attributes.as_ptr(),
            attribute_count: count as c_uint,
        })
    }
}

impl Module for Function {
    fn resources(&self) -> Resources {
        self.resources
    }

    fn resident_blocks(&self, launch: &LaunchConfig) -> Result<usize> {
        let (driver, threads) = (self.context.enter()?, launch.block.count() as c_int);
        // SAFETY: the function is loaded, and each call writes one integer.
        unsafe {
            if launch.cluster.count() > 1 {
                let ask = |config: &_| {
                    output(|clusters| {
                        driver.cuOccupancyMaxActiveClusters(clusters, self.raw, config)
                    })
                };
                return Ok(self.configure(launch, Object::default(), false, ask)? as usize
                    * launch.cluster.count());
            }
            let each = output(|blocks| {
                driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    blocks,
                    self.raw,
                    threads,
                    launch.shared_bytes,
                )
            })?;
            Ok(each as usize * self.context.gpu.multiprocessors)
        }
    }

    fn set_attribute(&self, attribute: FunctionAttribute) -> Result<()> {
        match attribute {
            FunctionAttribute::SharedMemoryCarveout(percent) => {
                self.set(cu::FUNCTION_CARVEOUT, percent.into())
            }
            FunctionAttribute::NonPortableClusterSize(allowed) => {
                self.set(cu::FUNCTION_NON_PORTABLE_CLUSTERS, allowed.into())
            }
        }
    }

    fn set_constant(&self, queue: &dyn Queue, id: u64, bytes: &[u8]) -> Result<()> {
        let name = c_string(format!("symheap_const_{id}_{}", bytes.len()))?;
        // SAFETY: the module is loaded, and the caller has waited for the queue.
        unsafe { set_variable(&self.context, self.module, &name, bytes, queue) }
    }

    unsafe fn launch(
        &self,
        queue: &dyn Queue,
        launch: &LaunchConfig,
        collective: bool,
        _: Handle,
        parameter: &[MaybeUninit<u8>],
    ) -> Result<()> {
        let (driver, parameters) = (self.context.enter()?, [parameter.as_ptr().cast()]);
        // A cooperative grid starts whole, so two of them cannot each hold half of the GPU.
        let cooperative = collective && launch.grid.count() > 1;
        // SAFETY: `parameter` is the kernel's one argument, and what it points at outlives the
        // kernel, as this function requires.
        let start = |config: &_| unsafe {
            driver.cuLaunchKernelEx(config, self.raw, parameters.as_ptr(), std::ptr::null())
        };
        Ok(self.configure(launch, own::<Stream>(queue).raw, cooperative, start)?)
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and its PE's kernels have finished.
        let _ = self.context.enter().map(|driver| unsafe { driver.cuModuleUnload(self.module) });
    }
}
