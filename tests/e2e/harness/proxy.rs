//! Stands between a job and one of the test's servers, and harms one connection when told to.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub enum Harm {
    /// Both come in the middle of the first write of at least this many bytes.
    Cut(usize),
    /// Nothing more passes, and neither end hears of that.
    Stall(usize),
    /// The server gets the request that has this text, and its client does not get the reply.
    LoseReply(&'static str),
    /// The HTTP request that has the first text gets status 400, with the second as the body.
    Refuse(&'static str, &'static str),
}

#[derive(Clone)]
pub struct Proxy {
    pub port: u16,
    /// With the text that must pass before it, if any.
    pending: Arc<Mutex<Option<(Harm, &'static str)>>>,
    gate: Arc<Mutex<Option<Gate>>>,
}

/// Stops the next request that has this text.
struct Gate {
    text: &'static str,
    /// Takes what lets the request go on.
    arrivals: Sender<Sender<()>>,
}

/// A request that is yet to come, or else waits until this is dropped.
pub struct Delay {
    arrivals: Receiver<Sender<()>>,
    waiting: Option<Sender<()>>,
}

impl Delay {
    #[track_caller]
    pub fn await_request(&mut self) {
        self.waiting = Some(self.arrivals.recv_timeout(Duration::from_secs(120)).unwrap());
    }
}

/// What has become of one connection.
#[derive(Clone, Copy, PartialEq)]
enum Line {
    Open,
    Stalled,
    Deaf,
}

impl Proxy {
    pub fn to(port: &str) -> Proxy {
        let (listener, server) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), format!("127.0.0.1:{port}"));
        let port = listener.local_addr().unwrap().port();
        let proxy = Proxy { port, pending: Arc::default(), gate: Arc::default() };
        let shared = proxy.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (server, line) =
                    (TcpStream::connect(&server).unwrap(), Arc::new(Mutex::new(Line::Open)));
                for (from, to, is_reply) in [(&client, &server, false), (&server, &client, true)] {
                    let (ends, shared, line) = (
                        [from, to].map(|stream| stream.try_clone().unwrap()),
                        shared.clone(),
                        line.clone(),
                    );
                    to.set_nodelay(true).unwrap();
                    std::thread::spawn(move || pass(ends, is_reply, &shared, &line));
                }
            }
        });
        proxy
    }

    pub fn arm(&self, harm: Harm) {
        self.arm_after("", harm);
    }

    pub fn arm_after(&self, text: &'static str, harm: Harm) {
        *self.pending.lock().unwrap() = Some((harm, text));
    }

    pub fn delay(&self, text: &'static str) -> Delay {
        let (sender, arrivals) = channel();
        *self.gate.lock().unwrap() = Some(Gate { text, arrivals: sender });
        Delay { arrivals, waiting: None }
    }

    /// Those of a MySQL server behind it, which has no TLS so that the requests can be read.
    pub fn keys(&self) -> String {
        format!(
            "type: mysql, hostname: 127.0.0.1, port: {}, username: root, ssl-mode: disabled",
            self.port
        )
    }

    pub fn has_struck(&self) -> bool {
        self.pending.lock().unwrap().is_none()
    }
}

fn pass(
    [mut from, mut to]: [TcpStream; 2],
    is_reply: bool,
    Proxy { pending, gate, .. }: &Proxy,
    line: &Mutex<Line>,
) {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let count = from.read(&mut buffer).unwrap_or(0);
        let (bytes, state) = (&buffer[..count], *line.lock().unwrap());
        if state == Line::Stalled {
            // Both sockets stay open for as long as the tests run.
            return std::mem::forget((from, to));
        }
        if count == 0 || is_reply && state == Line::Deaf {
            break;
        }
        let has = |text: &str| bytes.windows(text.len()).any(|window| window == text.as_bytes());
        let closed = gate.lock().unwrap().take_if(|gate| !is_reply && has(gate.text));
        if let Some(Gate { arrivals, .. }) = closed {
            let (sender, released) = channel();
            drop(arrivals.send(sender));
            let _ = released.recv();
        }
        let due = pending.lock().unwrap().take_if(|(harm, before)| match *harm {
            _ if !before.is_empty() => {
                *before = if has(before) { "" } else { before };
                false
            }
            Harm::Cut(least) | Harm::Stall(least) => count >= least,
            Harm::LoseReply(text) | Harm::Refuse(text, _) => !is_reply && has(text),
        });
        let harm = due.map(|(harm, _)| harm);
        *line.lock().unwrap() = match harm {
            Some(Harm::Stall(_)) => Line::Stalled,
            Some(Harm::LoseReply(_)) => Line::Deaf,
            Some(Harm::Refuse(_, body)) => {
                let _ = from.write_all(super::http_reply(400, body).as_bytes());
                break;
            }
            _ => {
                let is_cut = harm.is_some();
                if to.write_all(&bytes[..if is_cut { count / 2 } else { count }]).is_err() || is_cut
                {
                    break;
                }
                continue;
            }
        };
        let _ = to.write_all(if matches!(harm, Some(Harm::Stall(_))) {
            &bytes[..count / 2]
        } else {
            bytes
        });
    }
    for end in [from, to] {
        let _ = end.shutdown(Shutdown::Both);
    }
}
