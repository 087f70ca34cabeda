//! The safe, typed interface of the host.

mod alloc;
mod atomic;
mod builder;
mod collective;
mod context;
mod ctx;
mod ordered;
mod side;
mod start;
mod stream;
mod sym;
mod team;
mod transfer;
mod wait;

pub use alloc::Pool;
pub use atomic::LockGuard;
pub use builder::{Builder, ProgramResult, run};
pub use collective::{Collectives, ComplexOp, Reduction};
pub use context::Context;
pub use ctx::{Ctx, Session};
pub use side::{Lasting, Sink, Source};
pub use start::Start;
pub use stream::{Event, Stream};
pub use sym::{Device, Host, Slot, Space, Sym, View};
pub use team::Team;
pub use transfer::Scope;
pub use wait::Condition;
