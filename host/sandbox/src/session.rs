//! A guest that is open for one table, and is opened afresh when it has run out of memory.

use millrace_model::Diagnostic;
use wasmtime::Store;
use wasmtime::component::ResourceAny;

use crate::instance::{Instance, State};

/// An instance, its exports, and its resource for the table.
pub(crate) type Opened<E> = (Instance, E, ResourceAny);

pub(crate) struct Session<E> {
    open: Box<dyn Fn() -> Result<Opened<E>, Diagnostic> + Send>,
    opened: Opened<E>,
    is_fresh: bool,
}

impl<E> Session<E> {
    pub(crate) fn new(
        open: impl Fn() -> Result<Opened<E>, Diagnostic> + Send + 'static,
    ) -> Result<Self, Diagnostic> {
        Ok(Session { opened: open()?, open: Box::new(open), is_fresh: true })
    }

    pub(crate) fn instance(&self) -> &Instance {
        &self.opened.0
    }

    pub(crate) fn call<T>(
        &mut self,
        call: impl Fn(&E, &mut Store<State>, ResourceAny) -> wasmtime::Result<Result<T, String>>,
    ) -> Result<T, Diagnostic> {
        loop {
            if self.instance().is_out_of_memory() {
                (self.opened, self.is_fresh) = ((self.open)()?, true);
            }
            let (instance, exports, resource) = &mut self.opened;
            let result = instance.try_call(|store| call(exports, store, *resource));
            // What earlier batches have left behind may be what fills its memory.
            if std::mem::take(&mut self.is_fresh) || !instance.is_out_of_memory() {
                return result;
            }
        }
    }
}
