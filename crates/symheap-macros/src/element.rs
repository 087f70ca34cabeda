//! `#[derive(Element)]`.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Error};

pub fn expand(item: &DeriveInput) -> syn::Result<TokenStream> {
    let name = &item.ident;
    let refuse = |why: &str| Err(Error::new(name.span(), format!("`{name}` {why}")));
    let Data::Struct(data) = &item.data else {
        return refuse(
            "is not a struct, so a peer's bytes may not be valid for it: store an integer",
        );
    };
    if !item.generics.params.is_empty() {
        return refuse("is generic, so it cannot be checked for padding: declare it for each type");
    }
    let reprs = item.attrs.iter().filter(|attr| attr.path().is_ident("repr"));
    let mut words =
        reprs.flat_map(|attr| attr.meta.require_list()).flat_map(|it| it.tokens.clone());
    if !words.any(|word| ["C", "transparent"].contains(&&*word.to_string())) {
        return refuse("needs `#[repr(C)]`, so that the host and the GPU lay it out alike");
    }
    let device = quote!(::symheap::device);
    let sizes = (data.fields.iter()).map(
        |syn::Field { ty, .. }| quote_spanned!(ty.span()=> #device::abi::size_of_field::<#ty>()),
    );
    let padding =
        format!("`{name}` has padding: reorder its fields, or fill the gaps with more fields");
    let check = quote_spanned! {name.span()=>
        const _: () = ::core::assert!(::core::mem::size_of::<#name>() == 0 #(+ #sizes)*, #padding);
    };
    Ok(quote! {
        #check
        // SAFETY: every field may be zero.
        unsafe impl #device::Zeroable for #name {}
        // SAFETY: the layout is fixed, every field is plain data, and there is no padding.
        unsafe impl #device::Pod for #name {}
    })
}
