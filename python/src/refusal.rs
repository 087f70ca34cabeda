//! A collective that raises on one member must fail on all. Otherwise that member's next call
//! would pair with the one that the others are in.

use std::sync::atomic::Ordering::Relaxed;

use pyo3::exceptions::{PyException, PyTypeError};
use pyo3::prelude::*;
use symheap_abi::{
    ByteSlice, FunctionTable, SPACE_INVALID, Site, Space, TEAM_INVALID, TEAM_WORLD, Team,
};
use symheap_device::abi::Call as Which;

use crate::call::{Call, PE, invoke};
use crate::stream::Stream;

/// The attribute that marks an exception which the other members have been told about.
const IS_SHARED: &str = "_symheap_is_shared";

/// An argument whose conversion error is delayed, so that the call can report it to all members.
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
    /// Returns the stream for a refusal. If the argument is invalid that is the default stream,
    /// because the other members are waiting on streams too.
    pub fn or_default(&self) -> Stream {
        *self.0.as_ref().unwrap_or(&Stream(0))
    }
}

/// The `team` argument of a collective. A split returns None on the PEs that it leaves out.
pub type GivenTeam = Deferred<Option<Team>>;

impl GivenTeam {
    /// Returns the team that a refusal is sent to. If the argument has a wrong type, that is the
    /// world.
    pub fn handle(&self) -> Team {
        self.0.as_ref().map_or(TEAM_WORLD, |team| team.unwrap_or(TEAM_INVALID))
    }

    /// Raises unless the team and `space` are valid handles.
    #[inline]
    pub fn check(self, call: &Call, space: Space) -> PyResult<()> {
        match self.get(call, "team")? {
            None => Err(call.error::<PyTypeError>("`team` is None: this PE is not a member")),
            Some(TEAM_WORLD) if space == SPACE_INVALID => Ok(()),
            Some(team) => invoke!(call.with_gil(), check_handles(team, space)),
        }
    }
}

impl Call<'_> {
    /// Runs a collective function of the library, which reports its errors to all members itself.
    #[inline(always)]
    pub fn collective<T: Send>(
        &self,
        call: impl FnOnce(&FunctionTable, &Site) -> T + Send,
    ) -> PyResult<T> {
        self.without_gil(call).map_err(|error| self.shared(error))
    }

    /// Marks `error` as known to all members, so that it is not sent again.
    #[cold]
    pub fn shared(&self, error: PyErr) -> PyErr {
        error.value(self.py).setattr(IS_SHARED, true).err().unwrap_or(error)
    }

    /// Makes this collective fail on the other members, unless they know of `error` already. The
    /// members are those of `team`, or for `TEAM_INVALID` the PEs that have `space`.
    #[cold]
    pub fn refuse(&self, team: Team, space: Space, stream: Option<Stream>, error: PyErr) -> PyErr {
        let value = error.value(self.py);
        if value.hasattr(IS_SHARED).unwrap_or(false) {
            return error;
        }
        // The library adds the PE and the call's name to the message again.
        let (why, prefix) =
            (value.to_string(), format!("PE {}: {}: ", PE.load(Relaxed), self.name));
        let why = ByteSlice::new(why.strip_prefix(&prefix).unwrap_or(&why));
        match invoke!(
            self.without_gil(),
            refuse(team, space, why, stream.map(Stream::raw).as_ref())
        ) {
            Err(exit) if !exit.is_instance_of::<PyException>(self.py) => exit,
            _ => self.shared(error),
        }
    }
}

/// Makes the collective `name` fail on the other members. `kind` names its first synchronisation.
#[pyfunction]
#[pyo3(signature = (error, name, kind, team, space = SPACE_INVALID, stream = None))]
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
    let first_step = (0..).map_while(Which::from_code).find(|known| known.name() == kind);
    call.site.call = first_step.expect("the package names a collective") as u32;
    let stream = stream.map(|stream| stream.or_default());
    let raised = call.refuse(team.handle(), space, stream, PyErr::from_value(error.clone()));
    if raised.value(py).is(&error) { Ok(()) } else { Err(raised) }
}

/// Checks the handles of the collective `name`, and that no graph is being captured if it cannot
/// be.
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
