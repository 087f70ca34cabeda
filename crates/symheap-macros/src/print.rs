//! `println!`. It splits the line into values, each with its format, for the host to put together.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::parse::{ParseStream, Parser};
use syn::spanned::Spanned;
use syn::{Error, Expr, Ident, LitStr, Token};

struct Argument {
    name: Option<Ident>,
    value: Expr,
}

fn parse(input: ParseStream) -> syn::Result<(LitStr, Vec<Argument>)> {
    let format =
        if input.is_empty() { LitStr::new("", Span::call_site()) } else { input.parse()? };
    let mut arguments = Vec::new();
    while !input.is_empty() && input.parse::<Token![,]>().map(|_| !input.is_empty())? {
        let is_named = input.peek(Ident) && input.peek2(Token![=]) && !input.peek2(Token![==]);
        let name: Option<Ident> = is_named.then(|| input.parse()).transpose()?;
        input.parse::<Option<Token![=]>>()?;
        arguments.push(Argument { name, value: input.parse()? });
    }
    Ok((format, arguments))
}

/// Splits a format string into its texts, each with the contents of the placeholder that follows it.
fn pieces(format: &str) -> Vec<(String, Option<String>)> {
    let (mut pieces, mut text, mut letters) =
        (Vec::new(), String::new(), format.chars().peekable());
    while let Some(letter) = letters.next() {
        if matches!(letter, '{' | '}') && letters.next_if_eq(&letter).is_none() {
            let inside = letters.by_ref().take_while(|&letter| letter != '}').collect();
            pieces.push((std::mem::take(&mut text), Some(inside)));
        } else {
            text.push(letter);
        }
    }
    pieces.push((text, None));
    pieces
}

pub fn expand(input: TokenStream) -> syn::Result<TokenStream> {
    let (format, arguments) = parse.parse2(input)?;
    let local = |name: String, at: Span| Ident::new(&name, Span::mixed_site().located_at(at));
    let bound = |i: usize| local(format!("value{i}"), arguments[i].value.span());
    let (line, mut positions, mut steps) = (local("line".into(), format.span()), 0.., Vec::new());
    for (text, placeholder) in pieces(&format.value()) {
        steps.extend((!text.is_empty()).then(|| quote!(#line.add("", #text);)));
        let Some(placeholder) = placeholder else { break };
        let (name, spec) = placeholder.split_once(':').unwrap_or((&placeholder, ""));
        let name = name.trim_end();
        if spec.contains(".*") || spec.chars().skip(1).any(|letter| letter == '$') {
            return Err(Error::new(
                format.span(),
                "in a kernel, a width or precision is a literal",
            ));
        }
        let named = arguments.iter().position(|it| it.name.as_ref().is_some_and(|it| it == name));
        let index = if name.is_empty() { positions.next() } else { name.parse().ok().or(named) };
        let value = match index {
            Some(index) if index < arguments.len() => bound(index).into_token_stream(),
            None if syn::parse_str::<Ident>(name).is_ok() => {
                let captured = format_ident!("{name}", span = format.span());
                quote!(&#captured)
            }
            // `format_args!` reports the mistake.
            _ => continue,
        };
        steps.push(quote_spanned!(value.span()=> #line.add(#spec, #value);));
    }
    let (names, values) = ((0..arguments.len()).map(bound), arguments.iter().map(|it| &it.value));
    let checked = arguments.iter().enumerate().map(|(i, Argument { name, .. })| {
        let (name, value) = (name.iter(), bound(i));
        quote!(#(#name =)* #value)
    });
    Ok(quote! {
        match (#(&(#values),)*) {
            (#(#names,)*) => {
                if false {
                    let _ = ::core::format_args!(#format #(, #checked)*);
                }
                let mut #line = ::symheap::device::abi::Line::EMPTY;
                #(#steps)*
                #line.print();
            }
        }
    })
}
