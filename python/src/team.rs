//! Teams, contexts and spaces. Python uses the same integer handles for them as C.

use std::ffi::{c_int, c_long};

use pyo3::prelude::*;
use symheap_abi::{
    CTX_DEFAULT, Ctx, NODE_SHIFT, NUM_CONTEXTS, Space, SpaceConfig, TEAM_WORLD, Team, TeamConfig,
};

use crate::call::{Call, LimitError, invoke};

fn valid(handle: c_int) -> Option<c_int> {
    (handle >= 0).then_some(handle)
}

/// This PE's number.
#[pyfunction]
fn my_pe(py: Python) -> PyResult<c_int> {
    invoke!((py, "my_pe").with_gil(), team_my_pe(TEAM_WORLD))
}

/// The number of PEs.
#[pyfunction]
fn n_pes(py: Python) -> PyResult<c_int> {
    invoke!((py, "n_pes").with_gil(), team_n_pes(TEAM_WORLD))
}

/// This PE's number in the team, or -1 if it is not a member.
#[pyfunction]
fn team_my_pe(py: Python, team: Team) -> PyResult<c_int> {
    invoke!((py, "team_my_pe").with_gil(), team_my_pe(team))
}

/// The size of the team, or -1 if this PE is not a member.
#[pyfunction]
fn team_n_pes(py: Python, team: Team) -> PyResult<c_int> {
    invoke!((py, "team_n_pes").with_gil(), team_n_pes(team))
}

/// Translates member `pe` of `src_team` to its number in `dst_team`, or -1 if it is not in both.
#[pyfunction]
fn team_translate_pe(py: Python, src_team: Team, pe: c_int, dst_team: Team) -> PyResult<c_int> {
    invoke!((py, "team_translate_pe").with_gil(), team_translate_pe(src_team, pe, dst_team))
}

#[pyfunction]
fn team_split_strided(
    py: Python,
    parent: Team,
    start: c_int,
    stride: c_int,
    size: c_int,
    num_contexts: c_int,
) -> PyResult<Option<Team>> {
    let (call, mut team) = (Call::new(py, "team_split_strided"), -1);
    let config = Some(&TeamConfig { num_contexts });
    invoke!(
        call.collective(),
        team_split_strided(parent, start, stride, size, config, NUM_CONTEXTS, &mut team)
    )?;
    Ok(valid(team))
}

#[pyfunction]
fn team_split_2d(
    py: Python,
    parent: Team,
    width: c_int,
    num_contexts: (c_int, c_int),
) -> PyResult<(Team, Team)> {
    let (call, mut row, mut column) = (Call::new(py, "team_split_2d"), -1, -1);
    let [x, y] = [num_contexts.0, num_contexts.1].map(|num_contexts| TeamConfig { num_contexts });
    let (x, y, mask) = (Some(&x), Some(&y), NUM_CONTEXTS);
    invoke!(
        call.collective(),
        team_split_2d(parent, width, x, mask, &mut row, y, mask, &mut column)
    )?;
    Ok((row, column))
}

#[pyfunction]
fn team_create(py: Python, pes: Vec<c_int>) -> PyResult<Team> {
    let (call, mut team, pes) = (Call::new(py, "team_create"), -1, &pes);
    call.outside_capture()?;
    invoke!(call.collective(), team_create(pes.as_ptr(), pes.len() as c_int, &mut team))
        .map(|_| team)
}

#[pyfunction]
fn team_unique_id(py: Python) -> PyResult<u64> {
    let (call, mut id) = (Call::new(py, "get_team_unique_id"), 0);
    invoke!(call.with_gil(), team_get_uniqueid(Some(&mut id))).map(|_| id)
}

#[pyfunction]
fn team_init(py: Python, id: u64, contexts: c_int, size: c_int, rank: c_int) -> PyResult<Team> {
    let (call, mut team) = (Call::new(py, "team_init"), -1);
    call.outside_capture()?;
    invoke!(call.collective(), team_init(&mut team, id, contexts, size, rank)).map(|_| team)
}

/// The `num_contexts` that the team was created with. It does not limit the team's contexts.
#[pyfunction]
fn team_num_contexts(py: Python, team: Team) -> PyResult<c_int> {
    let (call, mut config) = (Call::new(py, "team_num_contexts"), TeamConfig { num_contexts: 0 });
    match invoke!(call.with_gil(), team_get_config(team, NUM_CONTEXTS, &raw mut config))? {
        0 => Ok(config.num_contexts),
        _ => Err(call.invalid("this PE is not in the team")),
    }
}

#[pyfunction]
fn team_destroy(py: Python, team: Team) -> PyResult<()> {
    invoke!((py, "team_destroy").collective(), team_destroy(team))
}

/// Creates a context whose calls use the team's PE numbers.
#[pyfunction]
fn team_create_ctx(py: Python, team: Team) -> PyResult<Ctx> {
    let (call, mut ctx) = (Call::new(py, "team_create_ctx"), 0);
    match invoke!(call.with_gil(), team_create_ctx(team, 0, &mut ctx))? {
        0 => Ok(ctx),
        _ => Err(call.error::<LimitError>("this PE has too many contexts, or is not in the team")),
    }
}

/// The team that the context was made from.
#[pyfunction]
fn ctx_get_team(py: Python, ctx: Ctx) -> PyResult<Team> {
    let (call, mut team) = (Call::new(py, "ctx_get_team"), -1);
    invoke!(call.with_gil(), ctx_get_team(ctx, &mut team)).map(|_| team)
}

/// Marks the start or the end of a session.
#[pyfunction]
fn mark_session(py: Python, ctx: Option<Ctx>) -> PyResult<()> {
    invoke!((py, "session").with_gil(), session(ctx.unwrap_or(CTX_DEFAULT)))
}

/// Completes the context's transfers, and destroys it.
#[pyfunction]
fn ctx_destroy(py: Python, ctx: Ctx) -> PyResult<()> {
    let call = Call::new(py, "ctx_destroy");
    call.order(None, false)?;
    invoke!(call.without_gil(), ctx_destroy(ctx))
}

#[pyfunction]
fn space_create(
    py: Python,
    on_device: bool,
    size: usize,
    numa_node: Option<u16>,
) -> PyResult<Option<(Space, Team)>> {
    let flags = numa_node.map_or(0, |node| (c_long::from(node) + 1) << NODE_SHIFT);
    let config = SpaceConfig { device_type: on_device.into(), size, flags };
    let (call, mut space, mut team) = (Call::new(py, "space_create"), -1, -1);
    invoke!(call.collective(), space_create(&config, &mut space, &mut team))?;
    Ok(valid(space).zip(valid(team)))
}

#[pyfunction]
fn space_destroy(py: Python, space: Space) -> PyResult<()> {
    let call = Call::new(py, "space_destroy");
    match invoke!(call.collective(), space_destroy(space))? {
        0 => Ok(()),
        _ => Err(call.shared(call.invalid("the space still has a team"))),
    }
}

#[pyfunction]
fn space_get_team(py: Python, space: Space) -> PyResult<Option<Team>> {
    let (call, mut team) = (Call::new(py, "space_get_team"), -1);
    invoke!(call.with_gil(), space_get_team(space, &mut team)).map(|_| valid(team))
}

#[pyfunction]
fn space_get_caps(py: Python, space: Space) -> PyResult<u64> {
    let (call, mut caps) = (Call::new(py, "space_get_caps"), 0);
    invoke!(call.without_gil(), space_get_caps(space, &mut caps)).map(|_| caps)
}

crate::functions!(
    my_pe n_pes team_my_pe team_n_pes team_translate_pe team_split_strided team_split_2d
    team_create team_unique_id team_init team_num_contexts team_destroy team_create_ctx ctx_get_team mark_session ctx_destroy
    space_create space_destroy space_get_team space_get_caps
);
