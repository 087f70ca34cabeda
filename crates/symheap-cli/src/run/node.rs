//! The options that make a launcher one node of a multi-node job.

use anyhow::Result;
use symheap::Tcp;
use symheap_core::bootstrap::rendezvous::Rendezvous;

#[derive(clap::Args)]
#[group(id = "node")]
pub struct Options {
    /// Nodes in the job. Each runs this command, with the same SYMHEAP_SECRET
    #[arg(long, value_name = "M")]
    nodes: Option<usize>,
    /// Which of them this is, from 0
    #[arg(long, value_name = "I")]
    node_id: Option<usize>,
    /// Where node 0 listens for the others
    #[arg(long, value_name = "HOST:PORT")]
    server: Option<String>,
}

impl Options {
    /// The `HOST:PORT` at which node 0 listens, if one is given.
    pub fn server(&self) -> Option<String> {
        self.server.clone().or_else(|| std::env::var("SYMHEAP_SERVER").ok())
    }

    /// Returns `None` for a job on this node alone. Options that are not given come from the environment.
    pub fn rendezvous(&self) -> Result<Option<Rendezvous>> {
        let is_asked_for = self.nodes.is_some() || self.node_id.is_some() || self.server.is_some();
        if !is_asked_for && !Tcp::is_asked_for()? {
            return Ok(None);
        }
        let tcp = self.nodes.into_iter().fold(Tcp::new(), Tcp::nodes);
        let tcp = self.node_id.into_iter().fold(tcp, Tcp::node_id);
        Ok(Some(self.server.iter().fold(tcp, Tcp::server).rendezvous()?))
    }
}
