//! Loading and launching kernels.

mod args;
mod launch;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

pub use args::{Arg, Args};
use bytemuck::Pod;
pub use launch::{Launch, LaunchAttribute};
use symheap_core::gpu::cuda::code;
use symheap_core::gpu::{FunctionAttribute, Module, Resources, listing, start};
use symheap_core::pe::{DeviceState, Pe};
use symheap_core::{ensure, lock};
use symheap_device::abi::{Call, Image};
use symheap_device::{Constant, KernelFn, Params};

use crate::{Context, Result};

/// A kernel that is loaded on this PE's GPU. `P` is the tuple of its parameters after the `Pe`.
pub struct Kernel<P> {
    module: Arc<dyn Module>,
    image: &'static Image,
    pe: Arc<Pe>,
    params: PhantomData<fn(P) -> P>,
}

impl Context {
    /// Collective over the PEs that have a GPU. Loads a kernel, or finds it loaded already.
    ///
    /// It waits for this PE's streams, so load a kernel before launching any kernel that waits for
    /// it.
    #[track_caller]
    pub fn load<P: Params>(&self, kernel: KernelFn<P>) -> Result<Kernel<P>> {
        // SAFETY: `KernelCode` guarantees that its image takes the parameters `P`.
        unsafe { self.load_image(kernel().image()) }
    }

    /// # Safety
    /// The code in `image` takes the parameters `P`.
    #[doc(hidden)]
    #[track_caller]
    pub unsafe fn load_image<P: Params>(&self, image: &'static Image) -> Result<Kernel<P>> {
        let pe = &self.pe;
        let load = |gpu: &DeviceState, is_first| {
            let key = std::ptr::from_ref(image) as usize;
            if let Some(module) = lock(&gpu.modules).get(&key) {
                return Ok(Arc::clone(module));
            }
            if is_first {
                listing::dump(image, gpu.backend.info(), &pe.process.settings)?;
            }
            // The proxy writes the lines that kernels print.
            if gpu.backend.info().is_emulated() || code::prints(image) {
                pe.start_proxy(gpu)?;
            }
            let module = gpu.backend.load(image, gpu.handle, gpu.streams.main())?;
            lock(&gpu.modules).insert(key, Arc::clone(&module));
            Ok(module)
        };
        let module = pe.call("load", || {
            let team = pe.device_team()?;
            let gpu = pe.link(team, Call::Load)?;
            let mut exchange = team.channel.enter();
            // Loading waits for the whole GPU, so no PE may have a kernel running at that time.
            pe.settle(&mut exchange, Call::Load)?;
            exchange.agree(Call::Load, load(gpu, team.channel.rank == 0))
        })?;
        Ok(Kernel { module, image, pe: Arc::clone(pe), params: PhantomData })
    }

    /// Initialises a `CUmodule` of symheap kernels that other code has loaded, so that their
    /// failures are reported. Any other module is accepted and left unchanged.
    ///
    /// # Safety
    /// `module` is loaded in [`cuda_context`](Self::cuda_context).
    #[track_caller]
    pub unsafe fn module_init(&self, module: *mut std::ffi::c_void) -> Result<()> {
        self.synchronize()?;
        self.pe.call("module_init", || {
            let gpu = self.pe.gpu()?;
            // Its kernels may print.
            self.pe.start_proxy(gpu)?;
            // SAFETY: `module` is loaded in this PE's CUDA context, as this function requires.
            unsafe { gpu.backend.init_module(module, gpu.handle, gpu.streams.main()) }
        })
    }

    /// Waits for this PE's streams, after which the module's owner may unload it.
    #[track_caller]
    pub fn module_finalize(&self, _module: *mut std::ffi::c_void) -> Result<()> {
        self.synchronize()
    }
}

impl<P: Params> Kernel<P> {
    /// Queues the kernel and returns. `args` is a tuple of an [`Arg`] for each parameter.
    ///
    /// Blocks may run one after another. A kernel that waits for other blocks or PEs therefore
    /// needs [`launch_collective`](Self::launch_collective), unless its grid is certain to be
    /// resident.
    #[track_caller]
    pub fn launch(&self, launch: Launch<'_>, args: impl Args<P>) -> Result<()> {
        self.pe.call("launch", || self.start(&launch, self.prepare(&launch, args)?, false))
    }

    /// Collective over the PEs that have a GPU. Like [`launch`](Self::launch), but all blocks of
    /// all PEs are resident at the same time, so they may wait for each other. If one PE's launch
    /// is refused, no PE launches.
    #[track_caller]
    pub fn launch_collective(&self, launch: Launch<'_>, args: impl Args<P>) -> Result<()> {
        let prepare = || {
            let params = self.prepare(&launch, args)?;
            let (blocks, most) = (launch.config.grid.count(), self.most_blocks(&launch)?);
            ensure!(
                blocks <= most,
                Limit,
                "a grid of {blocks} blocks is too large for a collective launch of `{}`: the largest that \
                 fits is {most} blocks of {} threads, with {} PE(s) on the GPU",
                self.image.name,
                launch.config.block.count(),
                self.pe.gpu()?.sharers()
            );
            Ok(params)
        };
        self.pe.call("launch_collective", || {
            let params = self.pe.device_team()?.channel.enter().agree(Call::Launch, prepare())?;
            // A failure ends the job, because the peers' kernels would wait for this one.
            self.start(&launch, params, true)
                .map_err(|error| self.pe.job.abort_for(&error.on(self.pe.me)))
        })
    }

    /// Returns the largest grid, in blocks, for a collective launch that is otherwise like
    /// `launch`.
    ///
    /// PEs that share a GPU get equal shares of it. Each leaves room for one more block or cluster,
    /// which the host's atomics on device memory need.
    #[track_caller]
    pub fn max_collective_blocks(&self, mut launch: Launch<'_>) -> Result<usize> {
        launch.config.grid = launch.config.cluster;
        self.pe.call("max_collective_blocks", || {
            self.check(&launch).and_then(|()| self.most_blocks(&launch))
        })
    }

    #[track_caller]
    fn most_blocks(&self, launch: &Launch<'_>) -> Result<usize> {
        let cluster = launch.config.cluster.count();
        let clusters = self.module.resident_blocks(&launch.config)? / cluster;
        Ok(self.pe.gpu()?.own_share_with_room(clusters) * cluster)
    }

    #[track_caller]
    fn check(&self, launch: &Launch<'_>) -> Result<()> {
        let own_stream = launch.stream.is_none_or(|stream| Arc::ptr_eq(&stream.pe, &self.pe));
        ensure!(own_stream, Invalid, "the stream belongs to another context");
        let resources = self.module.resources();
        launch.config.check(self.image.name, &resources, self.pe.gpu()?.backend.info())
    }

    #[track_caller]
    fn prepare(&self, launch: &Launch<'_>, args: impl Args<P>) -> Result<P> {
        self.check(launch)?;
        args::Owner::resolve(&self.pe, args)
    }

    #[track_caller]
    fn start(&self, launch: &Launch<'_>, params: P, collective: bool) -> Result<()> {
        let gpu = self.pe.gpu()?;
        let (number, queue) =
            launch.stream.map_or((0, gpu.streams.main()), |stream| (stream.number, stream.queue()));
        let handle = gpu.handle_for(number, collective);
        // SAFETY: the image takes these parameters, and the buffers in them are not reused before
        // this PE's streams have been waited for.
        let launch =
            || unsafe { start(&*self.module, queue, &launch.config, handle, collective, params) };
        gpu.timed(queue, || self.image.name.into(), launch)
    }

    /// Sets an array in the kernel's constant memory. It waits for this PE's streams first.
    #[track_caller]
    pub fn set_constant<T: Pod, const N: usize, const ID: u64>(
        &self,
        _constant: Constant<T, N, ID>,
        values: &[T; N],
    ) -> Result<()> {
        self.pe.call("set_constant", || {
            self.pe.synchronize()?;
            self.module.set_constant(self.pe.gpu()?.streams.main(), ID, bytemuck::bytes_of(values))
        })
    }

    /// Sets an attribute for all later launches. The emulator ignores attributes.
    #[track_caller]
    pub fn set_attribute(&self, attribute: FunctionAttribute) -> Result<()> {
        self.pe.call("set_attribute", || {
            if let FunctionAttribute::SharedMemoryCarveout(percent) = attribute {
                ensure!(percent <= 100, Invalid, "a carve-out of {percent}% is more than all");
            }
            self.module.set_attribute(attribute)
        })
    }

    /// Returns the resources that the kernel uses on this GPU.
    pub fn resources(&self) -> Resources {
        self.module.resources()
    }
}

impl<P> fmt::Debug for Kernel<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.image.name).finish()
    }
}
