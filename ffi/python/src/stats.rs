//! `stats` and `trim`.

use bufferry::{MemoryStats, Operation, Route};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::error::Result;
use crate::manager::{Manager, Shared};

#[pyfunction]
#[pyo3(signature = (manager = None))]
pub fn stats<'py>(
    py: Python<'py>,
    manager: Option<Bound<'py, Manager>>,
) -> Result<Bound<'py, PyDict>> {
    let stats = Shared::Default.unless(py, manager)?.get().0.stats();
    let all = [
        ("running", stats.running),
        ("parked", stats.parked),
        ("infeed", stats.infeed),
        ("outfeed", stats.outfeed),
    ];
    let all = all.into_py_dict(py)?;
    all.set_item("launches", stats.launches)?;
    for (name, operation) in [
        ("to_device", Operation::ToDevice),
        ("from_device", Operation::FromDevice),
        ("device_to_device", Operation::DeviceToDevice),
    ] {
        let total = stats.total(operation);
        let traffic = [("bytes", total.bytes), ("copies", total.copies)].into_py_dict(py)?;
        let routes = Route::ALL
            .iter()
            .map(|&route| (route.to_string(), stats.traffic(operation, route).bytes));
        traffic.set_item("bytes_by_route", routes.into_py_dict(py)?)?;
        all.set_item(name, traffic)?;
    }
    for (name, pool) in [
        ("memory", stats.device.memory),
        ("pinned", stats.device.pinned),
        ("host", stats.device.host),
    ] {
        let MemoryStats { limit, in_use, busy, idle, reserved, peak_in_use, peak_reserved, .. } =
            pool;
        let sizes = [
            ("limit", limit),
            ("in_use", in_use),
            ("busy", busy),
            ("idle", idle),
            ("reserved", reserved),
            ("peak_in_use", peak_in_use),
            ("peak_reserved", peak_reserved),
        ];
        all.set_item(name, sizes.into_py_dict(py)?)?;
    }
    Ok(all)
}

#[pyfunction]
#[pyo3(signature = (manager = None))]
pub fn trim(py: Python<'_>, manager: Option<Bound<'_, Manager>>) -> Result<usize> {
    let manager = Shared::Default.unless(py, manager)?;
    let manager = &manager.get().0;
    Ok(py.detach(|| manager.trim()))
}
