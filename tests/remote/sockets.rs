//! A process's TCP sockets, as the kernel tells them.

use std::fs;
use std::net::{IpAddr, SocketAddr};

const ESTABLISHED: &str = "01";
const LISTENING: &str = "0A";

/// Where it accepts connections.
pub fn listeners(process: u32) -> Vec<SocketAddr> {
    rows(process, LISTENING).iter().map(|row| address(&row[1])).collect()
}

/// The bytes that have come in on its connections, and that it has not read.
pub fn unread_bytes(process: u32) -> usize {
    let unread = |row: &Vec<String>| usize::from_str_radix(row[4].split_once(':').unwrap().1, 16);
    rows(process, ESTABLISHED).iter().map(|row| unread(row).unwrap()).sum()
}

/// Its own rows of its namespace's tables, for the sockets in this state.
fn rows(process: u32, state: &str) -> Vec<Vec<String>> {
    let files = fs::read_dir(format!("/proc/{process}/fd")).unwrap().flatten();
    let open = Vec::from_iter(files.filter_map(|file| fs::read_link(file.path()).ok()));
    let read = |table| fs::read_to_string(format!("/proc/{process}/net/{table}"));
    // IPv6 may be switched off.
    let tables = read("tcp").unwrap() + &read("tcp6").unwrap_or_default();
    (tables.lines().map(|line| Vec::from_iter(line.split_whitespace().map(String::from))))
        .filter(|row| row[3] == state && open.contains(&format!("socket:[{}]", row[9]).into()))
        .collect()
}

/// The kernel prints an address as 32-bit words in the machine's byte order.
fn address(text: &str) -> SocketAddr {
    let (ip, port) = text.split_once(':').unwrap();
    let word = |at: usize| u32::from_str_radix(&ip[at..at + 8], 16).unwrap().to_ne_bytes();
    let bytes = Vec::from_iter((0..ip.len()).step_by(8).flat_map(word));
    let ip = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(bytes) => IpAddr::from(bytes),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).unwrap()).to_canonical(),
    };
    SocketAddr::new(ip, u16::from_str_radix(port, 16).unwrap())
}
