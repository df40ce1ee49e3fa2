//! Rust types for `wit/`, and the macros that export a component.
#![allow(unsafe_code, reason = "the generated bindings implement the canonical ABI")]

pub use transform::millrace::guest::{host, types};

pub mod transform {
    wit_bindgen::generate!({
        path: "wit",
        world: "transform",
        pub_export_macro: true,
        export_macro_name: "export_transform_world",
        additional_derives: [PartialEq],
    });
}

pub mod router {
    wit_bindgen::generate!({
        path: "wit",
        world: "router",
        pub_export_macro: true,
        export_macro_name: "export_router_world",
        with: {
            "millrace:guest/types@0.1.0": super::types,
            "millrace:guest/host@0.1.0": super::host,
        },
    });
}

pub mod function {
    wit_bindgen::generate!({
        path: "wit",
        world: "function",
        pub_export_macro: true,
        export_macro_name: "export_function_world",
        with: {
            "millrace:guest/types@0.1.0": super::types,
            "millrace:guest/host@0.1.0": super::host,
        },
    });
}

/// Makes this crate a component that runs the given [`Function`](crate::Function).
#[macro_export]
macro_rules! export_function {
    ($function:ty) => {
        // Here and below, this keeps the type in use in a native build.
        const _: Option<$function> = None;
        #[cfg(target_arch = "wasm32")]
        #[allow(unsafe_code)]
        const _: () = {
            type Exported = $crate::OpenFunction<$function>;
            $crate::bindings::function::export_function_world!(
                Exported with_types_in $crate::bindings::function
            );
        };
    };
}

/// Makes this crate a component that runs the given [`Transform`](crate::Transform).
#[macro_export]
macro_rules! export_transform {
    ($transform:ty) => {
        const _: Option<$transform> = None;
        #[cfg(target_arch = "wasm32")]
        #[allow(unsafe_code)]
        const _: () = {
            type Exported = $crate::OpenTransform<$transform>;
            $crate::bindings::transform::export_transform_world!(
                Exported with_types_in $crate::bindings::transform
            );
        };
    };
}

/// Makes this crate a component that runs the given [`Router`](crate::Router).
#[macro_export]
macro_rules! export_router {
    ($router:ty) => {
        const _: Option<$router> = None;
        #[cfg(target_arch = "wasm32")]
        #[allow(unsafe_code)]
        const _: () = {
            type Exported = $crate::OpenRouter<$router>;
            $crate::bindings::router::export_router_world!(
                Exported with_types_in $crate::bindings::router
            );
        };
    };
}

pub(crate) fn schema_of<C: schemars::JsonSchema>() -> String {
    schemars::schema_for!(C).as_value().to_string()
}

/// Reads a component's config. From here on, a panic's message reaches the host.
pub(crate) fn start<C: serde::de::DeserializeOwned>(config: &str) -> Result<C, String> {
    if cfg!(target_arch = "wasm32") {
        std::panic::set_hook(Box::new(|panic| host::panicking(&panic.to_string())));
    }
    let config: serde_json::Value =
        serde_json::from_str(config).map_err(|error| error.to_string())?;
    // Through a value, so that errors give no line and column of JSON that the user never saw.
    serde_json::from_value(config).map_err(|error| format!("its config is wrong: {error}"))
}
