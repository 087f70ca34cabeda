//! The C source of the library's functions.

use std::fmt::Write;

use symheap_device::abi::{Code, Kind};

use crate::function::Function;
use crate::types::class;

/// Each is defined under its profiling name, for which its own is a weak alias.
pub fn definitions(functions: &[Function]) -> String {
    let mut text = String::new();
    for function in functions {
        let Function { family, name, result, .. } = function;
        let mut body = function.body.clone();
        if body.is_empty() {
            let core = format!(
                "symheap_{}",
                name.trim_start_matches("shmem_").trim_start_matches("shmemx_")
            );
            let parameters = format!("const struct site *, {}", function.parameters);
            let _ = writeln!(text, "{result}{core}({});", parameters.trim_end_matches(", void"));
            let arguments =
                ["SITE"].into_iter().chain(function.arguments()).collect::<Vec<_>>().join(", ");
            body = format!(
                "{}{core}({arguments});",
                if result.ends_with("void ") { "" } else { "return " }
            );
        }
        // The untyped calls that have an element are the waits, on 64-bit words.
        let word = if function.parameters.starts_with("long") { Kind::I64 } else { Kind::U64 };
        let (size, kind) = function.ty.map_or((8, Some(word)), |ty| (ty.size, ty.kind));
        let is_long = function.ty.is_some_and(|ty| ty.classes & class::LONG_DOUBLE != 0);
        let combine =
            match Code::from_code(family.op).filter(|_| is_long && body.contains("nreduce")) {
                Some(code) => format!("long_double_{code:?}").to_lowercase(),
                None => "NULL".into(),
            };
        let (kind, blocks) =
            (kind.map_or(u32::MAX, |kind| kind as u32), u8::from(!family.returns_at_once));
        assert!(name.len() < 55, "{name} does not fit a site");
        let _ = writeln!(
            text,
            "{} {{\n  static const struct site site = {{{size}, {kind}u, {}, {}, {blocks}, \"{name}\", {combine}}};\n  {body}\n}}\nWEAK({name});",
            function.signature("p"),
            family.op,
            family.call
        );
    }
    let inline = functions.iter().filter(|function| function.inline.is_some());
    let checks: String =
        inline.map(|function| format!(" |\n    REPLACED({})", function.name)).collect();
    text + &format!("bool symheap_is_profiled(void) {{\n  return 0{checks};\n}}\n")
}
