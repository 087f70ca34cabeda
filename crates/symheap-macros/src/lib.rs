//! The macros of kernels. Use them from `symheap::device`.

mod code;
mod element;
mod kernel;
mod print;

use proc_macro::TokenStream;
use syn::{Error, parse_macro_input};

/// Makes a function a kernel. Its first parameter is the `Pe`.
///
/// The function's name becomes a `KernelFn`, which the host loads and launches. To run on a GPU
/// it must be in a file that `build.rs` gives to `symheap-build`.
///
/// `#[kernel(max_threads = 256, min_blocks = 4)]` limits the block size, and has the assembler use
/// few enough registers for that many such blocks on a multiprocessor.
///
/// A generic kernel lists the values of each parameter, as in `#[kernel(T = [f32, f16], N = [4, 8])]`.
/// Every combination is compiled, and the host loads one as `name::<f32, 4>`.
#[proc_macro_attribute]
pub fn kernel(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut parsed = kernel::Options::default();
    let parser = syn::meta::parser(|option| parsed.parse(&option));
    parse_macro_input!(options with parser);
    kernel::expand(&parsed, parse_macro_input!(item))
        .unwrap_or_else(Error::into_compile_error)
        .into()
}

/// Lets buffers hold a struct, and kernels take it. It must be `Copy` and `#[repr(C)]`, with no padding,
/// and its fields must be plain data.
#[proc_macro_derive(Element)]
pub fn element(item: TokenStream) -> TokenStream {
    element::expand(&parse_macro_input!(item)).unwrap_or_else(Error::into_compile_error).into()
}

/// Prints a line from a kernel to the process's standard output, with the syntax of `std::println!`.
///
/// It takes numbers, `bool`, `char` and `&str`. A width or a precision must be a literal. The thread
/// waits until the host has written the line.
#[proc_macro]
pub fn println(arguments: TokenStream) -> TokenStream {
    print::expand(arguments.into()).unwrap_or_else(Error::into_compile_error).into()
}
