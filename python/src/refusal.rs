//! A collective that raises on one member must fail on all. Otherwise that member's next call
//! would pair with the one that the others are in.

use std::sync::atomic::Ordering::Relaxed;

use pyo3::exceptions::{PyException, PyTypeError};
use pyo3::prelude::*;
use symheap_device::abi::Call as Which;

use crate::abi::{Core, Site, Space, Team, Text};
use crate::call::{Call, PE, invoke};
use crate::stream::Stream;

/// The attribute of an exception that the other members know of.
const IS_SHARED: &str = "_symheap_is_shared";

pub const WORLD: Team = 0;
/// `SHMEM_TEAM_INVALID`.
const NO_TEAM: Team = -1;
/// `SHMEM_SPACE_INVALID`.
pub const NO_SPACE: Space = -1;

/// An argument whose conversion error is kept until the call can refuse with it.
pub struct Deferred<T>(pub PyResult<T>);

impl<'a, 'py, T: FromPyObject<'a, 'py>> FromPyObject<'a, 'py> for Deferred<T> {
    type Error = PyErr;

    #[inline]
    fn extract(object: Borrowed<'a, 'py, PyAny>) -> PyResult<Self> {
        Ok(Self(T::extract(object).map_err(Into::into)))
    }
}

impl<T> Deferred<T> {
    #[inline]
    pub fn get(self, call: &Call, name: &str) -> PyResult<T> {
        self.0.map_err(|error| {
            let message = format!("`{name}`: {}", error.value(call.py));
            match error.is_instance_of::<PyTypeError>(call.py) {
                true => call.error::<PyTypeError>(message),
                false => call.invalid(message),
            }
        })
    }
}

impl Deferred<Stream> {
    /// Where the refusal goes: the other members are on streams even if this one is not valid.
    pub fn or_default(&self) -> Stream {
        *self.0.as_ref().unwrap_or(&Stream(0))
    }
}

/// A collective's team. None is what a split gives the PEs that it leaves out.
pub type GivenTeam = Deferred<Option<Team>>;

impl GivenTeam {
    /// The handle by which a refusal finds the members. For a wrong type that is the world's.
    pub fn handle(&self) -> Team {
        self.0.as_ref().map_or(WORLD, |team| team.unwrap_or(NO_TEAM))
    }

    /// Raises unless it and `space` are valid.
    #[inline]
    pub fn check(self, call: &Call, space: Space) -> PyResult<()> {
        match self.get(call, "team")? {
            None => Err(call.error::<PyTypeError>("`team` is None: this PE is not a member")),
            Some(WORLD) if space == NO_SPACE => Ok(()),
            Some(team) => invoke!(call.quick(), check_handles(team, space)),
        }
    }
}

impl Call<'_> {
    /// Makes a collective call of the core, whose errors reach all members.
    #[inline(always)]
    pub fn collective<T: Send>(&self, call: impl FnOnce(&Core, &Site) -> T + Send) -> PyResult<T> {
        self.slow(call).map_err(|error| self.shared(error))
    }

    /// Marks an error that all members have.
    #[cold]
    pub fn shared(&self, error: PyErr) -> PyErr {
        error.value(self.py).setattr(IS_SHARED, true).err().unwrap_or(error)
    }

    /// Makes the site's collective fail on the other members, unless `error` has reached them.
    /// They are those of `team`, or with `TEAM_INVALID` those of `space`.
    #[cold]
    pub fn refuse(&self, team: Team, space: Space, stream: Option<Stream>, error: PyErr) -> PyErr {
        let value = error.value(self.py);
        if value.hasattr(IS_SHARED).unwrap_or(false) {
            return error;
        }
        // Each member's exception begins with these again.
        let (why, prefix) =
            (value.to_string(), format!("PE {}: {}: ", PE.load(Relaxed), self.name));
        let why = Text::new(why.strip_prefix(&prefix).unwrap_or(&why));
        match invoke!(self.slow(), refuse(team, space, why, stream.map(Stream::raw).as_ref())) {
            Err(exit) if !exit.is_instance_of::<PyException>(self.py) => exit,
            _ => self.shared(error),
        }
    }
}

/// Makes the collective `name`, whose first step is of this `kind`, fail on the other members.
#[pyfunction]
#[pyo3(signature = (error, name, kind, team, space = NO_SPACE, stream = None))]
fn refuse(
    error: Bound<PyAny>,
    name: &str,
    kind: &str,
    team: GivenTeam,
    space: Space,
    stream: Option<Deferred<Stream>>,
) -> PyResult<()> {
    let py = error.py();
    let mut call = Call::new(py, name);
    let mut kinds = (0..).map_while(Which::from_code);
    let kind = kinds.find(|known| format!("{known:?}").eq_ignore_ascii_case(kind));
    call.site.call = kind.expect("the package names a collective") as u32;
    let stream = stream.map(|stream| stream.or_default());
    let raised = call.refuse(team.handle(), space, stream, PyErr::from_value(error.clone()));
    if raised.value(py).is(&error) { Ok(()) } else { Err(raised) }
}

/// The checks with which the collective `name` begins.
#[pyfunction]
fn check_collective(
    py: Python,
    name: &str,
    team: GivenTeam,
    space: Space,
    is_capturable: bool,
) -> PyResult<()> {
    let call = Call::new(py, name);
    team.check(&call, space)?;
    if is_capturable { Ok(()) } else { call.outside_capture() }
}

crate::functions!(refuse check_collective);
