//! The device library's leaf functions, as blocks of inline assembly.
//!
//! A body loses the `%` of its registers, reads operands in place of its parameters, and jumps to
//! its end in place of returning. Its failures go to one copy of the leaf `report` behind it.

const PTX: &str = include_str!(concat!(env!("OUT_DIR"), "/leaves.ptx"));
const PREFIX: &str = "symheap_leaf_";
/// A line `a; // sm_90: b;` stands for `b` from sm_90 on.
pub const ALTERNATIVE: &str = "// sm_90:";

/// One or more instructions, in which `%N` is operand N and `%%` a percent sign.
pub struct Line {
    pub portable: String,
    /// What replaces it from sm_90 on.
    pub sm_90: Option<String>,
}

pub struct Leaf {
    pub name: &'static str,
    /// In bits. It is operand 0, and the parameters come after it.
    pub result: Option<u32>,
    pub parameters: Vec<u32>,
    pub body: Vec<Line>,
}

/// All leaves, or none if the toolchain could not compile for GPUs.
pub fn all() -> Vec<Leaf> {
    let functions = PTX.split("\n.visible .func").skip(1);
    functions.filter_map(|function| Leaf::parse(function.split("\n}\n").next()?)).collect()
}

/// The bits of the first `.b32` or its like in `text`.
fn bits(text: &str) -> Option<u32> {
    let mut words = text.split(|c: char| !c.is_alphanumeric());
    words.find_map(|word| word.strip_prefix(['b', 'u', 's'])?.parse().ok())
}

/// The leaf `report`, and the others.
pub fn split(leaves: &[Leaf]) -> Option<(&Leaf, impl Iterator<Item = &Leaf>)> {
    let is_report = |leaf: &&Leaf| leaf.name == "report";
    Some((leaves.iter().find(is_report)?, leaves.iter().filter(move |leaf| !is_report(leaf))))
}

impl Leaf {
    fn parse(function: &'static str) -> Option<Self> {
        let (head, body) = function.split_once("\n{\n")?;
        let (before, name) = head.split_once(PREFIX)?;
        let (name, parameters) = name.split_once('(')?;
        let declared = |text: &str| bits(text.split_once(".param")?.1);
        let parameters = parameters.lines().filter_map(declared).collect();
        let mut leaf = Self { name, result: declared(before), parameters, body: Vec::new() };
        for forbidden in ["call", ".local", "anon_", "brx."] {
            assert!(!body.contains(forbidden), "{name} is not a leaf: it has `{forbidden}`");
        }
        for line in body.lines() {
            let (portable, sm_90) = match line.split_once(ALTERNATIVE) {
                Some((portable, sm_90)) => (portable, Some(leaf.rewrite(sm_90))),
                None => (line.split("//").next()?, None),
            };
            let portable = leaf.rewrite(portable);
            if !portable.is_empty() || sm_90.is_some() {
                leaf.body.push(Line { portable, sm_90 });
            }
        }
        Some(leaf)
    }

    fn rewrite(&self, line: &str) -> String {
        let line = line.split_whitespace().collect::<Vec<_>>().join(" ").replace(", ", ",");
        let mut pieces = line.split('%');
        let mut text = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let class = piece.trim_start_matches(|c: char| c.is_ascii_lowercase());
            let is_register = class.starts_with(|c: char| c.is_ascii_digit() || c == '<');
            text += if is_register { "" } else { "%%" };
            text += piece;
        }
        // LLVM's labels are `$L__BB`, the function's number, `_` and the block's.
        while let Some(start) = text.find("$L__BB") {
            let end = start + "$L__BB".len();
            let end = end + text[end..].find('_').expect("a label has two numbers");
            text.replace_range(start..=end, "L");
        }
        match text.split_once(' ') {
            _ if text == "ret;" => "bra done;".into(),
            // LLVM puts this after assembly that does not return.
            _ if text == "trap; exit;" => String::new(),
            Some((load, operands)) if load.starts_with("ld.param") => {
                self.read_operand(load, operands)
            }
            Some((store, operands)) if store.starts_with("st.param") => {
                let value = operands.split_once(',').expect("a store has a value").1;
                format!("mov.b{} %0,{value}", self.result.expect("only a result is stored"))
            }
            _ => text,
        }
    }

    /// A load may be narrower than its parameter, start inside it, and fill a wider register.
    fn read_operand(&self, load: &str, operands: &str) -> String {
        let (register, place) =
            operands.trim_end_matches("];").split_once(",[").expect("a load has a place");
        let (_, place) = place.rsplit_once("_param_").expect("it is a parameter");
        let (index, offset) = place.split_once('+').unwrap_or((place, "0"));
        let [index, offset] =
            [index, offset].map(|number| number.parse::<usize>().expect("a number"));
        let (operand, whole) = (index + usize::from(self.result.is_some()), self.parameters[index]);
        let (loaded, sign) =
            (bits(load).expect("it has a type"), if load.contains(".s") { 's' } else { 'u' });
        let wide = match &register[..2] {
            "rd" => 64,
            "rs" => 16,
            _ => 32,
        };
        if [loaded, wide] == [whole; 2] {
            return format!("mov.b{whole} {register},%{operand};");
        }
        format!(
            "{{.reg .b{whole} t; shr.b{whole} t,%{operand},{}; cvt.{sign}{wide}.{sign}{loaded} {register},t;}}",
            8 * offset
        )
    }

    fn has(&self, text: &str) -> bool {
        self.body.iter().any(|line| line.portable.contains(text))
    }

    /// What stands before and after the body in a block of assembly. A leaf that may fail has
    /// `report` behind it, which is that leaf's body [on registers](Self::on_registers).
    pub fn frame(&self, report: &str) -> [String; 2] {
        if !self.has("bra fault;") {
            return ["{{".into(), "}done:}".into()];
        }
        let [low, high] = self.spelling();
        [
            "{.reg .b32 fault0; .reg .b64 fault1, fault2, fault3, fault4;{".into(),
            format!("}}fault: mov.b64 fault3,{low}; mov.b64 fault4,{high}; {{{report}}}done:}}"),
        ]
    }

    /// A `line` of its body, with the register `{name}N` in place of each operand N.
    pub fn on_registers(&self, name: &str, line: &str) -> String {
        let operands = self.parameters.len() + usize::from(self.result.is_some());
        (0..operands).rev().fold(line.into(), |line: String, i| {
            line.replace(&format!("%{i}"), &format!("{name}{i}"))
        })
    }

    /// Whether its result depends on nothing that changes, so that calls may be merged or dropped.
    pub fn is_pure(&self) -> bool {
        let effects = ["st.", "atom.", "red.", "fence.", "bar", "trap", ".sys", "bra fault;"];
        !effects.into_iter().any(|effect| self.has(effect))
    }

    /// The last two operands of `report`: its name without the type, as bytes.
    fn spelling(&self) -> [u64; 2] {
        let typed =
            self.name.rsplit_once('_').filter(|(_, ty)| ty.ends_with(|c: char| c.is_ascii_digit()));
        let mut bytes = [0; 16];
        bytes
            .iter_mut()
            .zip(typed.map_or(self.name, |(name, _)| name).bytes())
            .for_each(|(to, byte)| *to = byte);
        let all = u128::from_le_bytes(bytes);
        [all as u64, (all >> 64) as u64]
    }
}
