//! Transfers, signals, atomics and waits.

use symheap_device::abi::AmoOp;

use super::{BITS, BITS_AND_MEM, Family, STREAM, row};
use crate::types::class::*;

/// The C expression for the peer's address of the element at `at`, in an inline fast path.
fn there(at: &str, pes: &str) -> String {
    format!("symheap_there({at}, $, pe, symheap_direct_1.{pes})")
}

const LOAD: &str = "T old; __atomic_load(there, &old, __ATOMIC_ACQUIRE); return old;";
const STORE: &str = "__atomic_store(there, &value, __ATOMIC_RELAXED);";

pub fn transfers() -> Vec<Family> {
    const BUFFERS: &str = "T *dest, const T *source";
    const SIGNAL: &str = "uint64_t *sig_addr, uint64_t signal, int sig_op";
    let mut rows = vec![
        row("void shmem_@p(T *dest, T value, int pe)", "P$(dest, value, pe, CTX);")
            .of(RMA | HALF)
            .ctx()
            .device("p_$(...dest, bits(value), PE);")
            .inline(there("dest", "inline_pes"), STORE),
        row("T shmem_@g(const T *source, int pe)", "return G$(T, source, pe, CTX);")
            .of(RMA | HALF)
            .ctx()
            .device("return element<T>(g_$(...source, PE));")
            .inline(there("source", "inline_pes"), LOAD),
        row(
            format!("void shmemx_signal_op_on_stream({SIGNAL}, int pe, {STREAM})"),
            "symheap_transfer_on_stream(SITE, 1, NULL, NULL, 0, &sig_addr, signal, sig_op, pe, stream);",
        )
        .in_nvshmem(),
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
    let any = |family: Family| family.of(RMA | HALF).sized(BITS_AND_MEM).in_nvshmem();
    for (nbi, blocks) in [("", 1), ("_nbi", 0)] {
        for (way, is_put) in [("put", 1), ("get", 0)] {
            let parameters = format!("{BUFFERS}, size_t nelems, int pe");
            let body = format!("symheap_{way}(SITE, CTX, dest, source, nelems, pe);");
            let (on_peer, one) = match way {
                "put" => {
                    ("dest", "T value = *source; __atomic_store(there, &value, __ATOMIC_RELAXED);")
                }
                _ => {
                    ("source", "T old; __atomic_load(there, &old, __ATOMIC_ACQUIRE); *dest = old;")
                }
            };
            let is_one = format!(
                "__builtin_constant_p(nelems) && nelems == 1 ? {} : NULL",
                there(on_peer, "plain_pes")
            );
            let family =
                any(row(format!("void shmem_@{way}#{nbi}({parameters})"), body)).ctx().device(
                    format!("{way}_~(...SCOPE, {blocks}, dest, source, nelems * ($ / ~), PE);"),
                );
            rows.push(if nbi.is_empty() {
                family.inline(is_one, one)
            } else {
                family.at_once(true)
            });
            let body = format!(
                "symheap_transfer_on_stream(SITE, {is_put}, dest, source, nelems, NULL, 0, 0, pe, stream);"
            );
            rows.push(
                any(row(
                    format!("void shmemx_@{way}#{nbi}_on_stream({parameters}, {STREAM})"),
                    body,
                ))
                .at_once(blocks == 0),
            );
        }
        let parameters = format!("{BUFFERS}, size_t nelems, {SIGNAL}, int pe");
        let body =
            "symheap_put_signal(SITE, CTX, dest, source, nelems, sig_addr, signal, sig_op, pe);";
        rows.push(any(row(format!("void shmem_@put#_signal{nbi}({parameters})"), body)).ctx().device(
            format!("put_signal_~(...SCOPE, {blocks}, dest, source, nelems * ($ / ~), sig_addr, signal, sig_op, PE);")));
        let body = "symheap_transfer_on_stream(SITE, 1, dest, source, nelems, &sig_addr, signal, sig_op, pe, stream);";
        rows.push(
            any(row(
                format!("void shmemx_@put#_signal{nbi}_on_stream({parameters}, {STREAM})"),
                body,
            ))
            .at_once(blocks == 0),
        );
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
            let family = row(signature, body).of(RMA | HALF).sized(BITS).ctx();
            let in_kernel = format!("i{way}_$(...SCOPE, dest, source, dst, sst, nelems, PE);");
            rows.push(if form == "i" { family.device(in_kernel) } else { family });
        }
    }
    rows
}

pub fn atomics() -> Vec<Family> {
    use AmoOp::*;
    const ONE: (&str, &str) = ("T value, ", "BITS(value), 0");
    // A row has the op, the names of its fetching and of its non-fetching call (each a current and
    // a deprecated one), and its operands.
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
        // The core needs only the size for the standard's calls, but the dtype for the extensions.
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
            let intrinsic = |fetch: u32| {
                let words = words.replace("BITS", "bits");
                format!("atomic_^(...{}, {fetch}, dest, {words}, PE)", op as u32)
            };
            let fetched = format!("element<T>({})", intrinsic(1));
            let value = if operands.is_empty() { "1" } else { "value" };
            let update = format!("__atomic_fetch_{}(there, {value}, __ATOMIC_ACQ_REL);", op.name());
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
                        row(format!("T {prefix}_@atomic_{fetching}({parameters})"), &returns)
                            .device(format!("return {fetched};")),
                        "return ",
                    ),
                ),
                (
                    fetching,
                    row(
                        format!("void {prefix}_@atomic_{fetching}_nbi(T *fetch, {parameters})"),
                        delivers,
                    )
                    .device(format!("*fetch = {fetched};")),
                ),
                (
                    plain,
                    inline(
                        row(
                            format!("void {prefix}_@atomic_{plain}({parameters})"),
                            format!("{call};"),
                        )
                        .device(format!("{};", intrinsic(0)))
                        .at_once(true),
                        "",
                    ),
                ),
            ];
            let old = [
                (old_fetching, row(format!("T shmem_@{old_fetching}({parameters})"), returns)),
                (
                    old_plain,
                    row(format!("void shmem_@{old_plain}({parameters})"), format!("{call};"))
                        .at_once(true),
                ),
            ];
            let current = current
                .into_iter()
                .map(|(name, family)| (name, family.ctx().standard_in_nvshmem(classes == HALF)));
            let named = current
                .chain(old.into_iter().filter(|_| prefix == "shmem"))
                .filter(|(name, _)| !name.is_empty() && classes != 0);
            rows.extend(named.map(|(_, family)| family.of(classes).op(op as u32)));
        }
    }
    rows
}

pub fn waits() -> Vec<Family> {
    const ONE: &str = "T *ivar, int cmp, T cmp_value";
    const SIGNAL: &str = "uint64_t *sig_addr, int cmp, uint64_t cmp_value";
    let watch = "symheap_wait(SITE, ivar, cmp, BITS(cmp_value));";
    let until_changed = watch.replace("cmp,", "SHMEM_CMP_NE,");
    let mut rows = vec![
        row(format!("void shmem_@wait_until({ONE})"), watch)
            .of(AMO | SHORT)
            .device("wait_until_^(...ivar, cmp, bits(cmp_value));")
            .led(),
        row(format!("int shmem_@test({ONE})"), format!("return {watch}"))
            .device("return watch_^(...0, 0, ivar, 1, 0, 0, cmp, bits(cmp_value), 0);")
            .led()
            .of(AMO | SHORT)
            .at_once(true),
        row("void shmem_@wait(T *ivar, T cmp_value)", &until_changed).of(AMO | SHORT).typed_only(),
        row("void shmem_wait(long *ivar, long cmp_value)", until_changed),
        row("void shmem_wait_until(long *ivar, int cmp, long cmp_value)", watch),
        row(
            format!("uint64_t shmem_signal_wait_until({SIGNAL})"),
            "return symheap_wait(SITE, sig_addr, cmp, cmp_value);",
        )
        .device("return wait_until_u64(...sig_addr, cmp, cmp_value);")
        .led(),
        row("uint64_t shmem_signal_fetch(const uint64_t *sig_addr)", "").device(format!(
            "return atomic_u64(...{}, 1, sig_addr, 0, 0, team_my_pe(...0));",
            AmoOp::Fetch as u32
        )),
        row(
            format!("void shmemx_@wait_until_on_stream({ONE}, {STREAM})"),
            "symheap_wait_on_stream(SITE, ivar, 1, NULL, cmp, BITS(cmp_value), NULL, stream);",
        )
        .of(AMO | SHORT)
        .in_nvshmem(),
        row(
            format!("void shmemx_signal_wait_until_on_stream({SIGNAL}, {STREAM})"),
            "symheap_wait_on_stream(SITE, sig_addr, 1, NULL, cmp, cmp_value, NULL, stream);",
        )
        .in_nvshmem(),
    ];
    for verb in ["wait_until", "test"] {
        for (quantifier, name) in ["all", "any", "some"].into_iter().enumerate() {
            for (suffix, value, values, operands) in [
                ("", "T cmp_value", "&cmp_value, 0", "bits(cmp_value), 0"),
                ("_vector", "const T *cmp_values", "cmp_values, 1", "0, cmp_values"),
            ] {
                let (result, keyword) = match (name, verb) {
                    ("all", "test") => ("int", "return "),
                    ("all", _) => ("void", ""),
                    _ => ("size_t", "return "),
                };
                let (indices, found) =
                    if name == "some" { ("size_t *indices, ", "indices") } else { ("", "0") };
                let signature = format!(
                    "{result} shmem_@{verb}_{name}{suffix}(T *ivars, size_t nelems, {indices}const int *status, int cmp, {value})"
                );
                let body = format!(
                    "{keyword}symheap_wait_many(SITE, ivars, nelems, {found}, status, cmp, {values});"
                );
                let blocks = u8::from(verb != "test");
                rows.push(
                    row(signature, body)
                        .device(format!("{keyword}watch_^(...{quantifier}, {blocks}, ivars, nelems, {found}, status, cmp, {operands});"))
                        .of(AMO | SHORT)
                        .op(quantifier as u32)
                        .at_once(verb == "test"),
                );
            }
        }
    }
    rows
}
