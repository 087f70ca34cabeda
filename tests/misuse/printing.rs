use symheap::device::println;

fn main() {
    println!("{:?}", [1, 2]); // error: a kernel cannot print `[{integer}; 2]`
    println!("{} {}", 1); // error: 2 positional arguments in format string, but there is 1 argument
    println!("{:1$}", 1, 2); // error: a width or precision is a literal
    println!("{:x}", 1.0); // error: LowerHex
}
