//! Where each binding is, and what its names are in C.

use std::process::Command;

use Size::{Equal, Padded, Prefix};

/// How the size of a Rust structure relates to that of the C structure.
#[derive(Clone, Copy, PartialEq)]
pub enum Size {
    Equal,
    /// Only the library allocates it, so Rust declares only its beginning.
    Prefix,
    /// Rust leaves room for the members of later versions.
    Padded,
}

/// Names are given as lists of `rust=c` words, in which `-` stands for no counterpart.
pub struct Binding {
    pub name: &'static str,
    /// Paths under `src`.
    pub files: &'static [&'static str],
    pub headers: &'static [&'static str],
    /// The compiler's flags that find the headers.
    pub flags: fn() -> Vec<String>,
    /// A constant has this prefix in C, unless `constants` has it.
    pub prefix: &'static str,
    /// For a table of functions, this has the object's type and member instead.
    pub constants: &'static str,
    /// The Rust name, the C name, and the fields whose names differ. `c..` is the first of several
    /// members that a field stands for. Fields called `rest` or beginning with `_` are not compared.
    pub structures: &'static [(&'static str, &'static str, Size, &'static str)],
    /// Gives the C name of a function pointer's field.
    pub function: fn(&str) -> String,
    /// Assertions about declarations that are inside function bodies.
    pub extra: &'static str,
    /// Pieces of the source, each with a wrong replacement.
    pub mistakes: &'static [(&'static str, &'static str)],
}

pub const ALL: [&Binding; 3] = [&LIBFABRIC, &PMIX, &CUDA];

fn pkg_config(package: &str) -> Vec<String> {
    let flags = Command::new("pkg-config").args(["--cflags", package]).output();
    let flags = flags.map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&flags).split_whitespace().map(String::from).collect()
}

const LIBFABRIC: Binding = Binding {
    name: "libfabric",
    files: &["transport/ofi/sys.rs", "transport/ofi/library.rs"],
    headers: &[
        "rdma/fabric.h",
        "rdma/fi_cm.h",
        "rdma/fi_domain.h",
        "rdma/fi_endpoint.h",
        "rdma/fi_errno.h",
        "rdma/fi_rma.h",
    ],
    flags: || pkg_config("libfabric"),
    prefix: "FI_",
    constants: "VERSIONS=- SHARED_RECEIVES=- AGAIN=- OPT_MAX_MSG_SIZE=-
        WITH_CUDA_OPTION=- WITH_DMABUF=- OPT_CUDA_API_PERMITTED=- MR_DMABUF=-
        FabricOps=fid_fabric,ops DomainOps=fid_domain,ops MrOps=fid_domain,mr AvOps=fid_av,ops
        CqOps=fid_cq,ops EpOps=fid_ep,ops CmOps=fid_ep,cm MsgOps=fid_ep,msg RmaOps=fid_ep,rma",
    structures: &[
        ("Info", "fi_info", Prefix, ""),
        ("TxAttr", "fi_tx_attr", Prefix, ""),
        ("EpAttr", "fi_ep_attr", Prefix, ""),
        ("DomainAttr", "fi_domain_attr", Prefix, ""),
        ("FabricAttr", "fi_fabric_attr", Prefix, ""),
        ("AvAttr", "fi_av_attr", Equal, ""),
        ("CqAttr", "fi_cq_attr", Equal, ""),
        ("MrAttr", "fi_mr_attr", Padded, ""),
        ("CqEntry", "fi_cq_data_entry", Equal, ""),
        ("CqError", "fi_cq_err_entry", Padded, ""),
        ("RmaMessage", "fi_msg_rma", Equal, ""),
        ("Object", "fid", Equal, "fields=-"),
        ("Ops", "fi_ops", Prefix, ""),
        ("FabricOps", "fi_ops_fabric", Prefix, ""),
        ("DomainOps", "fi_ops_domain", Prefix, ""),
        ("MrOps", "fi_ops_mr", Prefix, ""),
        ("AvOps", "fi_ops_av", Prefix, ""),
        ("CqOps", "fi_ops_cq", Prefix, ""),
        ("EpOps", "fi_ops_ep", Prefix, ""),
        ("CmOps", "fi_ops_cm", Prefix, ""),
        ("MsgOps", "fi_ops_msg", Prefix, ""),
        ("RmaOps", "fi_ops_rma", Prefix, ""),
    ],
    function: |field| format!("fi_{field}"),
    extra: "
        static_assert(FI_EAGAIN == EAGAIN && FI_HMEM_SYSTEM == 0 && FI_VERSION(1, 9) == (1 << 16 | 9));
        static_assert(FI_SOCKADDR < FI_SOCKADDR_IN && FI_SOCKADDR_IN < FI_SOCKADDR_IN6);
        #if FI_MAJOR_VERSION >= 2
        static_assert(FI_OPT_MAX_MSG_SIZE == 12 && FI_OPT_CUDA_API_PERMITTED == 10 && FI_MR_DMABUF == 1ull << 40);
        static_assert(offsetof(fi_mr_dmabuf, len) == 16 && offsetof(fi_mr_dmabuf, base_addr) == 24);
        #endif
        static_assert(sizeof(fi_context2) == 8 * sizeof(size_t));
        static_assert(offsetof(fid_mr, mem_desc) == sizeof(fid) && offsetof(fid_mr, key) == sizeof(fid) + 8);
        static_assert(offsetof(iovec, iov_len) == 8 && sizeof(iovec) == 16);
        static_assert(offsetof(fi_rma_iov, len) == 8 && offsetof(fi_rma_iov, key) == 16);",
    mistakes: &[
        ("HMEM: u64 = 1 << 47", "HMEM: u64 = 1 << 46"),
        ("_orders: [u64; 2]", "_orders: [u64; 1]"),
        ("pub mr_key_size: usize", "pub mr_key_size: u32"),
        ("RmaOps 3", "RmaOps 4"),
        ("fn(Fid, *const Fid, c_int)", "fn(Fid, *const Fid)"),
    ],
};

const PMIX: Binding = Binding {
    name: "pmix",
    files: &["bootstrap/pmix.rs"],
    headers: &["pmix.h"],
    flags: || pkg_config("pmix"),
    prefix: "PMIX_",
    constants: "WILDCARD=PMIX_RANK_WILDCARD",
    structures: &[
        ("Process", "pmix_proc_t", Equal, "namespace=nspace"),
        ("Value", "pmix_value_t", Equal, "kind=type"),
        ("Info", "pmix_info_t", Equal, ""),
    ],
    function: |field| format!("PMIx_{}{}", field[..1].to_uppercase(), &field[1..]),
    extra: r#"
        static_assert(Same<int (*)(rust::Process *, rust::Info *, size_t), decltype(&PMIx_Init)>::value);
        static_assert(!__builtin_strcmp(PMIX_JOB_SIZE, "pmix.job.size"));
        static_assert(!__builtin_strcmp(PMIX_COLLECT_DATA, "pmix.collect"));"#,
    mistakes: &[("[u8; 512]", "[u8; 504]"), ("fn(u8, ", "fn(u32, ")],
};

const CUDA: Binding = Binding {
    name: "cuda",
    files: &["gpu/cuda/driver.rs"],
    headers: &["cuda.h"],
    flags: || vec![format!("-I{}/include", std::env::var("CUDA_HOME").unwrap_or("/usr/local/cuda".into()))],
    prefix: "CUDA_",
    constants: "LIBRARY=- MAX_BATCH=-
        ERROR_CAPTURE_UNSUPPORTED=CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        ERROR_CAPTURE_IMPLICIT=CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
        DEVICE_MULTIPROCESSORS=CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        DEVICE_MAJOR=CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        DEVICE_MINOR=CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
        DEVICE_USES_HOST_POINTERS=CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        DEVICE_SHARED_BYTES=CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        DEVICE_VIRTUAL_MEMORY=CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        DEVICE_RDMA_WITH_VIRTUAL_MEMORY=CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
        DEVICE_RDMA_FLUSHES=CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS
        DEVICE_RDMA_ORDERING=CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING
        RDMA_FLUSH_BY_HOST=CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST
        RDMA_ORDERED_FOR_ALL=CU_GPU_DIRECT_RDMA_WRITES_ORDERING_ALL_DEVICES
        RDMA_FLUSH_CURRENT_CONTEXT=CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX
        RDMA_FLUSH_TO_ALL=CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES
        DEVICE_DMA_BUF=CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED
        RANGE_DMA_BUF=CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
        DEVICE_MPS_ENABLED=CU_DEVICE_ATTRIBUTE_MPS_ENABLED
        PEER_ACCESS=CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED
        PEER_NATIVE_ATOMICS=CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
        FUNCTION_MAX_THREADS=CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        FUNCTION_SHARED_BYTES=CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        FUNCTION_LOCAL_BYTES=CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
        FUNCTION_REGISTERS=CU_FUNC_ATTRIBUTE_NUM_REGS
        FUNCTION_MAX_DYNAMIC_SHARED=CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        FUNCTION_CARVEOUT=CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        FUNCTION_NON_PORTABLE_CLUSTERS=CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        LAUNCH_COOPERATIVE=CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        LAUNCH_CLUSTER=CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        LAUNCH_CLUSTER_POLICY=CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE
        LAUNCH_EARLY=CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        LAUNCH_PRIORITY=CU_LAUNCH_ATTRIBUTE_PRIORITY
        LAUNCH_SYNC_DOMAIN=CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN
        CLUSTER_SPREAD=CU_CLUSTER_SCHEDULING_POLICY_SPREAD
        CLUSTER_LOAD_BALANCING=CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING
        JIT_ERROR_LOG=CU_JIT_ERROR_LOG_BUFFER
        JIT_ERROR_LOG_BYTES=CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES
        CONTEXT_SYNC_MEMOPS=CU_CTX_SYNC_MEMOPS
        WAIT_VALUE_EQUAL=CU_STREAM_WAIT_VALUE_EQ
        WRITE_VALUE_32=CU_STREAM_MEM_OP_WRITE_VALUE_32
        WRITE_VALUE_64=CU_STREAM_MEM_OP_WRITE_VALUE_64
        LIMIT_STACK=CU_LIMIT_STACK_SIZE
        STREAM_NON_BLOCKING=CU_STREAM_NON_BLOCKING
        CAPTURE_RELAXED=CU_STREAM_CAPTURE_MODE_RELAXED
        REGISTER_PORTABLE_AND_MAPPED=CU_MEMHOSTREGISTER_PORTABLE|CU_MEMHOSTREGISTER_DEVICEMAP
        ALLOCATION_PINNED=CU_MEM_ALLOCATION_TYPE_PINNED
        HANDLE_FILE_DESCRIPTOR=CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        LOCATION_DEVICE=CU_MEM_LOCATION_TYPE_DEVICE
        ACCESS_READ_WRITE=CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        POINTER_MEMORY_TYPE=CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        MEMORY_DEVICE=CU_MEMORYTYPE_DEVICE
        MEMORY_UNIFIED=CU_MEMORYTYPE_UNIFIED",
    structures: &[
        ("Object", "CUstream", Equal, ""),
        ("Allocation", "CUmemGenericAllocationHandle", Equal, ""),
        // It is either half of this structure. `Copy2d` checks where the second begins.
        (
            "Side",
            "CUDA_MEMCPY2D",
            Prefix,
            "origin=srcXInBytes.. memory=srcMemoryType host=srcHost at=srcDevice array=srcArray pitch=srcPitch",
        ),
        ("Copy2d", "CUDA_MEMCPY2D", Equal, "src=srcXInBytes.. dst=dstXInBytes.. bytes=WidthInBytes rows=Height"),
        (
            "AllocationProperties",
            "CUmemAllocationProp",
            Equal,
            "kind=type handle_types=requestedHandleTypes location_kind=location.type device=location.id
            for_windows=win32HandleMetaData compression=allocFlags.compressionType
            is_for_rdma=allocFlags.gpuDirectRDMACapable unused=allocFlags.usage..",
        ),
        (
            "WriteValue",
            "CUstreamBatchMemOpParams",
            Equal,
            "at=writeValue.address value=writeValue.value64 flags=writeValue.flags",
        ),
        ("Access", "CUmemAccessDesc", Equal, "location_kind=location.type device=location.id"),
        ("LaunchAttribute", "CUlaunchAttribute", Equal, "padding=pad"),
        (
            "LaunchConfig",
            "CUlaunchConfig",
            Equal,
            "grid=gridDimX.. block=blockDimX.. shared_bytes=sharedMemBytes stream=hStream
            attributes=attrs attribute_count=numAttrs",
        ),
    ],
    function: str::to_owned,
    extra: "static_assert(Same<int (*)(unsigned), decltype(&cuCtxSetFlags)>::value);",
    mistakes: &[("milliseconds: *mut f32", "milliseconds: *mut u32"), ("[c_uint; 16]", "[c_uint; 14]")],
};
