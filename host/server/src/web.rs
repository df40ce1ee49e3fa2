//! The web page's files, which the binary carries as they are written.

use axum::Router;
use axum::http::header;
use axum::routing::get;

macro_rules! files {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("../web/", $name)))),+] };
}

const FILES: [(&str, &str); 14] = files![
    "index.html",
    "style.css",
    "icon.svg",
    "main.js",
    "api.js",
    "dom.js",
    "chart.js",
    "components.js",
    "connections.js",
    "editor.js",
    "pipelines.js",
    "plan.js",
    "run.js",
    "runs.js"
];

pub(crate) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new(), |router, (name, text)| {
        let (path, kind) = match name.rsplit('.').next() {
            Some("html") => ("/".into(), "text/html"),
            Some("css") => (format!("/web/{name}"), "text/css"),
            Some("svg") => (format!("/web/{name}"), "image/svg+xml"),
            _ => (format!("/web/{name}"), "text/javascript"),
        };
        router.route(&path, get(([(header::CONTENT_TYPE, format!("{kind}; charset=utf-8"))], text)))
    })
}
