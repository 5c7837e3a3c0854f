//! XLA's shapes and layouts.
