//! The C API, which `include/bufferry.h` is generated from.
