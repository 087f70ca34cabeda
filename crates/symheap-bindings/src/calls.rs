//! The one table of calls.
//!
//! A row is a signature and a body. In them `@` is a type's name and `T` the type, `#` is where a
//! sized form has its size, and `$` is the element's size in bytes. `SITE` describes the function to
//! the core, and `CTX` is its context. `BITS` and `VALUE` turn a `T` into a word and back.

use symheap_device::abi::{Call, Code, Update};

use crate::types::class::*;

/// Functions that differ only in their type or context.
#[derive(Clone, Default)]
pub struct Family {
    pub signature: String,
    pub body: String,
    /// With none, and no `sizes`, it is one function.
    pub classes: u32,
    /// A type must be in one of these too, if there is any.
    pub within: u32,
    pub sizes: &'static [&'static str],
    /// Whether each function has a twin that takes a context.
    pub has_ctx: bool,
    /// Whether C11 and C++ have it under its name without the type.
    pub is_generic: bool,
    pub op: u32,
    pub call: u32,
    pub returns_at_once: bool,
    /// For the headers, on the default context: an expression that is `there` unless the library
    /// must be called, and what to do then.
    pub inline: Option<(String, String)>,
}

fn row(signature: impl Into<String>, body: impl Into<String>) -> Family {
    Family { signature: signature.into(), body: body.into(), ..Family::default() }
}

impl Family {
    fn of(self, classes: u32) -> Self {
        Self { classes, is_generic: true, ..self }
    }

    fn typed_only(self) -> Self {
        Self { is_generic: false, ..self }
    }

    fn sized(self, sizes: &'static [&'static str]) -> Self {
        Self { sizes, ..self }
    }

    fn ctx(self) -> Self {
        Self { has_ctx: true, ..self }
    }

    fn op(self, op: u32) -> Self {
        Self { op, ..self }
    }

    fn call(self, call: Call) -> Self {
        Self { call: call as u32, ..self }
    }

    fn inline(self, there: impl Into<String>, body: impl Into<String>) -> Self {
        Self { inline: Some((there.into(), body.into())), ..self }
    }

    fn at_once(self, returns_at_once: bool) -> Self {
        Self { returns_at_once, ..self }
    }
}

const BITS: &[&str] = &["8", "16", "32", "64", "128"];
const BITS_AND_MEM: &[&str] = &["8", "16", "32", "64", "128", "mem"];
const STREAM: &str = "shmemx_stream_t stream";

/// The peer's address of the element at `at`, for an inline call.
fn there(at: &str, pes: &str) -> String {
    format!("symheap_there({at}, $, pe, symheap_direct_1.{pes})")
}

const LOAD: &str = "T old; __atomic_load(there, &old, __ATOMIC_ACQUIRE); return old;";
const STORE: &str = "__atomic_store(there, &value, __ATOMIC_RELAXED);";

pub fn all() -> Vec<Family> {
    [untyped(), memory(), transfers(), atomics(), waits(), movement(), reductions()].concat()
}

fn untyped() -> Vec<Family> {
    // These have a function of the same name and parameters in the core.
    let forwarded = [
        "void shmem_init(void)",
        "int shmem_init_thread(int requested, int *provided)",
        "void shmem_finalize(void)",
        "SYMHEAP_NORETURN void shmem_global_exit(int status)",
        "void shmem_query_thread(int *provided)",
        "void shmem_query_initialized(int *initialized)",
        "int shmem_my_pe(void)",
        "int shmem_n_pes(void)",
        "int shmem_pe_accessible(int pe)",
        "void *shmem_team_ptr(shmem_team_t team, const void *dest, int pe)",
        "void *shmem_realloc(void *ptr, size_t size)",
        "int shmem_team_my_pe(shmem_team_t team)",
        "int shmem_team_n_pes(shmem_team_t team)",
        "int shmem_team_is_valid(shmem_team_t team)",
        "int shmem_team_get_config(shmem_team_t team, long config_mask, shmem_team_config_t *config)",
        "int shmem_team_translate_pe(shmem_team_t src_team, int src_pe, shmem_team_t dest_team)",
        "int shmem_team_split_strided(shmem_team_t parent_team, int start, int stride, int size, \
         const shmem_team_config_t *config, long config_mask, shmem_team_t *new_team)",
        "int shmem_team_split_2d(shmem_team_t parent_team, int xrange, \
         const shmem_team_config_t *xaxis_config, long xaxis_mask, shmem_team_t *xaxis_team, \
         const shmem_team_config_t *yaxis_config, long yaxis_mask, shmem_team_t *yaxis_team)",
        "void shmem_team_destroy(shmem_team_t team)",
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
        "void shmemx_quiet_on_stream(shmemx_stream_t stream)",
        "void start_pes(int npes)",
    ];
    let others = [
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
        ),
        row(
            "int shmem_addr_accessible(const void *addr, int pe)",
            "return !!symheap_team_ptr(SITE, SHMEM_TEAM_WORLD, addr, pe);",
        ),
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
            .inline("symheap_direct_1.plain_pes", "__atomic_thread_fence(__ATOMIC_RELEASE);"),
        row("void shmem_quiet(void)", "symheap_quiet(SITE, CTX);")
            .ctx()
            .inline("symheap_direct_1.plain_pes", "__atomic_thread_fence(__ATOMIC_SEQ_CST);"),
        row(
            "void shmem_pe_quiet(const int *target_pes, size_t npes)",
            "symheap_pe_quiet(SITE, CTX, target_pes, npes);",
        )
        .ctx(),
    ];
    forwarded.into_iter().map(|signature| row(signature, "")).chain(others).collect()
}

fn memory() -> Vec<Family> {
    let owners = [
        ("shmem_", "", "SHMEM_TEAM_INVALID, SHMEM_SPACE_DEFAULT"),
        ("shmemg_", "", "SHMEM_TEAM_INVALID, SHMEM_SPACE_DEVICE"),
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
        // `shmem_free` finds the space, so that moving a buffer changes only its allocation.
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

fn transfers() -> Vec<Family> {
    const BUFFERS: &str = "T *dest, const T *source";
    const SIGNAL: &str = "uint64_t *sig_addr, uint64_t signal, int sig_op";
    let mut rows = vec![
        row("void shmem_@p(T *dest, T value, int pe)", "P$(dest, value, pe, CTX);")
            .of(RMA | HALF)
            .ctx()
            .inline(there("dest", "inline_pes"), STORE),
        row("T shmem_@g(const T *source, int pe)", "return G$(T, source, pe, CTX);")
            .of(RMA | HALF)
            .ctx()
            .inline(there("source", "inline_pes"), LOAD),
        row(
            format!("void shmemx_signal_op_on_stream({SIGNAL}, int pe, {STREAM})"),
            "symheap_transfer_on_stream(SITE, 1, NULL, NULL, 0, &sig_addr, signal, sig_op, pe, stream);",
        ),
    ];
    for (name, op) in [("set", "SHMEM_SIGNAL_SET"), ("add", "SHMEM_SIGNAL_ADD")] {
        let body = format!("symheap_signal(SITE, CTX, sig_addr, signal, {op}, pe);");
        rows.push(
            row(
                format!("void shmem_signal_{name}(uint64_t *sig_addr, uint64_t signal, int pe)"),
                body,
            )
            .ctx(),
        );
    }
    let any = |family: Family| family.of(RMA | HALF).sized(BITS_AND_MEM);
    for nbi in ["", "_nbi"] {
        for (way, is_put) in [("put", 1), ("get", 0)] {
            let parameters = format!("{BUFFERS}, size_t nelems, int pe");
            let body = format!("symheap_{way}(SITE, CTX, dest, source, nelems, pe);");
            let (far, one) = match way {
                "put" => {
                    ("dest", "T value = *source; __atomic_store(there, &value, __ATOMIC_RELAXED);")
                }
                _ => {
                    ("source", "T old; __atomic_load(there, &old, __ATOMIC_ACQUIRE); *dest = old;")
                }
            };
            let is_one = format!(
                "__builtin_constant_p(nelems) && nelems == 1 ? {} : NULL",
                there(far, "plain_pes")
            );
            let family = any(row(format!("void shmem_@{way}#{nbi}({parameters})"), body)).ctx();
            rows.push(if nbi.is_empty() {
                family.inline(is_one, one)
            } else {
                family.at_once(true)
            });
            let body = format!(
                "symheap_transfer_on_stream(SITE, {is_put}, dest, source, nelems, NULL, 0, 0, pe, stream);"
            );
            rows.push(any(row(
                format!("void shmemx_@{way}#{nbi}_on_stream({parameters}, {STREAM})"),
                body,
            )));
        }
        let parameters = format!("{BUFFERS}, size_t nelems, {SIGNAL}, int pe");
        let body =
            "symheap_put_signal(SITE, CTX, dest, source, nelems, sig_addr, signal, sig_op, pe);";
        rows.push(any(row(format!("void shmem_@put#_signal{nbi}({parameters})"), body)).ctx());
        let body = "symheap_transfer_on_stream(SITE, 1, dest, source, nelems, &sig_addr, signal, sig_op, pe, stream);";
        rows.push(any(row(
            format!("void shmemx_@put#_signal{nbi}_on_stream({parameters}, {STREAM})"),
            body,
        )));
    }
    for (way, is_put) in [("put", 1), ("get", 0)] {
        for (form, parameters, counts) in [
            ("i", "size_t nelems", "1, nelems"),
            ("ib", "size_t bsize, size_t nblocks", "bsize, nblocks"),
        ] {
            let signature = format!(
                "void shmem_@{form}{way}#({BUFFERS}, ptrdiff_t dst, ptrdiff_t sst, {parameters}, int pe)"
            );
            let body = format!(
                "symheap_strided(SITE, CTX, {is_put}, dest, source, dst, sst, {counts}, pe);"
            );
            rows.push(row(signature, body).of(RMA | HALF).sized(BITS).ctx());
        }
    }
    rows
}

fn atomics() -> Vec<Family> {
    use Update::*;
    const ONE: (&str, &str) = ("T value, ", "BITS(value), 0");
    // The names that return the old value and that do not, each with its deprecated one.
    let table = [
        (Fetch, ["fetch", "fetch"], ["", ""], ("", "0, 0")),
        (Set, ["", ""], ["set", "set"], ONE),
        (Swap, ["swap", "swap"], ["", ""], ONE),
        (
            CompareSwap,
            ["compare_swap", "cswap"],
            ["", ""],
            ("T cond, T value, ", "BITS(value), BITS(cond)"),
        ),
        (Add, ["fetch_inc", "finc"], ["inc", "inc"], ("", "1, 0")),
        (Add, ["fetch_add", "fadd"], ["add", "add"], ONE),
        (And, ["fetch_and", ""], ["and", ""], ONE),
        (Or, ["fetch_or", ""], ["or", ""], ONE),
        (Xor, ["fetch_xor", ""], ["xor", ""], ONE),
        (Min, ["fetch_min", ""], ["min", ""], ONE),
        (Max, ["fetch_max", ""], ["max", ""], ONE),
    ];
    let mut rows = Vec::new();
    for (op, [fetching, old_fetching], [plain, old_plain], (operands, words)) in table {
        // The standard's calls, whose core needs only the size, and the extensions, whose does not.
        let (standard, extended) = match op {
            Fetch | Set | Swap => (AMO | FLOAT, HALF),
            Min | Max => (0, AMO),
            Add if !operands.is_empty() => (AMO, FLOAT | HALF),
            _ => (AMO, 0),
        };
        let target = if op == Fetch { "const T *dest" } else { "T *dest" };
        for (classes, prefix, core) in
            [(standard, "shmem", "symheap_atomic$"), (extended, "shmemx", "symheap_atomic")]
        {
            let (parameters, call) = (
                format!("{target}, {operands}int pe"),
                format!("{core}(SITE, CTX, dest, {words}, pe)"),
            );
            let (returns, delivers) = (
                format!("return VALUE(T, {call});"),
                format!("T old = VALUE(T, {call}); symheap_deliver(SITE, fetch, &old);"),
            );
            let value = if operands.is_empty() { "1" } else { "value" };
            let update = format!(
                "__atomic_fetch_{}(there, {value}, __ATOMIC_ACQ_REL);",
                format!("{op:?}").to_lowercase()
            );
            let inline = |family: Family, keyword| {
                let body = match op {
                    _ if prefix != "shmem" => return family,
                    Fetch => LOAD.into(),
                    Set => STORE.into(),
                    Swap => "T old; __atomic_exchange(there, &value, &old, __ATOMIC_ACQ_REL); return old;".into(),
                    CompareSwap => "__atomic_compare_exchange(there, &cond, &value, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE); return cond;".into(),
                    _ => format!("{keyword}{update}"),
                };
                family.inline(there("dest", "inline_pes"), body)
            };
            let current = [
                (
                    fetching,
                    inline(
                        row(format!("T {prefix}_@atomic_{fetching}({parameters})"), &returns),
                        "return ",
                    ),
                ),
                (
                    fetching,
                    row(
                        format!("void {prefix}_@atomic_{fetching}_nbi(T *fetch, {parameters})"),
                        delivers,
                    ),
                ),
                (
                    plain,
                    inline(
                        row(
                            format!("void {prefix}_@atomic_{plain}({parameters})"),
                            format!("{call};"),
                        ),
                        "",
                    ),
                ),
            ];
            let old = [
                (old_fetching, row(format!("T shmem_@{old_fetching}({parameters})"), returns)),
                (
                    old_plain,
                    row(format!("void shmem_@{old_plain}({parameters})"), format!("{call};")),
                ),
            ];
            let current = current.into_iter().map(|(name, family)| (name, family.ctx()));
            let named = current
                .chain(old.into_iter().filter(|_| prefix == "shmem"))
                .filter(|(name, _)| !name.is_empty() && classes != 0);
            rows.extend(named.map(|(_, family)| family.of(classes).op(op as u32)));
        }
    }
    rows
}

fn waits() -> Vec<Family> {
    const ONE: &str = "T *ivar, int cmp, T cmp_value";
    const SIGNAL: &str = "uint64_t *sig_addr, int cmp, uint64_t cmp_value";
    let watch = "symheap_watch(SITE, ivar, cmp, BITS(cmp_value));";
    let until_changed = watch.replace("cmp,", "SHMEM_CMP_NE,");
    let mut rows = vec![
        row(format!("void shmem_@wait_until({ONE})"), watch).of(AMO | SHORT),
        row(format!("int shmem_@test({ONE})"), format!("return {watch}"))
            .of(AMO | SHORT)
            .at_once(true),
        row("void shmem_@wait(T *ivar, T cmp_value)", &until_changed).of(AMO | SHORT).typed_only(),
        row("void shmem_wait(long *ivar, long cmp_value)", until_changed),
        row("void shmem_wait_until(long *ivar, int cmp, long cmp_value)", watch),
        row(
            format!("uint64_t shmem_signal_wait_until({SIGNAL})"),
            "return symheap_watch(SITE, sig_addr, cmp, cmp_value);",
        ),
        row("uint64_t shmem_signal_fetch(const uint64_t *sig_addr)", ""),
        row(
            format!("void shmemx_@wait_until_on_stream({ONE}, {STREAM})"),
            "symheap_watch_on_stream(SITE, ivar, cmp, BITS(cmp_value), stream);",
        )
        .of(AMO),
        row(
            format!("void shmemx_signal_wait_until_on_stream({SIGNAL}, {STREAM})"),
            "symheap_watch_on_stream(SITE, sig_addr, cmp, cmp_value, stream);",
        ),
    ];
    for verb in ["wait_until", "test"] {
        for (quantifier, name) in ["all", "any", "some"].into_iter().enumerate() {
            for (suffix, value, values) in [
                ("", "T cmp_value", "&cmp_value, 0"),
                ("_vector", "const T *cmp_values", "cmp_values, 1"),
            ] {
                let (result, keyword) = match (name, verb) {
                    ("all", "test") => ("int", "return "),
                    ("all", _) => ("void", ""),
                    _ => ("size_t", "return "),
                };
                let (indices, found) =
                    if name == "some" { ("size_t *indices, ", "indices") } else { ("", "NULL") };
                let signature = format!(
                    "{result} shmem_@{verb}_{name}{suffix}(T *ivars, size_t nelems, {indices}const int *status, int cmp, {value})"
                );
                let body = format!(
                    "{keyword}symheap_watch_many(SITE, ivars, nelems, {found}, status, cmp, {values});"
                );
                rows.push(
                    row(signature, body)
                        .of(AMO | SHORT)
                        .op(quantifier as u32)
                        .at_once(verb == "test"),
                );
            }
        }
    }
    rows
}

const SET: &str = "int PE_start, int logPE_stride, int PE_size";

fn on_set(data: &str) -> String {
    format!("symheap_on_set(SITE, PE_start, logPE_stride, PE_size, pSync, {data});")
}

/// A team's collective, and its stream-ordered form.
fn on_team(name: &str, parameters: &str, data: &str) -> [Family; 2] {
    let (plain, extension) = (name.replacen("shmemx_", "shmem_", 1), "shmemx_");
    [
        row(
            format!("int {name}(shmem_team_t team{parameters})"),
            format!("return symheap_on_team(SITE, team, {data});"),
        ),
        row(
            format!(
                "int {}_on_stream(shmem_team_t team{parameters}, {STREAM})",
                plain.replacen("shmem_", extension, 1)
            ),
            format!("return symheap_on_stream(SITE, team, {data}, stream);"),
        ),
    ]
}

fn movement() -> Vec<Family> {
    let mut rows = Vec::new();
    for (name, call) in [("sync", Call::Sync), ("barrier", Call::Barrier)] {
        let forms = [
            row(
                format!("void shmem_{name}_all(void)"),
                "symheap_on_team(SITE, SHMEM_TEAM_WORLD, NULL);",
            ),
            row(format!("void shmem_{name}({SET}, long *pSync)"), on_set("NULL")),
            row(
                format!("void shmemx_{name}_all_on_stream({STREAM})"),
                "symheap_on_stream(SITE, SHMEM_TEAM_WORLD, NULL, stream);",
            ),
        ];
        let of_team = on_team(
            if call == Call::Sync { "shmem_team_sync" } else { "shmemx_barrier" },
            "",
            "NULL",
        );
        rows.extend(forms.into_iter().chain(of_team).map(|family| family.call(call)));
    }
    let table = [
        ("broadcast", Call::Broadcast, "size_t nelems, int PE_root", "PE_root, 0"),
        ("collect", Call::Collect, "size_t nelems", "0, 0"),
        ("fcollect", Call::Fcollect, "size_t nelems", "0, 0"),
        ("alltoall", Call::Alltoall, "size_t nelems", "0, 0"),
        ("alltoalls", Call::Alltoalls, "ptrdiff_t dst, ptrdiff_t sst, size_t nelems", "dst, sst"),
    ];
    for (name, call, rest, more) in table {
        let (parameters, data) =
            (format!("T *dest, const T *source, {rest}"), format!("DATA(nelems, {more})"));
        let forms = on_team(&format!("shmem_@{name}#"), &format!(", {parameters}"), &data);
        rows.extend(forms.map(|family| family.of(RMA | HALF).sized(&["mem"]).call(call)));
        rows.push(
            row(format!("void shmem_{name}#({parameters}, {SET}, long *pSync)"), on_set(&data))
                .sized(&["32", "64"])
                .call(call),
        );
    }
    rows
}

fn reductions() -> Vec<Family> {
    let mut rows = Vec::new();
    for code in (0..).map_while(Code::from_code) {
        let name = format!("{code:?}").to_lowercase();
        let classes = match code {
            Code::Sum | Code::Prod => RMA | HALF | COMPLEX,
            Code::Min | Code::Max => RMA | HALF,
            _ => INTEGER,
        };
        let mut forms = vec![
            ("shmem", "reduce", Call::Reduce),
            ("shmemx", "reducescatter", Call::ReduceScatter),
        ];
        if code == Code::Sum {
            forms.extend([("shmem", "inscan", Call::Inscan), ("shmem", "exscan", Call::Exscan)]);
        }
        for (prefix, form, call) in forms {
            let parameters = ", T *dest, const T *source, size_t nreduce";
            let [host, stream] =
                on_team(&format!("{prefix}_@{name}_{form}"), parameters, "DATA(nreduce, 0, 0)");
            let on_gpus = Family { within: INTEGER | FLOAT | HALF, ..stream };
            rows.extend(
                [host, on_gpus].map(|family| family.of(classes).op(code as u32).call(call)),
            );
        }
        let signature = format!(
            "void shmem_@{name}_to_all(T *dest, const T *source, int nreduce, {SET}, T *pWrk, long *pSync)"
        );
        let old = row(signature, on_set("DATA(nreduce, 0, 0)")).of(classes).typed_only();
        rows.push(
            Family { within: OLD | FLOAT | LONG_DOUBLE | COMPLEX, ..old }
                .op(code as u32)
                .call(Call::Reduce),
        );
    }
    rows
}
