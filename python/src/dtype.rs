//! Element types, and the conversion of an element's bits to a Python number.

use dlpark::ffi::{DLDataType, DLDataTypeCode as Dl};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use symheap_device::abi::DataType;
use symheap_device::{Number, bf16, f16};

#[derive(Clone, Copy, PartialEq)]
pub struct DType {
    pub name: &'static str,
    pub size: usize,
    /// The type in the runtime, if it can be reduced and used in atomics there.
    pub native: Option<DataType>,
    /// The type's letter in the `typestr` of the array interfaces.
    pub letter: char,
    pub dlpack: Dl,
}

const fn row(
    name: &'static str,
    size: usize,
    native: Option<DataType>,
    letter: char,
    dlpack: Dl,
) -> DType {
    DType { name, size, native, letter, dlpack }
}

const ALL: [DType; 17] = [
    row("float32", 4, Some(DataType::F32), 'f', Dl::FLOAT),
    row("float64", 8, Some(DataType::F64), 'f', Dl::FLOAT),
    row("float16", 2, Some(DataType::F16), 'f', Dl::FLOAT),
    row("bfloat16", 2, Some(DataType::Bf16), 'V', Dl::BFLOAT),
    row("int64", 8, Some(DataType::I64), 'i', Dl::INT),
    DType::WORD,
    row("int32", 4, Some(DataType::I32), 'i', Dl::INT),
    row("uint32", 4, Some(DataType::U32), 'u', Dl::UINT),
    row("int16", 2, Some(DataType::I16), 'i', Dl::INT),
    row("uint16", 2, Some(DataType::U16), 'u', Dl::UINT),
    row("int8", 1, Some(DataType::I8), 'i', Dl::INT),
    DType::BYTE,
    row("bool", 1, None, 'b', Dl::BOOL),
    row("complex64", 8, None, 'c', Dl::COMPLEX),
    row("complex128", 16, None, 'c', Dl::COMPLEX),
    row("float8_e4m3fn", 1, None, 'V', Dl::FLOAT8_E4M3FN),
    row("float8_e5m2", 1, None, 'V', Dl::FLOAT8_E5M2),
];

impl DType {
    pub const BYTE: Self = row("uint8", 1, Some(DataType::U8), 'u', Dl::UINT);
    pub const WORD: Self = row("uint64", 8, Some(DataType::U64), 'u', Dl::UINT);

    pub fn named(name: &str) -> Option<Self> {
        ALL.iter().find(|dtype| dtype.name == name).copied()
    }

    /// A type that can be copied, but not reduced or compared.
    pub fn opaque(size: usize) -> Self {
        row("a record", size, None, 'V', Dl::OPAQUEHANDLE)
    }

    /// Parses a format of the buffer protocol. Returns `None` if it may hold Python objects.
    pub fn of_buffer(format: &[u8], size: usize) -> Option<Self> {
        let letter = match format.strip_prefix(b"<").or(format.strip_prefix(b"=")).unwrap_or(format)
        {
            b"e" | b"f" | b"d" => 'f',
            b"b" | b"h" | b"i" | b"l" | b"q" | b"n" => 'i',
            b"B" | b"H" | b"I" | b"L" | b"Q" | b"N" => 'u',
            b"Zf" | b"Zd" => 'c',
            b"?" => 'b',
            _ => {
                // In a record's format, the field names are enclosed in colons.
                let mut types = format.split(|&byte| byte == b':').step_by(2);
                return types.all(|part| !part.contains(&b'O')).then(|| Self::opaque(size));
            }
        };
        ALL.iter().find(|dtype| dtype.letter == letter && dtype.size == size).copied()
    }

    pub fn of_dlpack(DLDataType { code, bits, lanes }: DLDataType) -> Option<Self> {
        ALL.iter()
            .find(|dtype| (dtype.dlpack, 8 * dtype.size, 1) == (code, bits.into(), lanes))
            .copied()
    }

    pub fn is_opaque(self) -> bool {
        self.dlpack == Dl::OPAQUEHANDLE
    }

    pub fn is_integer(self) -> bool {
        matches!(self.letter, 'i' | 'u')
    }

    /// Converts the low bytes of `bits` to a Python number.
    pub fn number(self, py: Python, bits: u64) -> PyResult<Py<PyAny>> {
        let unused = 64 - 8 * self.size;
        match self.native {
            Some(DataType::F16) => f16::from_word(bits).to_f64().into_py_any(py),
            Some(DataType::Bf16) => bf16::from_word(bits).to_f64().into_py_any(py),
            Some(DataType::F32) => f32::from_word(bits).into_py_any(py),
            Some(DataType::F64) => f64::from_word(bits).into_py_any(py),
            _ if self.letter == 'i' => ((bits << unused) as i64 >> unused).into_py_any(py),
            _ => (bits << unused >> unused).into_py_any(py),
        }
    }
}
