//! A guest for one table. It is opened for its first rows, and afresh after a trap.

use millrace_model::Diagnostic;
use wasmtime::Store;
use wasmtime::component::ResourceAny;

use crate::instance::{Instance, State, of_no_row};

/// An instance, its exports, and its resource for the table.
pub(crate) type Opened<E> = (Instance, E, ResourceAny);

pub(crate) struct Session<E> {
    open: Box<dyn Fn() -> Result<Opened<E>, Diagnostic> + Send>,
    opened: Option<Opened<E>>,
}

impl<E> Session<E> {
    pub(crate) fn new(open: impl Fn() -> Result<Opened<E>, Diagnostic> + Send + 'static) -> Self {
        Session { open: Box::new(open), opened: None }
    }

    /// Gives the guest's answer for `rows` rows, and the instance that has given it.
    pub(crate) fn call<T>(
        &mut self,
        rows: usize,
        call: impl Fn(&E, &mut Store<State>, ResourceAny) -> wasmtime::Result<Result<T, String>>,
    ) -> Result<(T, &Instance), Diagnostic> {
        loop {
            let used = self.opened.take().filter(|(instance, ..)| !instance.has_trapped());
            let is_fresh = used.is_none();
            let mut opened = used.map_or_else(|| (self.open)().map_err(of_no_row), Ok)?;
            let (instance, exports, resource) = &mut opened;
            let result = instance.try_call(|store| call(exports, store, *resource));
            // What earlier batches have left behind may be what fills its memory.
            if is_fresh || !instance.is_out_of_memory() {
                let (instance, ..) = self.opened.insert(opened);
                let answer = result?;
                instance.count_rows(rows);
                return Ok((answer, instance));
            }
        }
    }
}
