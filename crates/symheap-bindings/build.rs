//! Compiles the device library's leaves to PTX.

fn main() -> std::io::Result<()> {
    let leaves = symheap_build::Build::new().dependency(r#"symheap-device.features = ["_leaves"]"#);
    let out = std::env::var("OUT_DIR").expect("cargo sets this for build scripts");
    std::fs::write(out + "/leaves.ptx", leaves.functions().unwrap_or_default())
}
