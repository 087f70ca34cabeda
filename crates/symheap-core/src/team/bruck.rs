//! The schedule of Bruck's all-gather, which takes ceil(log2 n) rounds for any number of nodes.
//!
//! A node keeps the blocks rotated: its block `i` is that of node `(node + i) % nodes`.

use std::ops::Range;

/// One round of one node.
#[derive(Clone, Debug, PartialEq)]
pub struct Round {
    /// The node that gets the blocks `send`.
    pub to: usize,
    pub send: Range<usize>,
    /// The node that gives the blocks `receive`.
    pub from: usize,
    pub receive: Range<usize>,
}

/// The rounds of `node` in an all-gather. Each but the last doubles the blocks that it has.
pub fn all_gather(node: usize, nodes: usize) -> impl DoubleEndedIterator<Item = Round> {
    (0..nodes.next_power_of_two().ilog2()).map(move |round| {
        let distance = 1 << round;
        let count = (nodes - distance).min(distance);
        Round {
            to: (node + nodes - distance) % nodes,
            send: 0..count,
            from: (node + distance) % nodes,
            receive: distance..distance + count,
        }
    })
}

/// The rounds of `node` in a reduce-scatter (recursive halving), which is the all-gather run backwards.
/// The node combines what it receives into those blocks, and ends with the total of its block 0.
pub fn reduce_scatter(node: usize, nodes: usize) -> impl Iterator<Item = Round> {
    all_gather(node, nodes).rev().map(|Round { to, send, from, receive }| Round {
        to: from,
        send: receive,
        from: to,
        receive: send,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each node and each of its rotated blocks: the (source node, block) pairs that it holds.
    type Holdings = Vec<Vec<Vec<(usize, usize)>>>;

    /// Runs all nodes' rounds in lock step, and checks that each send meets its receive.
    fn run(mut holdings: Holdings, schedule: impl Fn(usize) -> Vec<Round>) -> Holdings {
        let schedules: Vec<_> = (0..holdings.len()).map(schedule).collect();
        for round in 0..schedules[0].len() {
            let before = holdings.clone();
            for (node, schedule) in schedules.iter().enumerate() {
                let Round { from, receive, .. } = schedule[round].clone();
                let Round { to, send, .. } = schedules[from][round].clone();
                assert_eq!((to, send.len()), (node, receive.len()));
                assert_ne!(from, node);
                for (own, theirs) in receive.zip(send) {
                    holdings[node][own].extend(&before[from][theirs]);
                }
            }
        }
        holdings
    }

    #[test]
    fn five_nodes_have_the_textbook_rounds() {
        let round = |to, send, from, receive| Round { to, send, from, receive };
        let expected = [round(0, 0..1, 2, 1..2), round(4, 0..2, 3, 2..4), round(2, 0..1, 0, 4..5)];
        assert_eq!(all_gather(1, 5).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn rounds_and_volume_meet_the_lower_bounds() {
        for (nodes, rounds) in (1..=9).zip([0, 1, 2, 2, 3, 3, 3, 3, 4]) {
            for node in 0..nodes {
                let sent: Vec<_> = all_gather(node, nodes).map(|round| round.send.len()).collect();
                assert_eq!((sent.len(), sent.iter().sum()), (rounds, nodes - 1));
            }
        }
    }

    #[test]
    fn all_gather_gives_each_node_each_block_once() {
        for nodes in 1..=9 {
            let own = |node| {
                (0..nodes).map(|i| Vec::from_iter((i == 0).then_some((node, node)))).collect()
            };
            let end = run((0..nodes).map(own).collect(), |node| all_gather(node, nodes).collect());
            for (node, blocks) in end.iter().enumerate() {
                let expected: Vec<_> = (node..nodes).chain(0..node).map(|k| vec![(k, k)]).collect();
                assert_eq!(*blocks, expected, "node {node} of {nodes}");
            }
        }
    }

    #[test]
    fn reduce_scatter_counts_each_contribution_once() {
        for nodes in 1..=9 {
            let own = |node| (0..nodes).map(|i| vec![(node, (node + i) % nodes)]).collect();
            let end =
                run((0..nodes).map(own).collect(), |node| reduce_scatter(node, nodes).collect());
            for (node, mut blocks) in end.into_iter().enumerate() {
                blocks[0].sort();
                assert_eq!(blocks[0], (0..nodes).map(|source| (source, node)).collect::<Vec<_>>());
            }
        }
    }
}
