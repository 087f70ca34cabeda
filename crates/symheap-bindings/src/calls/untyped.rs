//! Set-up, queries, teams, contexts, spaces and memory.

use super::{Family, row};

pub fn untyped() -> Vec<Family> {
    // These forward to the core's function of the same name and parameters.
    let forwarded = [
        "void shmem_init(void)",
        "int shmem_init_thread(int requested, int *provided)",
        "void shmem_query_initialized(int *initialized)",
        "int shmem_pe_accessible(int pe)",
        "int shmem_addr_accessible(const void *addr, int pe)",
        "void *shmem_team_ptr(shmem_team_t team, const void *dest, int pe)",
        "void *shmem_realloc(void *ptr, size_t size)",
        "int shmem_team_is_valid(shmem_team_t team)",
        "int shmem_team_get_config(shmem_team_t team, long config_mask, shmem_team_config_t *config)",
        "int shmem_team_split_strided(shmem_team_t parent_team, int start, int stride, int size, \
         const shmem_team_config_t *config, long config_mask, shmem_team_t *new_team)",
        "int shmem_team_split_2d(shmem_team_t parent_team, int xrange, \
         const shmem_team_config_t *xaxis_config, long xaxis_mask, shmem_team_t *xaxis_team, \
         const shmem_team_config_t *yaxis_config, long yaxis_mask, shmem_team_t *yaxis_team)",
        "int shmemx_team_create(const int *pes, int npes, shmem_team_t *team)",
        "int shmem_team_create_ctx(shmem_team_t team, long options, shmem_ctx_t *ctx)",
        "void shmem_ctx_destroy(shmem_ctx_t ctx)",
        "int shmem_ctx_get_team(shmem_ctx_t ctx, shmem_team_t *team)",
        "void shmem_set_lock(long *lock)",
        "int shmem_test_lock(long *lock)",
        "void shmem_clear_lock(long *lock)",
        "int shmem_space_create(const shmem_space_config_t *config, shmem_space_t *space, shmem_team_t *team)",
        "int shmem_space_destroy(shmem_space_t space)",
        "int shmem_space_get_team(shmem_space_t space, shmem_team_t *team)",
        "int shmem_space_get_device_type(shmem_space_t space, shmem_device_type_t *type)",
        "int shmem_space_get_caps(shmem_space_t space, shmem_space_cap_t *caps)",
        "void start_pes(int npes)",
    ];
    let others = [
        row("void shmem_finalize(void)", "").in_nvshmem(),
        row("void shmem_query_thread(int *provided)", "").in_nvshmem(),
        row("void shmem_team_destroy(shmem_team_t team)", "").in_nvshmem(),
        row("void shmemx_quiet_on_stream(shmemx_stream_t stream)", "").in_nvshmem(),
        row("SYMHEAP_NORETURN void shmem_global_exit(int status)", "")
            .device("global_exit(...status); __builtin_unreachable();"),
        row("int shmem_my_pe(void)", "").device("return team_my_pe(...0);"),
        row("int shmem_n_pes(void)", "").device("return team_n_pes(...0);"),
        row("int shmem_team_my_pe(shmem_team_t team)", "").device("return team_my_pe(...team);"),
        row("int shmem_team_n_pes(shmem_team_t team)", "").device("return team_n_pes(...team);"),
        row("int shmem_team_translate_pe(shmem_team_t src_team, int src_pe, shmem_team_t dest_team)", "")
            .device("return team_translate_pe(...src_team, src_pe, dest_team);"),
        row("int _my_pe(void)", "return symheap_my_pe(SITE);"),
        row("int _num_pes(void)", "return symheap_n_pes(SITE);"),
        row(
            "void shmem_info_get_version(int *major, int *minor)",
            "*major = SHMEM_MAJOR_VERSION, *minor = SHMEM_MINOR_VERSION;",
        ),
        row("void shmem_info_get_name(char *name)", "strcpy(name, SHMEM_VENDOR_STRING);"),
        row("void shmem_pcontrol(int level, ...)", "/* for profilers to replace */"),
        row(
            "void *shmem_ptr(const void *dest, int pe)",
            "return symheap_team_ptr(SITE, SHMEM_TEAM_WORLD, dest, pe);",
        )
        .device("return (void *)ptr(...dest, pe);"),
        row(
            "int shmem_ctx_create(long options, shmem_ctx_t *ctx)",
            "return symheap_team_create_ctx(SITE, SHMEM_TEAM_WORLD, options, ctx);",
        ),
        row(
            "void shmem_ctx_session_start(shmem_ctx_t ctx, long options, const shmem_ctx_session_config_t *config, long config_mask)",
            "symheap_session(SITE, ctx);",
        ),
        row("void shmem_ctx_session_stop(shmem_ctx_t ctx)", "symheap_session(SITE, ctx);"),
        row("void shmem_fence(void)", "symheap_fence(SITE, CTX);")
            .ctx()
            .device("fence(...SCOPE);")
            .inline("symheap_direct_1.plain_pes", "__atomic_thread_fence(__ATOMIC_RELEASE);"),
        row("void shmem_quiet(void)", "symheap_quiet(SITE, CTX);")
            .ctx()
            .device("quiet(...SCOPE);")
            .inline("symheap_direct_1.plain_pes", "__atomic_thread_fence(__ATOMIC_SEQ_CST);"),
        row(
            "void shmem_pe_quiet(const int *target_pes, size_t npes)",
            "symheap_pe_quiet(SITE, CTX, target_pes, npes);",
        )
        .ctx(),
    ];
    forwarded.into_iter().map(|signature| row(signature, "")).chain(others).collect()
}

pub fn memory() -> Vec<Family> {
    let owners = [
        ("shmem_", "", "SHMEM_TEAM_INVALID, SHMEM_SPACE_DEFAULT"),
        ("shmemg_", "", "SHMEM_TEAM_INVALID, SHMEM_SPACE_DEVICE"),
        ("nvshmem_", "", "SHMEM_TEAM_INVALID, SHMEM_SPACE_DEVICE"),
        ("shmem_space_", "shmem_space_t space, ", "SHMEM_TEAM_INVALID, space"),
        ("shmem_team_", "shmem_team_t team, ", "team, SHMEM_SPACE_INVALID"),
    ];
    let mut rows = Vec::new();
    for (prefix, first, owner) in owners {
        let allocate = |name, parameters, request| {
            row(
                format!("void *{prefix}{name}({first}{parameters})"),
                format!("return symheap_allocate(SITE, {owner}, {request});"),
            )
        };
        // `shmem_free` looks up the space, so that moving a buffer to another space changes only
        // the call that allocates it.
        let freer =
            if prefix == "shmem_" { "SHMEM_TEAM_INVALID, SHMEM_SPACE_INVALID" } else { owner };
        rows.extend([
            allocate("malloc", "size_t size", "size, 1, 1, 0"),
            allocate("calloc", "size_t count, size_t size", "count, size, 1, 1"),
            allocate("align", "size_t alignment, size_t size", "size, 1, alignment, 0"),
            row(
                format!("void {prefix}free({first}void *ptr)"),
                format!("symheap_free(SITE, {freer}, ptr);"),
            ),
        ]);
    }
    let [malloc, align, free] = [0, 2, 3].map(|index| rows[index].body.clone());
    let space = "SPACE_FOR(hints)";
    rows.extend([
        row(
            "void *shmem_malloc_with_hints(size_t size, long hints)",
            malloc.replace("SHMEM_SPACE_DEFAULT", space),
        ),
        row("void *shmalloc(size_t size)", malloc),
        row("void *shmemalign(size_t alignment, size_t size)", align),
        row("void shfree(void *ptr)", free),
        row("void *shrealloc(void *ptr, size_t size)", "return symheap_realloc(SITE, ptr, size);"),
    ]);
    rows
}
