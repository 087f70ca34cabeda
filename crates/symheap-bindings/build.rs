//! Compiles the device intrinsics to PTX.

fn main() -> std::io::Result<()> {
    let intrinsics =
        symheap_build::Build::new().dependency(r#"symheap-device.features = ["_intrinsics"]"#);
    let out = std::env::var("OUT_DIR").expect("cargo sets this for build scripts");
    std::fs::write(out + "/intrinsics.ptx", intrinsics.functions().unwrap_or_default())
}
