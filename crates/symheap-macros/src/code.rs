//! The GPU code of this crate's kernels, which is compiled when the first of them is expanded.

use std::sync::OnceLock;

use proc_macro2::{Literal, Span, TokenStream, TokenTree};
use quote::{quote, quote_spanned};
use symheap_build::deferred::{self, Kernels};

static KERNELS: OnceLock<Kernels> = OnceLock::new();

/// For the crate's first kernel, returns the items that make cargo watch the GPU build's sources, and
/// that report its errors.
pub fn compile_once(kernel: TokenStream) -> TokenStream {
    if KERNELS.get().is_some() {
        return TokenStream::new();
    }
    let kernels = KERNELS.get_or_init(deferred::compile);
    let sources = kernels.sources.iter().map(|file| file.to_string_lossy());
    // The compiler evaluates this only if it has found no error itself. So an ordinary mistake, which
    // fails the GPU build too, is reported once and as usual.
    let refusal = kernels.error.as_ref().map(|error| {
        let span = blamed(kernel, error).unwrap_or_else(Span::call_site);
        quote_spanned! {span=>
            const _: () = {
                fn compile_for_gpu<const FAILS: bool>() {
                    const { ::core::assert!(!FAILS, "{}", #error) }
                }
                #[used]
                static INSTANCE: fn() = compile_for_gpu::<true>;
            };
        }
    });
    quote!(#(const _: &[u8] = ::core::include_bytes!(#sources);)* #refusal)
}

/// The first of `tokens` at which there is one of the `errors`.
fn blamed(tokens: TokenStream, errors: &str) -> Option<Span> {
    tokens.into_iter().find_map(|token| {
        if let TokenTree::Group(group) = token {
            return blamed(group.stream(), errors);
        }
        let span = token.span().unwrap();
        let file = span.local_file()?.file_name()?.to_string_lossy().into_owned();
        errors.contains(&format!("{file}:{}:{}:", span.line(), span.column())).then(|| token.span())
    })
}

/// The code of the kernel `symbol`, or why there is none.
pub fn compiled(symbol: &str) -> TokenStream {
    if let Some(code) = KERNELS.get().and_then(|kernels| kernels.code.get(symbol)) {
        let code = code.iter().map(|bytes| Literal::byte_string(bytes));
        return quote!(::core::result::Result::Ok([#(#code),*]));
    }
    let why = std::env::var("SYMHEAP_KERNELS_MISSING").unwrap_or_else(|_| {
        "its package's build.rs does not give its file to `symheap_build::kernels`".into()
    });
    quote!(::core::result::Result::Err(#why))
}
