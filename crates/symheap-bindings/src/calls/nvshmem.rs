//! The calls that only the NVSHMEM interface, or only kernels, have. Those named `nvshmemi_` are
//! helpers of the functions that the header defines inline.

use super::{BITS, Family, STREAM, row};
use crate::types::class::*;

pub fn nvshmem() -> Vec<Family> {
    // These forward to the core's function of the same name and parameters.
    let forwarded = [
        "int nvshmemx_init_status(void)",
        "int nvshmemx_team_get_uniqueid(uint64_t *uniqueid)",
        "int nvshmemi_team_init(shmem_team_t *team, uint64_t id, int contexts, int npes, int rank)",
        "int nvshmemi_make_id(void *id)",
        "int nvshmemi_share_of_gpu(int blocks)",
        "int nvshmemi_agree_launch(size_t blocks, int most, int refusal)",
        "void nvshmemi_launch_failed(const char *why)",
        "int nvshmemx_buffer_register(void *addr, size_t length)",
        "int nvshmemx_buffer_unregister(void *addr)",
        "void nvshmemx_buffer_unregister_all(void)",
        "void *nvshmemx_buffer_register_symmetric_at_preferred_address(void *buf_ptr, size_t size, void *preferred_addr, int flags)",
        "int nvshmemx_buffer_unregister_symmetric(void *mmap_ptr, size_t size)",
    ];
    let mut rows: Vec<_> = forwarded.into_iter().map(|signature| row(signature, "")).collect();
    let config = |name| format!("(shmem_team_config_t *){name}");
    let (x, y) = (config("x_contexts"), config("y_contexts"));
    rows.extend([
        row(
            "void *nvshmemx_buffer_register_symmetric(void *buf_ptr, size_t size, int flags)",
            "return symheap_buffer_register_symmetric_at_preferred_address(SITE, buf_ptr, size, NULL, flags);",
        ),
        row(
            "int nvshmemi_team_get_config(shmem_team_t team, long mask, int *x_contexts)",
            format!("return symheap_team_get_config(SITE, team, mask, {x});"),
        ),
        row(
            "int nvshmemi_team_split_strided(shmem_team_t parent, int start, int stride, int size, \
             const int *x_contexts, long mask, shmem_team_t *team)",
            format!("return symheap_team_split_strided(SITE, parent, start, stride, size, {x}, mask, team);"),
        ),
        row(
            "int nvshmemi_team_split_2d(shmem_team_t parent, int xrange, const int *x_contexts, long x_mask, \
             shmem_team_t *x_team, const int *y_contexts, long y_mask, shmem_team_t *y_team)",
            format!("return symheap_team_split_2d(SITE, parent, xrange, {x}, x_mask, x_team, {y}, y_mask, y_team);"),
        ),
        row(
            "void nvshmemx_signal_op(uint64_t *sig_addr, uint64_t signal, int sig_op, int pe)",
            "symheap_signal(SITE, CTX, sig_addr, signal, sig_op, pe);",
        )
        .device("signal_op(...sig_addr, signal, sig_op, PE);"),
        // A flush lets sources be reused, which a quiet guarantees too.
        row("void nvshmemx_flush(void)", "symheap_quiet(SITE, CTX);").device("quiet(...SCOPE);"),
        row(format!("void nvshmemx_flush_on_stream({STREAM})"), "symheap_quiet_on_stream(SITE, stream);"),
    ]);
    rows
}

/// NVSHMEM's stream-ordered and kernel-only calls. The OpenSHMEM interface has them as extensions.
pub fn extensions() -> Vec<Family> {
    let mut rows = vec![
        row(
            format!("void shmemx_@p_on_stream(T *dest, T value, int pe, {STREAM})"),
            "symheap_p_on_stream(SITE, dest, BITS(value), pe, stream);",
        ),
        row(
            format!("T shmemx_@g_on_stream(const T *source, int pe, {STREAM})"),
            "return VALUE(T, symheap_g_on_stream(SITE, source, pe, stream));",
        ),
        row(
            "int shmemx_@alltoallv(shmem_team_t team, T *dest, size_t dest_nelems, size_t *dest_offsets, \
             const T *source, size_t source_nelems, const size_t *source_offsets)",
            "",
        )
        .device("alltoallv_$(...SCOPE, team, dest, dest_nelems, dest_offsets, source, source_nelems, source_offsets); return 0;")
        .device_only(),
    ];
    rows = rows.into_iter().map(|family| family.of(INTEGER | FLOAT | HALF)).collect();
    for (way, is_put) in [("put", 1), ("get", 0)] {
        let signature = format!(
            "void shmemx_@i{way}#_on_stream(T *dest, const T *source, ptrdiff_t dst, ptrdiff_t sst, size_t nelems, int pe, {STREAM})"
        );
        let body = format!(
            "symheap_strided_on_stream(SITE, {is_put}, dest, source, dst, sst, nelems, pe, stream);"
        );
        rows.push(row(signature, body).of(RMA | HALF).sized(BITS));
    }
    for (suffix, value, values) in [
        ("", "T cmp_value", "BITS(cmp_value), NULL"),
        ("_vector", "const T *cmp_values", "0, cmp_values"),
    ] {
        let signature = format!(
            "void shmemx_@wait_until_all{suffix}_on_stream(T *ivars, size_t nelems, const int *status, int cmp, {value}, {STREAM})"
        );
        let body =
            format!("symheap_wait_on_stream(SITE, ivars, nelems, status, cmp, {values}, stream);");
        rows.push(row(signature, body).of(AMO | SHORT));
    }
    rows.into_iter().map(Family::in_nvshmem).collect()
}
