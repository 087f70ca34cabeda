//! The variables that `torch.distributed` reads for `env://`, so that a program needs no `torchrun`.

use std::net::{Ipv4Addr, TcpListener};

/// Where rank 0 is to listen, unless the environment says so. `server` is the `HOST:PORT` at which the
/// launchers of several nodes meet, and they all take the port after that.
pub fn master(server: Option<&str>) -> Vec<(&'static str, String)> {
    let place = match server.and_then(|server| server.rsplit_once(':')) {
        Some((host, port)) => {
            let next = port.trim().parse::<u16>().ok().and_then(|port| port.checked_add(1));
            next.map(|port| (host.trim().trim_matches(['[', ']']), port))
        }
        None => {
            let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|it| it.local_addr());
            free.ok().map(|address| ("127.0.0.1", address.port()))
        }
    };
    let variables = place.into_iter().flat_map(|(host, port)| {
        [("MASTER_ADDR", host.to_owned()), ("MASTER_PORT", port.to_string())]
    });
    variables.filter(|(name, _)| std::env::var_os(name).is_none()).collect()
}

/// The ranks of a process, given its own and the number of processes in the job and on its node.
pub fn ranks(job: [usize; 2], node: [usize; 2]) -> impl Iterator<Item = (&'static str, String)> {
    let names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"];
    names.into_iter().zip(job.into_iter().chain(node).map(|number| number.to_string()))
}
