//! A router that fails in the way that its config names.

use millrace_guest::bindings::router::exports::millrace::guest::routing::*;

pub struct Faulty(String);

impl Guest for Faulty {
    type TableRouter = Self;

    fn config_schema() -> String {
        "{}".into()
    }

    fn plan(config: String, table: TableId, _: Schema) -> Result<RouterPlan, String> {
        let destinations = if config.contains("nowhere") { Vec::new() } else { vec![table] };
        Ok(RouterPlan { reads: Vec::new(), destinations })
    }
}

impl GuestTableRouter for Faulty {
    fn open(config: String, _: TableId, _: Schema) -> Result<TableRouter, String> {
        Ok(TableRouter::new(Faulty(config)))
    }

    fn route(&self, input: Batch) -> Result<Routes, String> {
        let rows = input.rows as usize;
        let destinations =
            if self.0.contains("undeclared") { vec![1; rows] } else { vec![0; rows - 1] };
        Ok(Routes { destinations, rejected: Vec::new() })
    }
}

#[cfg(target_arch = "wasm32")]
#[allow(unsafe_code)]
const _: () = {
    millrace_guest::bindings::router::export_router_world!(
        Faulty with_types_in millrace_guest::bindings::router
    );
};
