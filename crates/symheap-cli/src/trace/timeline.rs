//! The timeline, in the JSON trace event format: a process for each PE, and a track for each of its
//! threads and streams.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::{Value, json};
use symheap_core::job::trace::{Event, Trace, Track};

use crate::output_file::Format;

pub const FORMAT: Format =
    Format { option: "--trace", signature: r#"{"displayTimeUnit":"ns","otherData":{"command":"# };

pub fn write(out: &mut dyn Write, traces: &[Trace], command: &str) -> io::Result<()> {
    let events = || traces.iter().flat_map(|trace| &trace.events);
    let first = events().map(|event| event.start).min().unwrap_or(0);
    let last = events().map(|event| event.end.unwrap_or(event.start)).max().unwrap_or(0);
    let microseconds = |nanoseconds: u64| nanoseconds as f64 / 1e3;

    let about = json!({ "command": command });
    write!(out, r#"{{"displayTimeUnit":"ns","otherData":{about},"traceEvents":["#)?;
    let mut separator = "";
    let mut emit =
        |event: Value| write!(out, "{}\n{event}", std::mem::replace(&mut separator, ","));
    // Viewers treat id 0 as the idle task, and expect thread ids to differ from all other ids.
    let mut tid = traces.len();
    for (pe, trace) in traces.iter().enumerate() {
        let pid = pe + 1;
        let metadata = |name, args| json!({ "ph": "M", "name": name, "pid": pid, "args": args });
        emit(metadata("process_name", json!({ "name": format!("PE {pe}") })))?;
        emit(metadata("process_sort_index", json!({ "sort_index": pe })))?;
        let mut tracks = BTreeMap::<Track, Vec<&Event>>::new();
        trace.events.iter().for_each(|event| tracks.entry(event.track).or_default().push(event));
        for (track, mut events) in tracks {
            tid += 1;
            let name = match (track, trace.threads.iter().find(|(known, _)| *known == track)) {
                (Track::Stream(number), _) => format!("stream {number}"),
                (_, named) => format!("host: {}", named.map_or("", |(_, name)| name)),
            };
            emit(
                json!({ "ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": { "name": name } }),
            )?;
            events.sort_by_key(|event| event.start);
            let mut free_from = 0;
            for event in events {
                // A GPU's times are rounded, and slices that overlap in part are not drawn.
                let (start, end) =
                    (event.start.max(free_from), event.end.unwrap_or(last).max(free_from));
                if matches!(track, Track::Stream(_)) {
                    free_from = end;
                }
                let (ts, dur) =
                    (microseconds(start - first), microseconds(end.saturating_sub(start)));
                let args = arguments(event);
                emit(
                    json!({ "ph": "X", "name": event.name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args }),
                )?;
            }
        }
    }
    writeln!(out, "\n]}}")
}

fn arguments(event: &Event) -> BTreeMap<&'static str, Value> {
    let all = [
        ("peer", event.peer.map(|pe| format!("PE {pe}").into())),
        ("bytes", (event.bytes > 0).then(|| event.bytes.into())),
        ("calls", (event.calls > 1).then(|| event.calls.into())),
        ("unfinished", event.end.is_none().then(|| true.into())),
    ];
    all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}
