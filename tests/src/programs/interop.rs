//! Programs that start their jobs in other ways.

use std::ffi::c_void;
use std::sync::Mutex;

use symheap::{Builder, Context, ErrorKind, Foreign, Launch};

use super::assert_error;
use crate::kernels::basics as kernels;

pub fn main(name: &str) -> symheap::Result<()> {
    match name {
        "contexts" => contexts(),
        "early_leaver" => early_leaver(),
        "adopt" => adopt(),
        "many_threads" => many_threads(),
        _ => unreachable!("there is no program called {name}"),
    }
}

/// Runs jobs in turn in one process, with objects that outlive their context or are used with another.
fn contexts() -> symheap::Result<()> {
    assert_error(symheap::run(0, |_| Ok(())), ErrorKind::Invalid, &["at least one PE"]);
    assert_error(symheap::run(257, |_| Ok(())), ErrorKind::Limit, &["too many PEs", "257", "256"]);

    let ctx = Context::init()?;
    let (data, kernel) = (ctx.alloc_from(&[5u8])?, ctx.load(kernels::fill_late)?);
    assert_eq!((ctx.my_pe(), ctx.n_pes(), data.to_vec()?), (0, 1, vec![5]));
    ctx.finalize()?;
    assert_error(data.to_vec(), ErrorKind::Invalid, &["PE 0: ", "finalised"]);
    assert_error(kernel.launch(Launch::new(1, 1), (&data, 1)), ErrorKind::Invalid, &["finalised"]);

    let failed = symheap::run(3, |ctx| {
        if ctx.my_pe() == 2 { Ok("x".parse::<u8>()?) } else { Ok(ctx.barrier_all().map(|()| 0)?) }
    });
    let error = failed.expect_err("PE 2 fails");
    assert_eq!((error.kind(), error.pe()), (ErrorKind::Program, Some(2)));
    assert!(error.into_inner().is_some_and(|inner| inner.is::<std::num::ParseIntError>()));

    let shared = Mutex::new(None);
    let results = Builder::new().choose_gpu(|place| place.gpus - 1).run(2, |ctx| {
        let (ours, kernel) = (ctx.alloc::<u8>(1)?, ctx.load(kernels::fill_late)?);
        if ctx.my_pe() == 0 {
            shared.lock().expect("no thread panics").replace(ours);
        }
        ctx.barrier_all()?;
        if let Some(theirs) =
            shared.lock().expect("no thread panics").as_ref().filter(|_| ctx.my_pe() == 1)
        {
            assert_error(
                kernel.launch(Launch::new(1, 1), (theirs, 1)),
                ErrorKind::Invalid,
                &["PE 1: ", "another context, of PE 0"],
            );
        }
        Ok((ctx.my_pe(), ctx.gpu()?.ordinal))
    })?;
    let last = symheap::device_count()?.checked_sub(1);
    assert_eq!(results, [(0, last), (1, last)]);
    Ok(())
}

/// A PE's memory remains accessible to its peers after its process has exited.
fn early_leaver() -> symheap::Result<()> {
    let ctx = Context::init()?;
    let (data, pid) =
        (ctx.alloc_from(&[ctx.my_pe() + 40])?, ctx.alloc_from(&[std::process::id()])?);
    if ctx.my_pe() == 0 {
        let peer = format!("/proc/{}", ctx.g(pid.at(0), 1)?);
        while std::path::Path::new(&peer).exists() {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        assert_eq!(ctx.g(data.at(0), 1)?, 41);
    }
    Ok(())
}

/// Runs the maximum number of thread PEs on one GPU, and then one more.
fn many_threads() -> symheap::Result<()> {
    let all_on_one = || Builder::new().choose_gpu(|_| 0);
    let totals = all_on_one().run(32, |ctx| {
        let total = ctx.alloc(1)?;
        ctx.load(kernels::count_threads)?.launch_collective(Launch::new(2, 32), (total.at(0),))?;
        Ok(total.to_vec()?[0])
    })?;
    assert_eq!(totals[0], 32 * 64);
    assert_error(
        all_on_one().run(33, |ctx| Ok(ctx.gpu().map(drop)?)),
        ErrorKind::Limit,
        &["too many PEs", "33", "32 connections"],
    );
    assert_error(
        Builder::new().choose_gpu(|place| place.gpus).init(),
        ErrorKind::Invalid,
        &["PE 0: ", "usable ones"],
    );
    Ok(())
}

/// Uses a CUDA context, a stream, memory and a module that were created outside symheap.
fn adopt() -> symheap::Result<()> {
    type Raw = *mut c_void;
    // SAFETY: each driver function gets the arguments that its documentation requires, and
    // everything that symheap adopts lives until the process exits.
    unsafe {
        let driver = libloading::Library::new("libcuda.so.1").expect("there is a GPU");
        let call = |name: &str, [a, b, c]: [usize; 3]| {
            let function = driver
                .get::<unsafe extern "C" fn(usize, usize, usize) -> i32>(name)
                .expect("the driver has it");
            assert_eq!(function(a, b, c), 0, "{name}");
        };
        let made = |name, a, b| {
            let mut handle = 0usize;
            call(name, [&raw mut handle as usize, a, b]);
            handle
        };
        call("cuInit", [0; 3]);
        let context = made("cuCtxCreate_v2", 0, 0);
        let (stream, memory, mut values) =
            (made("cuStreamCreate", 1, 0), made("cuMemAlloc_v2", 12, 0), [1u32, 2, 3]);
        call("cuMemcpyHtoD_v2", [memory, values.as_ptr() as usize, 12]);
        call("cuCtxSynchronize", [0; 3]);

        let ctx = Builder::new().adopt_cuda_context(context as Raw).init()?;
        let adopted = ctx.adopt_cuda_stream(stream as Raw)?;
        assert_eq!(
            (ctx.cuda_context()?, adopted.cuda_stream()),
            (Some(context as Raw), Some(stream as Raw))
        );
        ctx.load(kernels::double_foreign)?
            .launch(Launch::new(1, 3).on(&adopted), (Foreign::new(memory as *mut u32, 3),))?;
        call("cuStreamSynchronize", [stream, 0, 0]);
        call("cuMemcpyDtoH_v2", [values.as_mut_ptr() as usize, memory, 12]);
        assert_eq!(values, [2, 4, 6]);

        let ptx =
            std::ffi::CString::new(symheap::listing(kernels::set_flag, symheap::Listing::Ptx, 80)?)
                .expect("PTX is text");
        let module = made("cuModuleLoadData", ptx.as_ptr() as usize, 0) as Raw;
        ctx.module_init(module)?;
        ctx.module_finalize(module)?;
        drop(adopted);
        ctx.finalize()
    }
}
