//! `shardeck._core`: conversions, the GIL and error mapping. No algorithm lives here.

mod corpus;
mod deal;
mod mixture;
mod order;
mod packers;
mod runtime;
mod schedule;
mod sources;
mod tables;

#[pyo3::pymodule]
mod _core {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::deal::Deal;
    #[pymodule_export]
    use crate::mixture::{Mixture, relative_powers};
    #[pymodule_export]
    use crate::order::{Order, sample_seeds};
    #[pymodule_export]
    use crate::packers::{Budget, Grouping, Packer, values_at};
    #[pymodule_export]
    use crate::runtime::backend;
    #[pymodule_export]
    use crate::schedule::{Pool, Schedule, Timetable};
    #[pymodule_export]
    use crate::sources::{Routed, SourceTable};
    #[pymodule_export]
    use crate::tables::{AliasTable, block_total, check_race, digest};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::runtime::select_backend()?;
        crate::corpus::register(module)?;
        module.add("MAX_BALANCED", shardeck_core::MAX_BALANCED)?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        // Nothing imports it with a star, and its stub would have to repeat the list.
        module.delattr("__all__")
    }
}
