//! The leaves as LLVM's inline assembly, which the Python package gives to Numba and CuTe DSL.

use std::fmt::{Debug, Write};

use symheap_device::abi::{AmoOp, Code, Fault};

use crate::leaf::{self, ALTERNATIVE, Leaf, Line};

/// Each file's name and text.
pub fn files(leaves: &[Leaf]) -> Vec<(String, String)> {
    let Some((report, leaves)) = leaf::split(leaves) else { return Vec::new() };
    let report = body(report, "fault");
    let codes = [names(Code::from_code), names(AmoOp::from_code), names(Fault::from_code)];
    let [operators, updates, faults] = codes;
    let codes =
        format!(r#"{{"operators": {operators:?}, "updates": {updates:?}, "faults": {faults:?}}}"#);
    let files = leaves.map(|leaf| (format!("{}.ptx", leaf.name), block(leaf, &report)));
    files.chain([("codes.json".into(), codes)]).collect()
}

/// An enumeration's variants, in the order of their numbers.
fn names<T: Debug>(from_code: fn(u32) -> Option<T>) -> Vec<String> {
    (0..).map_while(from_code).map(|variant| format!("{variant:?}")).collect()
}

fn body(leaf: &Leaf, registers: &str) -> String {
    let line = |Line { portable, sm_90 }: &Line| match sm_90 {
        Some(sm_90) => format!("\n{portable}{ALTERNATIVE}{sm_90}"),
        None => format!("\n{portable}"),
    };
    let text: String = leaf.body.iter().map(line).collect();
    leaf.on_registers(registers, &text).replace("%%", "%").replace('$', "$$") + "\n"
}

/// The first line says what it is. All its operands have 64 bits, so that a caller needs no signature.
fn block(leaf: &Leaf, report: &str) -> String {
    let traits = [(leaf.result.is_some(), " returns"), (leaf.is_pure(), " pure")];
    let mut text: String =
        traits.into_iter().filter_map(|(has, word)| has.then_some(word)).collect();
    text = format!("//{text}\n{{");
    for (i, bits) in leaf.result.iter().chain(&leaf.parameters).enumerate() {
        let _ = write!(text, ".reg .b{bits} operand{i};");
        if i > 0 || leaf.result.is_none() {
            let _ = write!(text, "cvt.u{bits}.u64 operand{i},${i};");
        }
    }
    let result =
        leaf.result.map(|bits| format!("cvt.s64.s{bits} $0,operand0;")).unwrap_or_default();
    let [before, after] = leaf.frame(report);
    format!("{text}{before}{}{after}{result}}}\n", body(leaf, "operand"))
}
