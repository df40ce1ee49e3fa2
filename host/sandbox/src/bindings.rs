//! Rust types for `wit/`.

wasmtime::component::bindgen!({ path: "wit", world: "transform" });

pub(crate) use self::exports::millrace::guest::transformer;
pub use self::millrace::guest::{host, types};
pub(crate) use router::exports::millrace::guest::routing;

pub(crate) mod router {
    wasmtime::component::bindgen!({
        path: "wit",
        world: "router",
        with: { "millrace:guest/types": super::types, "millrace:guest/host": super::host },
    });
}

pub(crate) mod function {
    wasmtime::component::bindgen!({
        path: "wit",
        world: "function",
        with: { "millrace:guest/types": super::types, "millrace:guest/host": super::host },
    });
}
