//! How the algorithms divide a buffer, and in which order they visit the members.

use std::ops::Range;

/// Returns slice `rank` of `bytes` that are cut into `parts`. The cuts are at multiples of 256 bytes,
/// so that members do not write the same cache lines. The last slices may be empty.
pub fn slice(bytes: usize, parts: usize, rank: usize) -> Range<usize> {
    let each = bytes.div_ceil(parts).next_multiple_of(256);
    (rank * each).min(bytes)..((rank + 1) * each).min(bytes)
}

/// Yields all ranks, starting with `rank`. If each member follows its own such order, no member is
/// accessed by all the others at once.
pub fn staggered(members: usize, rank: usize) -> impl Iterator<Item = usize> + Clone {
    (rank..members).chain(0..rank)
}

/// The parent and the children of `rank` in a binary tree of `members` below `root`. No member sends a
/// broadcast's data more than twice.
pub fn binary_tree(
    members: usize,
    root: usize,
    rank: usize,
) -> (Option<usize>, impl Iterator<Item = usize> + Clone) {
    let (place, at) = ((rank + members - root) % members, move |place| (place + root) % members);
    (place.checked_sub(1).map(|k| at(k / 2)), (2 * place + 1..members.min(2 * place + 3)).map(at))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_cover_the_buffer_exactly_once() {
        for parts in 1..=9 {
            for bytes in (0..5000).chain([1 << 20, (1 << 30) + 4]) {
                let mut covered = 0;
                for own in (0..parts).map(|rank| slice(bytes, parts, rank)) {
                    assert!(own.start == covered && (own.start % 256 == 0 || own.is_empty()));
                    assert!(own.len() < bytes.div_ceil(parts) + 256);
                    covered = own.end;
                }
                assert_eq!(covered, bytes, "{parts} parts");
            }
        }
    }

    #[test]
    fn a_tree_reaches_each_member_once() {
        for (members, root) in (1..=9).flat_map(|n| (0..n).map(move |root| (n, root))) {
            let (mut reached, mut next) = (vec![root], 0);
            while let Some(&rank) = reached.get(next) {
                for child in binary_tree(members, root, rank).1 {
                    assert_eq!(binary_tree(members, root, child).0, Some(rank));
                    reached.push(child);
                }
                next += 1;
            }
            reached.sort_unstable();
            assert_eq!(reached, Vec::from_iter(0..members));
        }
    }

    #[test]
    fn each_round_pairs_each_member_with_another_target() {
        for members in 1..=9 {
            let sorted = |mut ranks: Vec<usize>| {
                ranks.sort();
                ranks
            };
            let (all, order) = (Vec::from_iter(0..members), |rank| staggered(members, rank));
            for k in 0..members {
                assert_eq!(order(k).next(), Some(k));
                assert_eq!(sorted(order(k).collect()), all, "the targets of member {k}");
                let round = (0..members).filter_map(|rank| order(rank).nth(k));
                assert_eq!(sorted(round.collect()), all, "the targets in round {k}");
            }
        }
    }
}
