//! Corpora and records.

mod batches;
mod documents;
mod files;
mod memory;
mod records;
mod sequences;

use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<documents::Corpus>()?;
    module.add_class::<files::File>()?;
    module.add_class::<files::Opened>()?;
    module.add_class::<files::Storage>()?;
    module.add_class::<batches::ReadCounts>()?;
    module.add_class::<sequences::Sequences>()?;
    module.add_class::<sequences::AttentionCosts>()?;
    module.add_class::<records::Records>()?;
    module.add_class::<batches::Ticket>()?;
    module.add_class::<batches::SequenceList>()?;
    module.add("MAX_PACKED_LEN", shardeck_core::corpus::MAX_PACKED_LEN)?;
    module.add("DEFAULT_READ_BUDGET", shardeck_storage::DEFAULT_BUDGET)?;
    module.add_function(wrap_pyfunction!(batches::set_read_budget, module)?)?;
    module.add_function(wrap_pyfunction!(batches::room_for_reads, module)?)?;
    module.add_function(wrap_pyfunction!(records::scan_tar, module)?)?;
    module.add_function(wrap_pyfunction!(sequences::whole_rows, module)?)?;
    module.add_function(wrap_pyfunction!(sequences::boundaries, module)?)
}
