//! The web page's files, which the binary carries as they are written.

use axum::Router;
use axum::http::header;
use axum::routing::get;

macro_rules! files {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("../web/", $name)))),+] };
}

const FILES: &[(&str, &str)] = &files![
    "api.js",
    "audit.js",
    "chart.js",
    "completion.js",
    "component.js",
    "components.js",
    "connection_form.js",
    "connections.js",
    "dialog.js",
    "draft.js",
    "editor.js",
    "files.js",
    "format.js",
    "icon.svg",
    "index.html",
    "loading.js",
    "main.js",
    "navigation.js",
    "notifications.js",
    "pipeline.js",
    "pipelines.js",
    "plan.js",
    "rejected.js",
    "run.js",
    "run_actions.js",
    "runs.js",
    "schedule.js",
    "style.css",
    "tenants.js",
    "tokens.js",
    "vendor.js",
    "vendor.txt",
    "verdict.js",
    "versions.js",
    "widgets.js",
    "workbench.js"
];

pub(crate) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.iter().fold(Router::new(), |router, &(name, text)| {
        let (path, kind) = match name.rsplit('.').next() {
            Some("html") => ("/".into(), "text/html"),
            Some("css") => (format!("/web/{name}"), "text/css"),
            Some("txt") => (format!("/web/{name}"), "text/plain"),
            Some("svg") => (format!("/web/{name}"), "image/svg+xml"),
            _ => (format!("/web/{name}"), "text/javascript"),
        };
        router.route(&path, get(([(header::CONTENT_TYPE, format!("{kind}; charset=utf-8"))], text)))
    })
}
