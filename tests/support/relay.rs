//! A slow network: a TCP relay that delays every byte by the same time in each direction.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

/// Relays to `upstream` until this process ends, and gives the address at which it listens.
///
/// It runs on threads, whose sleeps are exact where a runtime's timers round up to a millisecond.
pub fn delayed(upstream: &str, each_way: Duration) -> String {
    watched(upstream, each_way, |_| {})
}

/// The same, and shows a copy of `see` for each client what each read from it brings.
pub fn watched(upstream: &str, each_way: Duration, see: impl FnMut(&[u8]) + Clone + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").expect("bind the relay");
    let (address, upstream) = (listener.local_addr().expect("an address").to_string(), upstream.to_owned());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            if let Ok(server) = TcpStream::connect(&upstream) {
                forward(&client, &server, each_way, see.clone());
                forward(&server, &client, each_way, |_| {});
            }
        }
    });
    address
}

/// One thread reads while the other waits, so that commands which are pipelined share their delay.
fn forward(from: &TcpStream, to: &TcpStream, delay: Duration, mut see: impl FnMut(&[u8]) + Send + 'static) {
    let [mut from, mut to] = [from, to].map(|stream| stream.try_clone().expect("share a socket"));
    to.set_nodelay(true).expect("set TCP_NODELAY");
    let (sender, chunks) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 64 * 1024];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            see(&buffer[..length]);
            if sender.send((Instant::now() + delay, buffer[..length].to_vec())).is_err() {
                break;
            }
        }
    });
    thread::spawn(move || {
        for (due, chunk) in chunks {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if to.write_all(&chunk).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
