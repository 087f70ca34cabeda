//! The `#[kernel]` attribute. Use it as `symheap::device::kernel`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::{Error, FnArg, Ident, ItemFn, LitInt, ReturnType, parse_macro_input};

/// Makes a function a kernel. Its first parameter is the `Pe`.
///
/// The function's name becomes a `KernelFn`, which the host loads and launches. To run on a GPU
/// it must be in a file that `build.rs` gives to `symheap-build`.
///
/// `#[kernel(max_threads = 256, min_blocks = 4)]` limits the block size, and has the assembler use
/// few enough registers for that many such blocks on a multiprocessor.
#[proc_macro_attribute]
pub fn kernel(
    options: proc_macro::TokenStream,
    item: proc_macro::TokenStream,
) -> proc_macro::TokenStream {
    let mut bounds = Bounds::default();
    let parser = syn::meta::parser(|option| {
        let field = match option.path.get_ident().map(Ident::to_string).as_deref() {
            Some("max_threads") => &mut bounds.max_threads,
            Some("min_blocks") => &mut bounds.min_blocks,
            _ => return Err(option.error("expected `max_threads` or `min_blocks`")),
        };
        *field = option.value()?.parse::<LitInt>()?.base10_parse()?;
        Ok(())
    });
    parse_macro_input!(options with parser);
    let function = parse_macro_input!(item as ItemFn);
    expand(&bounds, function).unwrap_or_else(Error::into_compile_error).into()
}

/// A kernel's launch bounds. Zero stands for no bound.
#[derive(Default)]
struct Bounds {
    max_threads: usize,
    min_blocks: usize,
}

/// Checks that `function` can be a kernel with these bounds.
fn check(bounds: &Bounds, function: &ItemFn) -> Result<(), &'static str> {
    let sig = &function.sig;
    let faults = [
        (
            !sig.generics.params.is_empty(),
            "a kernel cannot be generic; call a generic function from it",
        ),
        (sig.asyncness.is_some(), "a kernel cannot be async"),
        (sig.unsafety.is_some(), "a kernel cannot be unsafe, since launching it is safe"),
        (!matches!(sig.output, ReturnType::Default), "a kernel returns nothing"),
        (sig.inputs.is_empty() || sig.receiver().is_some(), "a kernel's first parameter is a `Pe`"),
        (sig.inputs.len() > 17, "a kernel takes at most 16 parameters after the `Pe`"),
        (bounds.max_threads > 1024, "a block has at most 1024 threads"),
        (bounds.min_blocks > 0 && bounds.max_threads == 0, "`min_blocks` needs `max_threads`"),
    ];
    faults.iter().find(|(found, _)| *found).map_or(Ok(()), |(_, message)| Err(message))
}

/// Generates the kernel's GPU entry point, its emulator entry point and the function that returns
/// its code.
fn expand(bounds: &Bounds, mut function: ItemFn) -> syn::Result<TokenStream> {
    check(bounds, &function).map_err(|message| Error::new_spanned(&function.sig, message))?;
    let name = std::mem::replace(&mut function.sig.ident, format_ident!("__kernel_body"));
    let vis = std::mem::replace(&mut function.vis, syn::Visibility::Inherited);
    let (docs, attrs) =
        function.attrs.into_iter().partition::<Vec<_>, _>(|attr| attr.path().is_ident("doc"));
    function.attrs = attrs;

    let types = function.sig.inputs.iter().skip(1).filter_map(|input| match input {
        FnArg::Typed(input) => Some(&input.ty),
        FnArg::Receiver(_) => None,
    });
    let params = quote!((#(#types,)*));
    let args: Vec<_> = (1..function.sig.inputs.len()).map(|i| format_ident!("arg{i}")).collect();
    let text = syn::ext::IdentExt::unraw(&name).to_string();
    let max_threads = bounds.max_threads;
    // `symheap-build` reads the name and the bounds back out of the symbol.
    let symbol =
        format!("symheap_kernel_{:016x}_{max_threads}_{}_{text}", site(&name), bounds.min_blocks);
    let compiled = compiled(&symbol);
    let abi = quote!(::symheap::device::abi);
    let enter =
        quote!(#abi::enter::<#params>(launch, |pe, (#(#args,)*)| __kernel_body(pe, #(#args),*)));

    Ok(quote! {
        #[cfg(target_arch = "nvptx64")]
        const _: () = {
            #[inline(always)]
            #function

            #[unsafe(export_name = #symbol)]
            unsafe extern "ptx-kernel" fn __kernel_entry(launch: #abi::Launch<#params>) {
                // SAFETY: only the runtime launches this entry point.
                unsafe { #enter }
            }
        };

        #(#docs)*
        #[cfg(not(target_arch = "nvptx64"))]
        #vis fn #name() -> ::symheap::device::KernelCode<#params> {
            #[allow(clippy::too_many_arguments)]
            #function

            unsafe fn __kernel_entry(launch: *const u8) {
                // SAFETY: the runtime passes the bytes of a `Launch` of these parameters.
                unsafe {
                    let launch = launch.cast::<#abi::Launch<#params>>().read_unaligned();
                    #enter
                }
            }

            static IMAGE: #abi::Image = #abi::Image {
                name: #text,
                max_threads: #max_threads,
                compiled: #compiled,
                emulate: __kernel_entry,
                is_builtin: false,
            };
            // SAFETY: both entry points above take these parameters.
            unsafe { ::symheap::device::KernelCode::new(&IMAGE) }
        }
    })
}

/// A hash that identifies this kernel, and is the same in the host's compilation and in the GPU's.
fn site(name: &Ident) -> u64 {
    let span = name.span().unwrap();
    let file = span.local_file().and_then(|file| file.canonicalize().ok());
    let mut hasher = DefaultHasher::new();
    (file, span.line(), span.column()).hash(&mut hasher);
    hasher.finish()
}

/// The code that `symheap-build` left for `symbol`, or why there is none.
fn compiled(symbol: &str) -> TokenStream {
    let folder = std::env::var("SYMHEAP_KERNELS").unwrap_or_default();
    let [ptx, ir] = ["ptx", "ll"].map(|ending| format!("{folder}/{symbol}.{ending}.deflate"));
    if !folder.is_empty() && Path::new(&ptx).exists() {
        return quote!(::core::result::Result::Ok([include_bytes!(#ptx), include_bytes!(#ir)]));
    }
    let why = std::env::var("SYMHEAP_KERNELS_MISSING").unwrap_or_else(|_| {
        "its package's build.rs does not give its file to `symheap_build::kernels`".into()
    });
    quote!(::core::result::Result::Err(#why))
}

#[cfg(test)]
mod tests {
    use super::{Bounds, check};

    fn checked(max_threads: usize, text: &str) -> Result<(), &'static str> {
        check(&Bounds { max_threads, min_blocks: 0 }, &syn::parse_str(text).unwrap())
    }

    #[test]
    fn limits() {
        let with = |count| format!("fn f(pe: Pe, {}) {{}}", "_: u8, ".repeat(count));
        assert_eq!(checked(1024, &with(16)), Ok(()));
        assert!(checked(1024, &with(17)).is_err_and(|why| why.contains("at most 16 parameters")));
        assert!(checked(1025, &with(16)).is_err_and(|why| why.contains("at most 1024 threads")));
    }
}
