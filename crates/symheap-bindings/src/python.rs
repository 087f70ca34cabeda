//! Writes the device intrinsics as LLVM inline assembly, which the Python package gives to Numba
//! and CuTe DSL.

use std::fmt::Write;

use symheap_device::abi::{AmoOp, Code, Fault};

use crate::intrinsic::{self, ALTERNATIVE, Intrinsic, Line};

/// The name and text of each file: one for each intrinsic, and `codes.json`, which lists the enums'
/// names by code.
pub fn files(intrinsics: &[Intrinsic]) -> Vec<(String, String)> {
    let Some((report, intrinsics)) = intrinsic::split(intrinsics) else { return Vec::new() };
    let report = body(report, "fault");
    let reduce_ops = names(Code::from_code, Code::name);
    let amo_ops = names(AmoOp::from_code, AmoOp::name);
    let faults = names(Fault::from_code, Fault::name);
    let codes = format!(
        r#"{{"reduce_ops": {reduce_ops:?}, "amo_ops": {amo_ops:?}, "faults": {faults:?}}}"#
    );
    let files =
        intrinsics.map(|intrinsic| (format!("{}.ptx", intrinsic.name), block(intrinsic, &report)));
    files.chain([("codes.json".into(), codes)]).collect()
}

/// The names of an enum's variants, in the order of their codes.
fn names<T>(from_code: fn(u32) -> Option<T>, name: fn(T) -> &'static str) -> Vec<&'static str> {
    (0..).map_while(from_code).map(name).collect()
}

fn body(intrinsic: &Intrinsic, registers: &str) -> String {
    let line = |Line { portable, sm_90 }: &Line| match sm_90 {
        Some(sm_90) => format!("\n{portable}{ALTERNATIVE}{sm_90}"),
        None => format!("\n{portable}"),
    };
    let text: String = intrinsic.body.iter().map(line).collect();
    intrinsic.on_registers(registers, &text).replace("%%", "%").replace('$', "$$") + "\n"
}

/// The file of one intrinsic. Its first line says whether it returns a value and whether it is
/// pure. All operands have 64 bits, so that a caller needs no signature.
fn block(intrinsic: &Intrinsic, report: &str) -> String {
    let traits = [(intrinsic.result.is_some(), " returns"), (intrinsic.is_pure(), " pure")];
    let mut text: String =
        traits.into_iter().filter_map(|(has, word)| has.then_some(word)).collect();
    text = format!("//{text}\n{{");
    for (i, bits) in intrinsic.result.iter().chain(&intrinsic.parameters).enumerate() {
        let _ = write!(text, ".reg .b{bits} operand{i};");
        if i > 0 || intrinsic.result.is_none() {
            let _ = write!(text, "cvt.u{bits}.u64 operand{i},${i};");
        }
    }
    let result =
        intrinsic.result.map(|bits| format!("cvt.s64.s{bits} $0,operand0;")).unwrap_or_default();
    let [before, after] = intrinsic.frame(report);
    format!("{text}{before}{}{after}{result}}}\n", body(intrinsic, "operand"))
}
