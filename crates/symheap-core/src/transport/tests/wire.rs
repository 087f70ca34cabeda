//! The encoding of addresses, records and keys.

use bytemuck::{bytes_of, cast_slice};
use symheap_device::abi::{AmoOp, DataType, MAX_WORLD};

use crate::transport::wire::{Header, MAX_DATA, MAX_MESSAGE, Opcode, Record, RemoteKey, records};
use crate::transport::wire::{immediate, write_number, writer};
use crate::transport::{Action, REGION, RemoteAddr};

#[test]
fn an_address_keeps_its_fields_at_their_limits() {
    for pe in [0, 1, MAX_WORLD - 1] {
        for (on_device, offset) in [(false, 0), (true, REGION - 1), (false, (1 << 44) - 1)] {
            let address = RemoteAddr::of(RemoteAddr::new(pe, on_device, offset).0).unwrap();
            assert_eq!(
                (address.pe(), address.on_device(), address.offset()),
                (pe, on_device, offset)
            );
            assert_eq!(address.region(), RemoteAddr::new(pe, on_device, offset / REGION * REGION));
        }
    }
    assert_eq!(RemoteAddr::of((1 << 47) - 1), None);
}

#[test]
fn the_bytes_of_a_record_are_fixed() {
    let mut record = Record::new(Opcode::Amo, RemoteAddr::new(3, true, 0x40)).with_len(24);
    record.codes = [5, 6];
    let address = 0xc000_3000_0000_0040u64.to_ne_bytes();
    let expected = [&2u16.to_ne_bytes()[..], &[5, 6], &24u32.to_ne_bytes(), &address].concat();
    assert_eq!(bytes_of(&record), expected);
    assert_eq!(size_of::<Header>(), 24);
    // The longest record is a send, which has two words before its data.
    assert!(size_of::<Header>() + size_of::<Record>() + 16 + MAX_DATA <= MAX_MESSAGE);
}

#[test]
fn every_opcode_decodes_to_itself() {
    use Opcode::*;
    for opcode in [Put, Get, Amo, Flush, Key, Response, Send] {
        assert_eq!(Record::for_pe(opcode, 0).opcode(), Some(opcode));
    }
    assert_eq!(bytemuck::cast::<_, Record>([u64::MAX; 2]).opcode(), None);
}

#[test]
fn a_truncated_message_gives_only_its_whole_records() {
    let record = Record::for_pe(Opcode::Put, 0).with_len(3);
    let body = [bytes_of(&record), &[1, 2, 3, 0, 0, 0, 0, 0]].concat().repeat(2);
    for len in 0..=body.len() {
        let payloads: Vec<_> = records(&body[..len]).map(|(_, payload)| payload).collect();
        assert_eq!(payloads, vec![[1, 2, 3]; len / 24]);
    }
}

#[test]
fn malformed_requests_do_not_decode() {
    let decode = |opcode, codes, words: &[u64]| {
        let mut record = Record::for_pe(opcode, 0);
        record.codes = codes;
        let (ticket, action) = Action::decode(&record, cast_slice(words))?;
        Some((ticket, action.extent(), action.writes()))
    };
    let [set, fetch] = [AmoOp::Set, AmoOp::Fetch].map(|op| [DataType::U32 as u8, op as u8]);
    assert_eq!(decode(Opcode::Amo, set, &[9, 1, 0]), Some((9, [4, 4], true)));
    assert_eq!(decode(Opcode::Amo, fetch, &[9, 0, 0]), Some((9, [4, 4], false)));
    assert_eq!(decode(Opcode::Amo, set, &[9, 1]), None);
    assert_eq!(decode(Opcode::Amo, [255, set[1]], &[9, 1, 0]), None);
    assert_eq!(decode(Opcode::Amo, [set[0], 255], &[9, 1, 0]), None);
    assert_eq!(decode(Opcode::Get, [0; 2], &[9, MAX_DATA as u64]), Some((9, [MAX_DATA, 1], false)));
    assert_eq!(decode(Opcode::Get, [0; 2], &[9, MAX_DATA as u64 + 1]), None);
    assert_eq!(decode(Opcode::Key, [0; 2], &[]), None);
    assert_eq!(decode(Opcode::Flush, [0; 2], &[9]), None);
}

#[test]
fn a_key_covers_exactly_its_region() {
    let key = RemoteKey { key: 1, base: 5000, start: RemoteAddr::new(1, false, 100), bytes: 50 };
    let address = |offset| key.rma_address(RemoteAddr::new(1, false, offset));
    assert_eq!([99, 100, 149, 150].map(address), [None, Some((5000, 50)), Some((5049, 1)), None]);
}

#[test]
fn immediate_data_names_its_writer_and_its_write_across_the_wrap() {
    for (from, lowest, ahead) in [(0, 0u32, 0), (16383, (1 << 18) - 1, 5), (7, u32::MAX, 1000)] {
        let (number, data) =
            (lowest.wrapping_add(ahead), immediate(from, lowest.wrapping_add(ahead)));
        assert_eq!((writer(data), write_number(data, lowest)), (from, number));
    }
}
