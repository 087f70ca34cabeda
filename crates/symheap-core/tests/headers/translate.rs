//! From a binding's Rust source to C++ that compiles only if it agrees with the headers.

use std::fmt::Write;

use syn::ext::IdentExt;
use syn::parse::ParseStream;
use syn::{BinOp, Expr, Field, Ident, Item, ItemStruct, ReturnType, Type};

use crate::bindings::{Binding, Size};

/// The start of the message of each assertion.
pub const MISMATCH: &str = "Rust and C differ:";

/// `Same<R, C>` says whether the two types have the same ABI. Functions are compared by their results
/// and parameters, and pointers to numbers or to pointers by their targets.
const PRELUDE: &str = r"
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <sys/socket.h>
template <class T> constexpr bool is_sized = std::is_scalar_v<T> && !std::is_same_v<T, char>;
template <class R, class C> struct Same : std::bool_constant<
    sizeof(R) == sizeof(C) && std::is_floating_point_v<R> == std::is_floating_point_v<C>> {};
template <> struct Same<void, void> : std::true_type {};
template <class R, class C> struct Same<R *, C *> : std::conditional_t<
    is_sized<std::remove_cv_t<R>> && is_sized<std::remove_cv_t<C>>,
    Same<std::remove_cv_t<R>, std::remove_cv_t<C>>, std::true_type> {};
template <class R, class... As, class C, class... Bs> struct Same<R (*)(As...), C (*)(Bs...)> {
    static constexpr bool value = [] {
        if constexpr (sizeof...(As) != sizeof...(Bs)) return false;
        else return Same<R, C>::value && (Same<As, Bs>::value && ...);
    }();
};
namespace rust {
template <class T, size_t N> using Array = T[N];
template <class R, class... As> using Function = R (*)(As...);
using u8 = uint8_t; using u16 = uint16_t; using u32 = uint32_t; using u64 = uint64_t;
using usize = size_t; using isize = ptrdiff_t; using f32 = float; using sockaddr = ::sockaddr;
using c_char = char; using c_int = int; using c_uint = unsigned; using c_void = void;
";

/// The C++ of a Rust type.
fn cpp(ty: &Type) -> syn::Result<String> {
    Ok(match ty {
        Type::Ptr(pointer) => format!("{} *", cpp(&pointer.elem)?),
        Type::Array(array) => format!("Array<{}, {}>", cpp(&array.elem)?, value(&array.len)?),
        Type::BareFn(function) => {
            let result = match &function.output {
                ReturnType::Default => Ok("void".into()),
                ReturnType::Type(_, ty) => cpp(ty),
            };
            let types =
                [result].into_iter().chain(function.inputs.iter().map(|input| cpp(&input.ty)));
            format!("Function<{}>", types.collect::<syn::Result<Vec<_>>>()?.join(", "))
        }
        Type::Path(path) => {
            let last = path.path.segments.last().expect("a path has a segment");
            match &last.arguments {
                syn::PathArguments::AngleBracketed(generic) => match &generic.args[0] {
                    syn::GenericArgument::Type(ty) => format!("{}<{}>", last.ident, cpp(ty)?),
                    other => return Err(syn::Error::new_spanned(other, "unsupported argument")),
                },
                _ => last.ident.to_string(),
            }
        }
        _ => return Err(syn::Error::new_spanned(ty, "unsupported type")),
    })
}

/// The value of a constant integer expression.
fn value(expr: &Expr) -> syn::Result<i128> {
    let unsupported = || syn::Error::new_spanned(expr, "unsupported expression");
    match expr {
        Expr::Lit(syn::ExprLit { lit: syn::Lit::Int(number), .. }) => number.base10_parse(),
        Expr::Binary(syn::ExprBinary { left, op, right, .. }) => match op {
            BinOp::Shl(_) => Ok(value(left)? << value(right)?),
            BinOp::Sub(_) => Ok(value(left)? - value(right)?),
            _ => Err(unsupported()),
        },
        Expr::Path(path) => {
            match &path.path.segments.iter().map(|part| &part.ident).collect::<Vec<_>>()[..] {
                [ty, max] if *ty == "u32" && *max == "MAX" => Ok(u32::MAX.into()),
                [ty, max] if *ty == "u64" && *max == "MAX" => Ok(u64::MAX.into()),
                _ => Err(unsupported()),
            }
        }
        _ => Err(unsupported()),
    }
}

/// Finds `key` in a list of `key=value` words.
fn look_up<'a>(list: &'a str, key: &str) -> Option<&'a str> {
    list.split_whitespace().find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
}

fn name(field: &Field) -> String {
    field.ident.as_ref().map_or("_0".into(), |ident| ident.unraw().to_string())
}

struct Translation<'a> {
    binding: &'a Binding,
    /// Declares every structure, so that pointers to later ones compile.
    declarations: String,
    aliases: String,
    definitions: String,
    checks: String,
}

/// Returns the C++ that follows the headers.
pub fn assertions(binding: &Binding, source: &str) -> syn::Result<String> {
    let (declarations, aliases, definitions, checks) = Default::default();
    let mut out = Translation { binding, declarations, aliases, definitions, checks };
    syn::parse_file(source)?.items.iter().try_for_each(|item| out.item(item))?;
    let Translation { declarations, aliases, definitions, checks, .. } = out;
    for (rust, ..) in binding.structures {
        assert!(
            declarations.contains(&format!("struct {rust};")),
            "the source has no structure {rust}"
        );
    }
    assert!(checks.contains(" function "), "no function was found in the source");
    Ok(format!("{PRELUDE}{declarations}{aliases}{definitions}{checks}}}\n{}\n", binding.extra))
}

impl Translation<'_> {
    fn check(&mut self, what: &str, condition: &str) {
        writeln!(self.checks, "static_assert({condition}, \"{MISMATCH} {what}\");").unwrap();
    }

    fn function(&mut self, c_name: &str, ty: &str) {
        self.check(
            &format!("function {c_name}"),
            &format!("Same<{ty}, decltype(&::{c_name})>::value"),
        );
    }

    fn item(&mut self, item: &Item) -> syn::Result<()> {
        match item {
            Item::Const(constant) => {
                let (rust, Binding { prefix, constants, .. }) =
                    (constant.ident.to_string(), self.binding);
                let c = look_up(constants, &rust).map_or(format!("{prefix}{rust}"), String::from);
                if c != "-" {
                    self.check(&rust, &format!("(uint64_t)({c}) == {}ull", value(&constant.expr)?));
                }
            }
            Item::Type(alias) => {
                let parameter = alias.generics.type_params().next();
                let template = parameter.map(|it| format!("template <class {}> ", it.ident));
                let (template, ty) = (template.unwrap_or_default(), cpp(&alias.ty)?);
                writeln!(self.aliases, "{template}using {} = {ty};", alias.ident).unwrap();
            }
            Item::Struct(structure) => self.structure(structure)?,
            Item::Macro(call) if call.mac.path.is_ident("tables") => {
                call.mac.parse_body_with(|input: ParseStream| self.tables(input))?
            }
            Item::Macro(call) if call.mac.path.is_ident("calls") => {
                call.mac.parse_body_with(|input: ParseStream| self.calls(input))?
            }
            _ => {}
        }
        Ok(())
    }

    /// libfabric's tables of functions: `Name INDEX { fields }`.
    fn tables(&mut self, input: ParseStream) -> syn::Result<()> {
        while !input.is_empty() {
            let (table, index): (Ident, syn::LitInt) = (input.parse()?, input.parse()?);
            let fields = input.parse::<syn::FieldsNamed>()?.named;
            self.structure(&syn::parse_quote!(#[repr(C)] struct #table { _size: usize, #fields }))?;
            let owner = look_up(self.binding.constants, &table.to_string()).unwrap_or("unknown");
            let condition = format!("offsetof({owner}) == sizeof(::fid) + {index} * sizeof(usize)");
            self.check(&format!("the index of {table}"), &condition);
        }
        Ok(())
    }

    /// The CUDA driver's calls: `name(parameters);`.
    fn calls(&mut self, input: ParseStream) -> syn::Result<()> {
        while !input.is_empty() {
            input.call(syn::Attribute::parse_outer)?;
            let (name, parameters): (Ident, _);
            name = input.parse()?;
            syn::parenthesized!(parameters in input);
            input.parse::<syn::Token![;]>()?;
            let parameters = parameters.parse_terminated(Field::parse_named, syn::Token![,])?;
            let types = parameters.iter().map(|parameter| &parameter.ty);
            self.function(&name.to_string(), &cpp(&syn::parse_quote!(fn(#(#types),*) -> c_int))?);
        }
        Ok(())
    }

    fn structure(&mut self, structure: &ItemStruct) -> syn::Result<()> {
        let rust = structure.ident.to_string();
        let repr = structure.attrs.iter().find(|attribute| attribute.path().is_ident("repr"));
        let Some(repr) = repr else {
            // Any other structure may hold functions that are loaded from the library.
            for field in structure.fields.iter().filter(|field| matches!(field.ty, Type::BareFn(_)))
            {
                let c_name = (self.binding.function)(&name(field));
                self.function(&c_name, &cpp(&field.ty)?);
            }
            return Ok(());
        };
        let repr = repr.meta.require_list()?.tokens.to_string();
        let align = repr.split_once("align").map(|(_, bytes)| format!("alignas{bytes}"));
        writeln!(self.declarations, "struct {rust};").unwrap();
        writeln!(self.definitions, "struct {} {rust} {{", align.unwrap_or_default()).unwrap();
        // Fields get a suffix, since some have the names of C++ keywords.
        for field in &structure.fields {
            writeln!(self.definitions, "    {} {}_;", cpp(&field.ty)?, name(field)).unwrap();
        }
        self.definitions += "};\n";

        let found = self.binding.structures.iter().find(|(known, ..)| *known == rust);
        let &(_, c, size, renamed) = found.ok_or_else(|| {
            syn::Error::new_spanned(structure, format!("bindings.rs names no C type for {rust}"))
        })?;
        let relation = match size {
            Size::Equal => "==",
            Size::Prefix => "<=",
            Size::Padded => ">=",
        };
        self.check(
            &format!("the size of {rust}"),
            &format!("sizeof({rust}) {relation} sizeof(::{c})"),
        );
        if size != Size::Prefix {
            self.check(
                &format!("the alignment of {rust}"),
                &format!("alignof({rust}) >= alignof(::{c})"),
            );
        }
        for field in structure.fields.iter().map(name) {
            let member = look_up(renamed, &field).unwrap_or(&field);
            if member == "-" || member == "rest" || member.starts_with('_') {
                continue;
            }
            let (what, first) = (format!("{rust}::{field}"), member.trim_end_matches(".."));
            self.check(
                &format!("the offset of {what}"),
                &format!("offsetof({rust}, {field}_) == offsetof(::{c}, {first})"),
            );
            if first == member {
                let condition =
                    format!("Same<decltype({what}_), decltype(((::{c} *)0)->{member})>::value");
                self.check(&format!("the type of {what}"), &condition);
            }
        }
        Ok(())
    }
}
