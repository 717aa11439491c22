//! Faults that the user has asked for.

mod calls;
mod layer;
mod odds;
mod plan;

pub use calls::check_call;
pub use layer::Faulty;
pub use plan::Faults;
