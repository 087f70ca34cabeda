//! `#[kernel]`.

use std::hash::{DefaultHasher, Hash, Hasher};

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote};
use syn::meta::ParseNestedMeta;
use syn::parse::Parse;
use syn::{Error, FnArg, GenericArgument, GenericParam, Ident, ItemFn, LitInt, ReturnType, Token};

use crate::code;

#[derive(Default)]
pub struct Options {
    /// The launch bounds. Zero stands for no bound.
    max_threads: usize,
    min_blocks: usize,
    /// The values of each generic parameter.
    values: Vec<(Ident, Vec<GenericArgument>)>,
}

impl Options {
    pub fn parse(&mut self, option: &ParseNestedMeta) -> syn::Result<()> {
        let (name, value) = (option.path.require_ident()?, option.value()?);
        match &*name.to_string() {
            "max_threads" => self.max_threads = value.parse::<LitInt>()?.base10_parse()?,
            "min_blocks" => self.min_blocks = value.parse::<LitInt>()?.base10_parse()?,
            _ if value.peek(syn::token::Bracket) => {
                let list;
                syn::bracketed!(list in value);
                let list = list.parse_terminated(GenericArgument::parse, Token![,])?;
                self.values.push((name.clone(), list.into_iter().collect()));
            }
            _ => return Err(option.error("expected `max_threads`, `min_blocks` or `T = [..]`")),
        }
        Ok(())
    }

    /// Every combination of the values of `function`'s generic parameters.
    fn instances(&self, function: &ItemFn) -> syn::Result<Vec<Vec<&GenericArgument>>> {
        let names = Vec::from_iter(function.sig.generics.params.iter().map(|param| match param {
            GenericParam::Type(param) => &param.ident,
            GenericParam::Const(param) => &param.ident,
            GenericParam::Lifetime(param) => &param.lifetime.ident,
        }));
        if let Some((name, _)) = self.values.iter().find(|(name, _)| !names.contains(&name)) {
            return Err(Error::new(name.span(), format!("the kernel has no parameter `{name}`")));
        }
        names.into_iter().try_fold(vec![vec![]], |earlier, name| {
            let cure =
                format!("list the values of `{name}` to compile: `#[kernel({name} = [..])]`");
            let listed = self.values.iter().find(|it| it.0 == *name);
            let (_, values) = listed.ok_or_else(|| Error::new(name.span(), cure))?;
            let longer =
                |start| values.iter().map(move |it| [Vec::as_slice(start), &[it]].concat());
            Ok(earlier.iter().flat_map(longer).collect())
        })
    }
}

/// Checks that `function` can be a kernel with these bounds.
fn check(bounds: &Options, function: &ItemFn) -> Result<(), &'static str> {
    let sig = &function.sig;
    let faults = [
        (sig.generics.lifetimes().next().is_some(), "a kernel takes no references"),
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

/// The entry points of a kernel, or of one instance of a generic kernel.
struct Entries {
    /// The GPU's.
    on_gpu: TokenStream,
    /// A block with the emulator's, which evaluates to the `Image`.
    image: TokenStream,
}

/// `run` is the function of a `Pe` and a tuple `params` that each thread calls.
fn entries(
    bounds: &Options,
    (site, name): (u64, &str),
    params: &TokenStream,
    run: &TokenStream,
) -> Entries {
    let Options { max_threads, min_blocks, .. } = bounds;
    // `symheap-build` reads the name and the bounds back out of the symbol.
    let symbol = format!("symheap_kernel_{site:016x}_{max_threads}_{min_blocks}_{name}");
    let (compiled, abi) = (code::compiled(&symbol), quote!(::symheap::device::abi));
    let on_gpu = quote! {
        #[unsafe(export_name = #symbol)]
        unsafe extern "ptx-kernel" fn __kernel_entry(launch: #abi::Launch<#params>) {
            // SAFETY: only the runtime launches this entry point.
            unsafe { #abi::enter::<#params>(launch, #run) }
        }
    };
    let image = quote!({
        unsafe fn __kernel_entry(launch: *const u8) {
            // SAFETY: the runtime passes the bytes of a `Launch` of these parameters.
            unsafe { #abi::enter(launch.cast::<#abi::Launch<#params>>().read_unaligned(), #run) }
        }

        static IMAGE: #abi::Image = #abi::Image {
            name: #name,
            max_threads: #max_threads,
            compiled: #compiled,
            emulate: __kernel_entry,
            is_builtin: false,
        };
        &IMAGE
    });
    Entries { on_gpu, image }
}

/// Generates the kernel's entry points, and the function that returns its code.
pub fn expand(options: &Options, mut function: ItemFn) -> syn::Result<TokenStream> {
    check(options, &function).map_err(|message| Error::new_spanned(&function.sig, message))?;
    let instances = options.instances(&function)?;
    let once = code::compile_once(function.to_token_stream());
    let name = std::mem::replace(&mut function.sig.ident, format_ident!("__kernel_body"));
    let vis = std::mem::replace(&mut function.vis, syn::Visibility::Inherited);
    let (docs, attrs) =
        function.attrs.into_iter().partition::<Vec<_>, _>(|attr| attr.path().is_ident("doc"));
    function.attrs = attrs;

    let types = function.sig.inputs.iter().skip(1).filter_map(|input| match input {
        FnArg::Typed(input) => Some(&input.ty),
        FnArg::Receiver(_) => None,
    });
    let (params, device) = (quote!((#(#types,)*)), quote!(::symheap::device));
    let args: Vec<_> = (1..function.sig.inputs.len()).map(|i| format_ident!("arg{i}")).collect();
    let text = syn::ext::IdentExt::unraw(&name).to_string();
    let body = quote! {
        #[cfg_attr(target_arch = "nvptx64", inline(always))]
        #[allow(clippy::too_many_arguments)]
        #function
    };
    if function.sig.generics.params.is_empty() {
        let run = quote!(|pe, (#(#args,)*)| __kernel_body(pe, #(#args),*));
        let Entries { on_gpu, image } = entries(options, (site(&name, 0), &text), &params, &run);
        return Ok(quote! {
            #once

            #[cfg(target_arch = "nvptx64")]
            const _: () = { #body #on_gpu };

            #(#docs)*
            #[cfg(not(target_arch = "nvptx64"))]
            #vis fn #name() -> #device::KernelCode<#params> {
                #body
                let image = #image;
                // SAFETY: both entry points take these parameters.
                unsafe { #device::KernelCode::new(image) }
            }
        });
    }

    let instances = instances.iter().enumerate().map(|(index, values)| {
        let words = quote!(#(#values)*).to_string();
        let words = words.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
        let label = words.fold(text.clone(), |label, word| label + "_" + word);
        let this = quote!(<#name<#(#values),*> as #device::abi::Generic>);
        let (params, run) = (quote!(#this::Params), quote!(#this::run));
        let Entries { on_gpu, image } =
            entries(options, (site(&name, index), &label), &params, &run);
        quote! {
            #[cfg(target_arch = "nvptx64")]
            const _: () = { #on_gpu };

            #[cfg(not(target_arch = "nvptx64"))]
            // SAFETY: both entry points take this instance's parameters.
            unsafe impl #device::Instantiated for #name<#(#values),*> {
                fn image() -> &'static #device::abi::Image #image
            }
        }
    });
    let generics = &function.sig.generics;
    let (declared, named, clause) = generics.split_for_impl();
    let (turbofish, bounds) = (named.as_turbofish(), clause.iter().flat_map(|it| &it.predicates));
    let types = generics.type_params().map(|param| &param.ident);
    Ok(quote! {
        #once

        /// Stands for the kernel of this name in the bound `Instantiated`.
        #[allow(non_camel_case_types, dead_code)]
        #vis struct #name #declared #clause { types: ::core::marker::PhantomData<(#(#types,)*)> }

        impl #declared #device::abi::Generic for #name #named #clause {
            type Params = #params;

            #[inline(always)]
            fn run(pe: #device::Pe, (#(#args,)*): Self::Params) {
                #body
                __kernel_body #turbofish (pe, #(#args),*)
            }
        }

        #(#instances)*

        #(#docs)*
        #[cfg(not(target_arch = "nvptx64"))]
        #vis fn #name #declared() -> #device::KernelCode<#params>
        where
            #name #named: #device::Instantiated,
            #(#bounds,)*
        {
            // SAFETY: `Instantiated` requires the image to take this instance's parameters.
            unsafe { #device::KernelCode::new(<#name #named as #device::Instantiated>::image()) }
        }
    })
}

/// A hash that identifies this kernel, and is the same in the host's compilation and in the GPU's.
fn site(name: &Ident, instance: usize) -> u64 {
    let span = name.span().unwrap();
    let file = span.local_file().and_then(|file| file.canonicalize().ok());
    let mut hasher = DefaultHasher::new();
    (file, span.line(), span.column(), instance).hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::{Options, check};

    fn checked(max_threads: usize, text: &str) -> Result<(), &'static str> {
        check(&Options { max_threads, ..Options::default() }, &syn::parse_str(text).unwrap())
    }

    #[test]
    fn limits() {
        let with = |count| format!("fn f(pe: Pe, {}) {{}}", "_: u8, ".repeat(count));
        assert_eq!(checked(1024, &with(16)), Ok(()));
        assert!(checked(1024, &with(17)).is_err_and(|why| why.contains("at most 16 parameters")));
        assert!(checked(1025, &with(16)).is_err_and(|why| why.contains("at most 1024 threads")));
    }
}
