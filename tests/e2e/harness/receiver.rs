//! An HTTP server on loopback that keeps what it is sent.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::Value;

#[derive(Clone, Debug)]
pub struct Received {
    pub method: String,
    pub target: String,
    pub headers: BTreeMap<String, String>,
    pub body: String,
    pub status: u16,
    pub at: std::time::Instant,
}

#[derive(Clone)]
pub struct Receiver {
    pub address: String,
    requests: Arc<Mutex<Vec<Received>>>,
}

impl Receiver {
    /// `answer` gets a request and how many have come before it. It gives a status, and lines of headers.
    pub fn start(
        answer: impl Fn(&Received, usize) -> (u16, String) + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let receiver = Receiver {
            address: listener.local_addr().unwrap().to_string(),
            requests: Arc::default(),
        };
        let (requests, answer) = (receiver.requests.clone(), Arc::new(answer));
        std::thread::spawn(move || {
            for connection in listener.incoming() {
                let (mut input, requests, answer) =
                    (BufReader::new(connection.unwrap()), requests.clone(), answer.clone());
                std::thread::spawn(move || {
                    while let Some(request) = read_request(&mut input) {
                        let index = {
                            let mut requests = requests.lock().unwrap();
                            requests.push(request.clone());
                            requests.len() - 1
                        };
                        let (status, headers) = answer(&request, index);
                        requests.lock().unwrap()[index].status = status;
                        let _ = input.get_mut().write_all(
                            format!("HTTP/1.1 {status} -\r\n{headers}content-length: 0\r\n\r\n")
                                .as_bytes(),
                        );
                    }
                });
            }
        });
        receiver
    }

    pub fn accepting() -> Self {
        Receiver::start(|_, _| (200, String::new()))
    }

    pub fn requests(&self) -> Vec<Received> {
        self.requests.lock().unwrap().clone()
    }

    /// The items of the requests that it has accepted, whether they are arrays or lines.
    pub fn messages(&self) -> Vec<Value> {
        let accepted = self.requests().into_iter().filter(|request| request.status == 200);
        let lines = accepted.flat_map(|request| {
            Vec::from_iter(request.body.lines().map(|line| serde_json::from_str(line).unwrap()))
        });
        lines
            .flat_map(|line| if let Value::Array(items) = line { items } else { vec![line] })
            .collect()
    }
}

fn read_request(input: &mut BufReader<TcpStream>) -> Option<Received> {
    let mut lines = input.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let headers = BTreeMap::from_iter(lines.filter_map(|line| {
        line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
    }));
    let (mut words, mut body) =
        (first.split(' ').map(String::from), vec![0; headers.get("content-length")?.parse().ok()?]);
    input.read_exact(&mut body).ok()?;
    Some(Received {
        method: words.next()?,
        target: words.next()?,
        headers,
        body: String::from_utf8(body).unwrap(),
        status: 0,
        at: std::time::Instant::now(),
    })
}
